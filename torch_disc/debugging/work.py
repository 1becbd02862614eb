"""Counts the arithmetic and the memory traffic that ATen ops stand for, however they were compiled."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sympy
import torch

from torch_disc.lowering.ir.flops import flops
from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves
from torch_disc.lowering.ir.shapes import Size, substitute

# They read only as much of their first operand as they return.
_GATHERS = ("aten.embedding", "aten.index", "aten.index_select", "aten.gather")
# They touch only as much of their first operand as their last has.
_ROW_WRITES = ("aten.index_put", "aten.index_copy", "aten.slice_scatter", "aten.select_scatter")


class Work:
    """That of one graph, for the values that its sizes had in one call."""

    def __init__(self, graph: Graph, numbers: Mapping[sympy.Basic, int | float]) -> None:
        self._numbers = numbers
        self._bases: dict[Var, Var] = {}
        self._readers: dict[Var, set[Node | None]] = {}  # None stands for the graph's caller
        for node in graph.nodes:
            if node.is_view or node.name == "aten._unsafe_view":
                self._bases |= dict.fromkeys(node.outputs, self._base(node.inputs[0]))
            else:
                for var in node.inputs:
                    self._readers.setdefault(self._base(var), set()).add(node)
        for var in leaves(graph.outputs, Var):
            self._readers.setdefault(self._base(var), set()).add(None)
        self._written = {new for new, _ in graph.overwrites}

    def flops(self, node: Node) -> int:
        count = self._known(flops(node))
        return 0 if isinstance(count, Size) else count

    def boundary(self, nodes: Collection[Node]) -> tuple[list[Var], list[Var]]:
        """What these nodes read that others made, and what they make that others read."""
        made = {var for node in nodes for var in node.outputs if var not in self._bases}
        read = {self._base(var): var for node in nodes for var in node.inputs if var.type}
        results = [var for node in nodes for var in node.outputs if var.type and var in made]
        return (
            [var for base, var in read.items() if base not in made],
            [var for var in results if not self._readers.get(var, set()).issubset(nodes)],
        )

    def bytes(self, nodes: Collection[Node]) -> int:
        """The least that these nodes must read and write together."""
        inputs, outputs = self.boundary(nodes)
        sizes = {var: self._bytes(var) for var in (*inputs, *outputs)}
        for node in nodes:
            if node.name in _GATHERS:
                self._limit(sizes, node.inputs[:1], node.outputs[0])
            elif node.name in _ROW_WRITES and not self._written.isdisjoint(node.outputs):
                self._limit(sizes, (node.inputs[0], *node.outputs), node.inputs[-1])
        return sum(sizes.values())

    def describe(self, var: Var) -> str:
        return f"{str(var.tensor.dtype).removeprefix('torch.')}{list(self._known(var))}"

    def _limit(self, sizes: dict[Var, int], tensors: Sequence[Var], touched: Var) -> None:
        sizes.update({var: min(sizes[var], self._bytes(touched)) for var in tensors if var in sizes})

    def _bytes(self, var: Var) -> int:
        axes = zip(self._known(var), var.tensor.strides, strict=True)
        count = math.prod(size for size, stride in axes if stride != 0)
        return count * var.tensor.dtype.itemsize if isinstance(count, int) else 0

    def _base(self, var: Var) -> Var:
        return self._bases.get(var, var)

    def _known(self, value: Any) -> Any:
        """A tensor's shape, or a number. A size that depends on data stays a Size."""
        if isinstance(value, Var):
            return tuple(map(self._known, value.type.shape)) if value.type else None
        if isinstance(value, Size):
            return self._numbers.get(value.expr, substitute(value, self._numbers))
        return value


def multiplied_dtype(node: Node) -> torch.dtype:
    """That of the activations, to which narrow weights are widened."""
    return node.inputs[0].tensor.dtype
