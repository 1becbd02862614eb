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
from torch_disc.lowering.ir.shapes import Size, is_static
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
    fixed = {x for x in graph.inputs if isinstance(x, Var) and x.type and is_static(x.type.offset)}
    roots = fixed.intersection(aliases.base(node.args[0]) for node in readers)
    variables = (var for var in (*roots, *aliases.producers) if var.type and aliases.base(var) in roots)
    moved = {var: _moved(var, aliases.base(var)) for var in variables}

    def rename(tree: Any) -> Any:
        return map_leaves(lambda x: moved.get(x, x) if isinstance(x, Var) else x, tree)

    nodes = tuple(
        dataclasses.replace(
            node, args=rename(node.args), kwargs=rename(node.kwargs), result=rename(node.result)
        )
        for node in graph.nodes
    )
    return Graph(rename(graph.inputs), nodes, rename(graph.outputs), graph.constants)


def _moved(var: Var, root: Var) -> Var:
    shift = Size(sympy.Symbol(f"offset_of_{root.name}", integer=True, nonnegative=True)) - root.tensor.offset
    shift = shift * root.tensor.dtype.itemsize // var.tensor.dtype.itemsize
    return Var(var.name, dataclasses.replace(var.tensor, offset=var.tensor.offset + shift))
