"""Lets users teach the backend their own operators, or replace what it does for PyTorch's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch_disc.lowering.tables  # noqa: F401 (the built-in rules must come first, to be replaced)
from torch_disc.errors import ConfigurationError
from torch_disc.lowering.frontend.decompositions import decomposes, keep_whole
from torch_disc.lowering.frontend.op_names import overloads
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import leaves
from torch_disc.lowering.registry import lowers
from torch_disc.torch_private.operators import OpOverload, schema

F = TypeVar("F", bound=Callable[..., Any])


def register_lowering(op: Any) -> Callable[[F], F]:
    """Decorate a function that builds `op` from the operations of `torch_disc.hlo`.

    It takes the schema's arguments, defaults filled in, with a Value for each tensor. It returns a
    Value for each result. Register it before compiling anything that uses `op`.
    """
    overload = _one_overload(op)

    def register(function: F) -> F:
        _prepare(overload, function)
        keep_whole(overload)
        lowers(overload)(_Lowering(function, overload))
        return function

    return register


def register_decomposition(op: Any) -> Callable[[F], F]:
    """Decorate a function that computes `op` with other PyTorch operators. It is traced in place of `op`.

    It takes the arguments as `op` does, and may return NotImplemented to leave a call as it is.
    """
    overload = _one_overload(op)

    def register(function: F) -> F:
        _prepare(overload, function)
        decomposes(overload)(_Decomposition(function, overload))
        return function

    return register


def _one_overload(op: Any) -> OpOverload:
    candidates = overloads(op)
    pure = [overload for overload in candidates if not schema(overload).is_mutable]
    if not pure:
        raise ConfigurationError(
            f"{candidates[0]} changes its arguments, and compiled code cannot. Register an operator that "
            "returns its results."
        )
    if len(pure) > 1:
        raise ConfigurationError(f"{op} has several overloads. Name one of: {', '.join(map(str, pure))}.")
    return pure[0]


def _prepare(op: OpOverload, function: Any) -> None:
    if not callable(function):
        raise ConfigurationError(f"The rule for {op} is {function!r}, which is not a function.")
    args, kwargs = _split(op, [None] * len(schema(op).arguments))
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except ValueError:
        pass  # one of torch's own functions, which do not tell
    except TypeError as error:
        raise ConfigurationError(
            f"{function!r} cannot take the arguments of {schema(op)}: {error}."
        ) from None


def _split(op: OpOverload, arguments: Any) -> tuple[list[Any], dict[str, Any]]:
    pairs = list(zip(schema(op).arguments, arguments, strict=True))
    return [x for p, x in pairs if not p.kwarg_only], {p.name: x for p, x in pairs if p.kwarg_only}


class _Registered:
    def __init__(self, function: Callable[..., Any], op: OpOverload) -> None:
        self.function, self.op = function, op
        # The cache stores nothing that was made by code from outside torch and torch_disc, which may change.
        self.__module__ = "<registered>"


class _Lowering(_Registered):
    def __call__(self, *arguments: Any) -> Any:
        args, kwargs = _split(self.op, arguments)
        results = self.function(*args, **kwargs)
        if schema(self.op).returns and not list(leaves(results, Value)):
            raise TypeError(f"the rule returned {results!r} instead of a Value")
        return results


class _Decomposition(_Registered):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The dispatcher leaves out the arguments that have their default values."""
        parameters = schema(self.op).arguments
        given = {**dict(zip((p.name for p in parameters), args, strict=False)), **kwargs}
        positional, named = _split(self.op, [given.get(p.name, p.default_value) for p in parameters])
        return self.function(*positional, **named)
