"""Makes a graph that was traced on scalars take tensors that broadcast, as `vmap` does in eager."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.graph import Graph, Node, Var, map_leaves
from torch_disc.lowering.ir.shapes import Shape, broadcast_shapes, contiguous_strides

aten = torch.ops.aten

_ELEMENTWISE = {f"aten.{name}" for name in ("_to_copy", "clone", "alias", "detach", "floor_divide", "rsub")}
_INDEXING = (aten.index.Tensor, aten._unsafe_index.Tensor)


class NotElementwise(Exception):
    """The message is the name of the op."""


def vectorized(graph: Graph, shapes: Sequence[Shape], widens_first: bool = False) -> Graph:
    """With its first inputs in these shapes. `widens_first`: the first leads to no half type."""
    new: dict[Var, Var] = {}
    widened = set(graph.inputs[:widens_first])
    # A row that a varying index picked is read only once its other indices are known.
    rows: dict[Var, tuple[Var, list[Any]]] = {}

    def renamed(tree: Any) -> Any:
        return map_leaves(lambda x: new.get(x, x) if isinstance(x, Var) else x, tree)

    def retype(var: Var, shape: Shape) -> Var:
        dtype = opmath(var.tensor.dtype) if var in widened else var.tensor.dtype
        own = dataclasses.replace(var.tensor, dtype=dtype, shape=shape, strides=contiguous_strides(shape))
        new[var] = Var(var.name, own)
        return new[var]

    for var, shape in zip(graph.inputs, shapes, strict=False):
        retype(var, shape)
    nodes = []
    for node in graph.nodes:
        if node.op in _INDEXING and (node.args[0] in rows or not new.keys().isdisjoint(node.inputs)):
            table, indices = rows.get(node.args[0], (node.args[0], []))
            indices = [*indices, *node.args[1]]
            if table in new or any(index is None or index.tensor.rank for index in indices):
                raise NotElementwise(node.name)
            if node.result.tensor.rank:
                rows[node.result] = table, indices
                continue
            node = dataclasses.replace(node, args=(table, indices))
        elif not rows.keys().isdisjoint(node.inputs):
            raise NotElementwise(node.name)
        varying = [new[var].tensor.shape for var in node.inputs if var in new]
        if varying and not _reads_only_type(node):
            if not (node.op in _INDEXING or _is_elementwise(node)):
                raise NotElementwise(node.name)
            if not widened.isdisjoint(node.inputs):
                widened.add(node.result)
            node = dataclasses.replace(node, result=retype(node.result, broadcast_shapes(*varying)))
        nodes.append(dataclasses.replace(node, args=renamed(node.args), kwargs=renamed(dict(node.kwargs))))
    return Graph(renamed(graph.inputs), tuple(nodes), renamed(graph.outputs), graph.constants)


def _reads_only_type(node: Node) -> bool:
    return node.name.startswith("aten.new_") or node.name in (
        "aten.zeros_like",
        "aten.ones_like",
        "aten.full_like",
    )


def _is_elementwise(node: Node) -> bool:
    is_scalar = isinstance(node.result, Var) and node.result.tensor.rank == 0
    return is_scalar and (node.name in _ELEMENTWISE or torch.Tag.pointwise in getattr(node.op, "tags", ()))
