"""Drops the slices of a whole axis through which a write goes.

Where sizes change, tracing keeps each `:` of `cache[:, i] = row`, which hides the write from later passes.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves, map_leaves
from torch_disc.planning.aliasing import Aliases
from torch_disc.planning.mutation.partial_writes import INDEXED, VIEW_OF_SCATTER

aten = torch.ops.aten


def without_whole_slices(graph: Graph) -> Graph:
    writes = any(node.op is aten.copy_.default for node in graph.nodes)
    if not writes or any(node.reads_layout for node in graph.nodes):  # those may look outside the slice
        return graph
    aliases, returned = Aliases(graph.nodes), set(leaves(graph.outputs, Var))

    def stand_in(node: Node) -> Var | None:
        if node.op is aten.slice.Tensor:
            return node.args[0]
        if node.op is not aten.slice_scatter.default:
            return None
        # A scatter's result is a tensor of its own, and so is an update that nothing else holds.
        part, update = node.args[1], aliases.producers.get(node.args[1])
        is_update = update is not None and (update.op in INDEXED or update.op in VIEW_OF_SCATTER)
        return part if is_update and aliases.users[part] == [node] and part not in returned else None

    replaced: dict[Var, Var] = {}

    def renamed(tree: Any) -> Any:
        return map_leaves(lambda x: replaced.get(x, x) if isinstance(x, Var) else x, tree)

    nodes = []
    for node in graph.nodes:
        if (same := stand_in(node)) and same.type == node.result.type and node.result not in returned:
            replaced[node.result] = renamed(same)
        else:
            nodes.append(dataclasses.replace(node, args=renamed(node.args), kwargs=renamed(node.kwargs)))
    return dataclasses.replace(graph, nodes=tuple(nodes)) if replaced else graph
