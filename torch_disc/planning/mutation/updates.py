"""Lets an elementwise update of many large inputs, such as an optimizer's step, run piece by piece.

Where compiled code cannot write to torch's memory, new values are made apart and then copied back. All
at once, that doubles the state, in fresh pages that each cost a fault. A piece reuses the last one's.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any

import torch

from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves, map_leaves
from torch_disc.lowering.ir.shapes import Shape, is_static, numel, replaced
from torch_disc.torch_private.operators import OpOverload

aten = torch.ops.aten

PIECE_BYTES = 16 << 20  # a region ends once this much waits to be written back
_UNTAGGED = (aten.copy_.default, aten.copy.default, aten._to_copy.default, aten.full_like.default)


def written_bytes(node: Node) -> int:
    """How much a write-back copies, if that is known."""
    target = node.args[0].type if node.op is aten.copy_.default else None
    return int(numel(target.shape)) * target.dtype.itemsize if target and is_static(*target.shape) else 0


def in_pieces(graph: Graph) -> Graph:
    if sum(map(written_bytes, graph.nodes)) <= 2 * PIECE_BYTES or not all(map(_is_elementwise, graph.nodes)):
        return graph
    nodes = list(graph.nodes)
    whole = {var.tensor.shape for var in leaves(graph.outputs, Var) if var.type}
    types = [var.tensor for node in nodes for var in node.inputs + node.outputs]
    whole.update(t.shape for t in types if t.dense_order and t.dense_order[0] != 0)  # rows would have gaps
    sizes = {node.args[0].tensor.shape: written_bytes(node) for node in nodes if written_bytes(node)}
    for shape in sorted(sizes.keys() - whole):  # so that no piece is split again
        # An optimizer writes about three tensors for each parameter.
        if (count := sizes[shape] * 3 // PIECE_BYTES + 1) > 1:
            nodes = _split(nodes, shape, min(count, int(shape[0])))
    return dataclasses.replace(graph, nodes=tuple(_written_early(nodes)))


def _is_elementwise(node: Node) -> bool:
    """Whether it cannot fail or draw random numbers, and each of its tensors has its shape or is 0-d."""
    if not isinstance(node.op, OpOverload) or node.op.namespace not in ("aten", "prims"):
        return False
    types = [var.type for var in node.inputs + node.outputs]
    if node.is_view or torch.Tag.nondeterministic_seeded in node.op.tags or None in types:
        return False
    arrays = [t for t in types if t and t.rank]
    if not arrays:
        return True
    return (
        (torch.Tag.pointwise in node.op.tags or node.op in _UNTAGGED)
        and all(t.shape == arrays[0].shape and t.dense_order is not None for t in arrays)
        and all(t.dtype.is_floating_point or t.dtype == torch.bool for t in arrays)
    )


def _split(nodes: list[Node], shape: Shape, count: int) -> list[Node]:
    """Repeat the nodes of this shape, after the others, for each of `count` runs of rows."""
    whole = [node for node in nodes if node.outputs and node.outputs[0].tensor.shape == shape]
    # The others' write-backs stay last: these nodes may read a 0-d input that they change.
    split = set(whole)
    others = [node for node in nodes if node not in split]
    pieces = []
    for i in range(count):
        pieces += _on_rows(whole, int(shape[0]) * i // count, int(shape[0]) * (i + 1) // count)
    return sorted([*others, *pieces], key=lambda node: node.op is aten.copy_.default)


def _on_rows(nodes: list[Node], start: int, end: int) -> list[Node]:
    parts: dict[Var, Var] = {}
    result = []

    def part(var: Any) -> Any:
        if not isinstance(var, Var) or var.tensor.rank == 0:
            return var
        if var not in parts:
            t = dataclasses.replace(var.tensor, shape=replaced(var.tensor.shape, 0, end - start))
            parts[var] = Var(f"{var.name}_{start}", t)
        return parts[var]

    for node in nodes:
        for var in node.inputs:
            if var.tensor.rank and var not in parts:
                t = part(var).tensor
                parts[var] = Var(
                    parts[var].name, dataclasses.replace(t, offset=t.offset + start * t.strides[0])
                )
                arguments = (var, 0, start, end)
                result.append(
                    dataclasses.replace(
                        node, op=aten.slice.Tensor, args=arguments, kwargs={}, result=parts[var]
                    )
                )
        args, kwargs, results = map_leaves(part, (node.args, dict(node.kwargs), node.result))
        result.append(dataclasses.replace(node, args=args, kwargs=kwargs, result=results))
    return result


def _written_early(nodes: list[Node]) -> list[Node]:
    """Move each write-back up, to just after the last other use of its target and its source."""
    last_use: dict[Var, int] = {}
    after: dict[int, list[Node]] = defaultdict(list)
    for position, node in enumerate(nodes):
        if node.op is aten.copy_.default:
            position = max(last_use.get(var, 0) for var in node.inputs)
        after[position].append(node)
        last_use.update({var: max(position, last_use.get(var, 0)) for var in node.inputs + node.outputs})
    return [node for position in sorted(after) for node in after[position]]
