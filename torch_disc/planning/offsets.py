"""Makes an input's storage offset a run-time number, in the few graphs that depend on it.

`as_strided` counts from the start of the storage, while neither Dynamo's guards nor the cache's keys
say where in its storage an input starts.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import sympy
import torch

from torch_disc.lowering.ir.graph import Graph, Node, Var, map_leaves
from torch_disc.lowering.ir.shapes import Dim, Size, is_static
from torch_disc.planning.aliasing import Aliases

aten = torch.ops.aten

# Their result copies the whole storage of their first argument.
_KEEP_OFFSET = {
    aten.as_strided_scatter.default,
    aten.diagonal_scatter.default,
    aten.select_scatter.default,
    aten.slice_scatter.default,
    aten.copy.default,
    aten.copy_.default,
}


def _counts_from_storage(node: Node) -> bool:
    return node.reads_layout and node.arguments.get("storage_offset") is not None


def _keeps_offset(node: Node) -> bool:
    return (node.is_view and not _counts_from_storage(node)) or node.op in _KEEP_OFFSET


def with_run_time_offsets(graph: Graph) -> Graph:
    readers = [node for node in graph.nodes if _counts_from_storage(node)]
    if not readers:
        return graph
    aliases = Aliases(graph.nodes, _keeps_offset)
    roots = {aliases.base(node.args[0]) for node in readers}
    moved = {
        x: _at(x, Size(sympy.Symbol(f"offset_of_{x.name}", integer=True, nonnegative=True)))
        for x in graph.inputs
        if x in roots and x.type and is_static(x.type.offset)
    }
    for node in filter(_keeps_offset, graph.nodes):
        if node.inputs and node.inputs[0].type and aliases.base(node.inputs[0]) in roots:
            source = moved.get(node.inputs[0], node.inputs[0])
            moved.update({var: _at(var, _offset(node, var, source)) for var in node.outputs if var.type})

    def rename(tree: Any) -> Any:
        return map_leaves(lambda x: moved.get(x, x) if isinstance(x, Var) else x, tree)

    nodes = tuple(
        dataclasses.replace(
            node, args=rename(node.args), kwargs=rename(node.kwargs), result=rename(node.result)
        )
        for node in graph.nodes
    )
    return Graph(rename(graph.inputs), nodes, rename(graph.outputs), graph.constants)


def _offset(node: Node, var: Var, source: Var) -> Dim:
    """Of one of the node's results, given its first operand at its run-time place."""
    if not node.is_view:
        return source.tensor.offset  # though it may be traced as 0
    shift = source.tensor.offset - node.inputs[0].tensor.offset
    return var.tensor.offset + shift * source.tensor.dtype.itemsize // var.tensor.dtype.itemsize


def _at(var: Var, offset: Dim) -> Var:
    return Var(var.name, dataclasses.replace(var.tensor, offset=offset))
