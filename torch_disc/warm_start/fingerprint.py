"""Describes values for a cache key: equal descriptions mean equal behaviour, in any process."""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from torch_disc.lowering.ir.graph import Source
from torch_disc.lowering.ir.shapes import Size
from torch_disc.torch_private.operators import HigherOrderOperator, OperatorBase, OpOverloadPacket

# Their operators are defined by torch's version. Anyone else's can change with no sign in a graph.
_TORCH_NAMESPACES = {"aten", "prims", "prim", "rngprims", "_c10d_functional", "_c10d_functional_autograd"}
# The modules whose code is fixed by the versions and the source digest in every key.
_VERSIONED_MODULES = {"torch", "torch_disc", "builtins", "operator", "_operator", "math"}
_LITERALS = {
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
}


class Uncacheable(Exception):
    """Something has no sound key. The message completes "Not cached, since"."""


class Fingerprint:
    """Subclasses add the kinds of value that their graphs are made of."""

    def __init__(self) -> None:
        self._lines: dict[Source, int] = {}
        self._expression = functools.cache(sympy.srepr)

    @property
    def sources(self) -> list[Source]:
        """The user's lines, in the order met. Keys hold only their positions, so code may move."""
        return list(self._lines)

    def line(self, source: Source | None) -> int | None:
        return None if source is None else self._lines.setdefault(source, len(self._lines))

    def describe(self, value: Any) -> str:
        if type(value) in _LITERALS:
            return repr(value)
        if isinstance(value, (list, tuple)):
            brackets = "[]" if isinstance(value, list) else "()"
            return ",".join(map(self.describe, value)).join(brackets)
        return self.other(value)

    def other(self, value: Any) -> str:
        """Anything but the literals and sequences that most of a graph is made of."""
        if isinstance(value, (OperatorBase, OpOverloadPacket)):
            return self.operator(value)
        if isinstance(value, Mapping):
            return "dict" + self.describe(list(value.items()))
        if isinstance(value, set | frozenset):
            return "set" + self.describe(sorted(map(self.describe, value)))
        if isinstance(value, slice):
            return "slice" + self.describe((value.start, value.stop, value.step))
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._expression(value.node.expr)
        if isinstance(value, Size):
            return self._expression(value.expr)
        if isinstance(value, sympy.Basic):
            return self._expression(value)
        if isinstance(value, enum.Enum):
            return f"{type(value).__module__}.{value!r}"
        if callable(value):
            return _function_name(value)
        raise Uncacheable(f"it holds a {type(value).__qualname__}")

    def operator(self, op: Any) -> str:
        if isinstance(op, HigherOrderOperator):
            return f"higher_order.{op.name()}"
        if not is_torch_operator(op):
            raise Uncacheable(f"the definition of {op} may change")
        return str(op)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def is_torch_operator(op: Any) -> bool:
    return str(op).partition(".")[0] in _TORCH_NAMESPACES


def is_versioned(function: Any) -> bool:
    """Whether this is Python's, torch's or our own code."""
    if isinstance(function, functools.partial):
        bound = [function.func, *function.args, *function.keywords.values()]
        return all(is_versioned(item) for item in bound if callable(item))
    if isinstance(function, OperatorBase | OpOverloadPacket):
        return True
    # `functools.wraps` copies __module__, but not a function's globals.
    module = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None)
    return str(module).partition(".")[0] in _VERSIONED_MODULES


def _function_name(function: Any) -> str:
    if isinstance(function, types.MethodDescriptorType | types.WrapperDescriptorType):
        return f"{_function_name(function.__objclass__)}.{function.__name__}"
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    # A closure's name says nothing of what it has captured, unless its module exports it under that name.
    is_exported = getattr(sys.modules.get(module or ""), name, None) is function
    if not is_versioned(function) or not (is_exported or isinstance(function, types.BuiltinFunctionType)):
        raise Uncacheable(f"the code of {function!r} may change")
    return f"{module}.{getattr(function, '__qualname__', '')}.{name}"
