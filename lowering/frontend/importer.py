"""Turns an ATen FX graph into a Graph."""

from __future__ import annotations

import functools
import operator
import os
import re
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from torch_disc import errors
from torch_disc.errors import DiscError
from torch_disc.lowering.frontend.loops import with_tensor_carries
from torch_disc.lowering.ir.graph import Graph, Node, Source, TensorType, Var, leaves, map_leaves
from torch_disc.lowering.ir.shapes import from_sympy
from torch_disc.lowering.tables import Snapshot, snapshot
from torch_disc.torch_private.operators import HigherOrderOperator, OpOverload
from torch_disc.torch_private.tensors import is_traceable_wrapper_subclass

aten = torch.ops.aten

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NUMBERS = (*_SYMBOLIC, int, float, bool)
# Hints for the tracer, which do nothing at run time.
_TRACE_HINTS = {aten._assert_tensor_metadata.default}
_WITH_EFFECTS = torch.ops.higher_order.with_effects
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_LIBRARY_FOLDERS = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors))


def import_graph(module: fx.GraphModule, rules: Snapshot | None = None) -> Graph:
    """Tuple indexing and arithmetic on sizes leave no nodes: their users hold the Var or Size."""
    rules = rules or snapshot()
    values: dict[fx.Node, Any] = {}
    inputs: list[Any] = []
    nodes: list[Node] = []
    constants: dict[Var, Any] = {}
    known: set[sympy.Symbol] = set()
    outputs: Any = ()

    for node in module.graph.nodes:
        args, kwargs = map_leaves(lambda arg: _argument(arg, values), (node.args, node.kwargs))
        example = node.meta.get("val", node.meta.get("example_value"))
        source = source_of(node.meta.get("stack_trace") or "")
        if node.op == "placeholder":
            values[node] = (
                _number(example) if isinstance(example, _NUMBERS) else Var(node.name, _type(example))
            )
            inputs.append(values[node])
            known.update(*(expr.free_symbols for expr, _ in _numbers_in(example)))
        elif node.op == "get_attr":
            attribute = operator.attrgetter(node.target)(module)
            if isinstance(attribute, fx.GraphModule):
                values[node] = import_graph(attribute, rules)
            else:
                values[node] = Var(node.name, _type(attribute))
                constants[values[node]] = attribute
        elif node.op == "output":
            outputs = args[0]
        elif node.op != "call_function":
            raise DiscError(f"Expected an ATen graph, but {node.name} is a {node.op} node.")
        elif node.target is operator.getitem and isinstance(args[0], list | tuple):
            values[node] = args[0][args[1]]
        elif node.target in _TRACE_HINTS:
            values[node] = None
        elif node.target is _WITH_EFFECTS and args[1] is aten._linalg_check_errors.default:
            # The token only kept the check from being dropped, and no node is dropped here.
            nodes.append(Node(args[1], args[2:], kwargs, None, source, rules=rules))
            values[node] = (args[0], None)
        else:
            defines = _definitions(example, known)
            known.update(defines)
            values[node] = _result(node.name, example, bool(node.users))
            if isinstance(example, _NUMBERS) and not defines and _is_size_arithmetic(node):
                continue
            if node.target is aten.lift_fresh_copy.default and args[0] in constants:
                args = (constants[args[0]],)  # a literal: nobody else holds it, so it cannot change
            annotations = dict(node.meta.get("custom", {}))
            nodes.append(Node(node.target, args, kwargs, values[node], source, defines, annotations, rules))

    nodes = [part for node in nodes for part in with_tensor_carries(node)]
    used = {var for node in nodes for var in node.inputs}.union(leaves(outputs, Var))
    return Graph(tuple(inputs), tuple(nodes), outputs, {v: c for v, c in constants.items() if v in used})


def _is_size_arithmetic(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prim")
    return not isinstance(node.target, HigherOrderOperator)


def _argument(arg: Any, values: dict[fx.Node, Any]) -> Any:
    return values[arg] if isinstance(arg, fx.Node) else _number(arg)


def _number(value: Any) -> Any:
    return from_sympy(value.node.expr) if isinstance(value, _SYMBOLIC) else value


def _type(value: Any) -> TensorType | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    if value.is_nested or value.is_quantized or is_traceable_wrapper_subclass(value):
        return None
    shape, strides = tuple(map(_number, value.shape)), tuple(map(_number, value.stride()))
    lazy = value.is_neg() or value.is_conj()
    return TensorType(value.dtype, shape, strides, value.device, _number(value.storage_offset()), lazy)


def _result(name: str, example: Any, used: bool) -> Any:
    if isinstance(example, list | tuple):
        return tuple(_result(f"{name}_out{i}", item, False) for i, item in enumerate(example))
    if isinstance(example, _SYMBOLIC):
        return _number(example)
    if isinstance(example, _NUMBERS):
        return example
    return Var(name, _type(example)) if used or example is not None else None


def _numbers_in(value: Any, suffix: str = "") -> Iterator[tuple[sympy.Basic, str]]:
    """Each symbolic number in a traced value, with the Python suffix that reads it from the real value."""
    if isinstance(value, _SYMBOLIC):
        yield value.node.expr, suffix
    elif isinstance(value, list | tuple):
        for i, item in enumerate(value):
            yield from _numbers_in(item, f"{suffix}[{i}]")
    elif isinstance(value, torch.Tensor) and not value.is_nested:
        yield from _numbers_in(value.shape, f"{suffix}.size()")
        if value.layout == torch.strided:
            yield from _numbers_in(value.stride(), f"{suffix}.stride()")
            yield from _numbers_in(value.storage_offset(), f"{suffix}.storage_offset()")


def _definitions(example: Any, known: set[sympy.Symbol]) -> dict[sympy.Symbol, str]:
    """The symbols that first appear in this result, and so depend on data.

    node.meta["unbacked_bindings"] would say, but it can name symbols that were renamed since.
    """
    found: dict[sympy.Symbol, str] = {}
    for expr, suffix in _numbers_in(example):
        new = [symbol for symbol in expr.free_symbols if symbol not in known and symbol not in found]
        if len(new) != 1:
            continue
        if expr == new[0]:
            found[expr] = suffix
        elif expr == sympy.Eq(new[0], 1):  # a bool
            found[new[0]] = f"{suffix}.__int__()"
        elif expr.is_Mul and new[0] in expr.args:
            found[new[0]] = f"{suffix}.__floordiv__({expr / new[0]})"
    return found


@functools.lru_cache(maxsize=4096)
def source_of(stack_trace: str) -> Source | None:
    """The innermost frame outside PyTorch and torch-disc, if there is one."""
    frames = [Source(file, int(line), function) for file, line, function in _FRAME.findall(stack_trace)]
    outside = [frame for frame in frames if not frame.file.startswith(_LIBRARY_FOLDERS)]
    return (outside or frames)[-1] if frames else None
