"""Has Python do the arithmetic on numbers that change, and hands regions the results.

Its integers never wrap, as in `min(2**step, 1000)`, and its division by zero raises.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from torch_disc.lowering.ir.graph import Graph, Node, map_leaves
from torch_disc.lowering.ir.shapes import Size, substitute
from torch_disc.torch_private.operators import OpOverload, schema


def host_number(value: int | float) -> int | float:
    """The plan's Python has computed the argument."""
    return value


def with_host_numbers(graph: Graph) -> Graph:
    symbols: dict[sympy.Basic, sympy.Symbol] = {}

    def named(value: Any) -> Any:
        if not isinstance(value, Size) or not _is_arithmetic(value.expr, graph):
            return value
        kind = {"integer" if _is_integer(value.expr) else "real": True}
        return Size(symbols.setdefault(value.expr, sympy.Symbol(f"host_number{len(symbols)}", **kind)))

    nodes = [_with_operands(node, named) for node in graph.nodes]
    if not symbols:
        return graph
    traced = graph.nodes[0].hints
    hints = {**traced, **{symbol: _hint(expr, traced) for expr, symbol in symbols.items()}}
    for expr, symbol in reversed(symbols.items()):
        # As early as it can be, so that it ends no region.
        place = max((i + 1 for i, n in enumerate(nodes) if n.defines.keys() & expr.free_symbols), default=0)
        nodes.insert(place, Node(host_number, (Size(expr),), {}, Size(symbol), defines={symbol: ""}))
    return dataclasses.replace(graph, nodes=tuple(dataclasses.replace(node, hints=hints) for node in nodes))


def _with_operands(node: Node, change: Callable[[Any], Any]) -> Node:
    """Sizes and places keep their formulas, from which the rules tell what fits."""
    if not isinstance(node.op, OpOverload) or node.name == "aten.arange" or not node.outputs:
        return node
    parameters = schema(node.op).arguments
    operands = {p.name for p in parameters if not isinstance(_innermost(p.type), torch.IntType)}
    args = [
        map_leaves(change, x) if p.name in operands else x
        for p, x in zip(parameters, node.args, strict=False)
    ]
    kwargs = {name: map_leaves(change, x) if name in operands else x for name, x in node.kwargs.items()}
    return dataclasses.replace(node, args=tuple(args), kwargs=kwargs)


def _innermost(kind: Any) -> Any:
    return (
        _innermost(kind.getElementType()) if isinstance(kind, torch.OptionalType | torch.ListType) else kind
    )


def _is_arithmetic(expr: sympy.Basic, graph: Graph) -> bool:
    """A function of sizes alone is left, since an exact executable folds it."""
    return isinstance(expr, sympy.Expr) and not expr.is_Atom and not expr.free_symbols <= graph.shape_symbols


def _is_integer(expr: sympy.Basic) -> bool:
    """PyTorch's `%` claims to be one whatever its operands."""
    parts = (part for part in expr.args if isinstance(part, sympy.Expr))
    return type(expr).__name__.endswith("ToInt") or (bool(expr.is_integer) and all(map(_is_integer, parts)))


def _hint(expr: sympy.Basic, hints: Mapping[sympy.Symbol, Any]) -> Any:
    value = substitute(Size(expr), hints)
    return None if isinstance(value, Size) else value
