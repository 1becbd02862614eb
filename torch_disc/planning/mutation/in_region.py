"""Keeps writes of rows, as to a key-value cache, inside a region that can overwrite its inputs.

In ATen, each write that is read afterwards would end a region: one for each layer of a decoder.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from torch_disc.lowering.ir.graph import Graph, Node, TensorType, Var, leaves
from torch_disc.lowering.ir.shapes import Dim, Shape, contiguous_strides, is_static, replaced, symbols_of
from torch_disc.lowering.ops.undoable_writes import undo_on_failure, write_rows
from torch_disc.planning.aliasing import Aliases
from torch_disc.planning.mutation.in_place import are_large
from torch_disc.planning.mutation.partial_writes import partial_writes

aten = torch.ops.aten

# Writing in place takes an executable for each shape, which this many saved regions repay.
WRITES_THAT_REPAY_A_SHAPE = 4


def row_writes(graph: Graph) -> dict[Node, list[Node]]:
    """The partial writes, if keeping them all in one region is possible and saves ending it."""
    writes = partial_writes(graph)
    if not writes:
        return {}
    aliases, returned = Aliases(graph.nodes), set(leaves(graph.outputs, Var))
    # No other size may change, such as a prompt's length, or it too would lose its buckets.
    written_sizes = symbols_of(size for write_back in writes for size in write_back.args[0].tensor.shape)
    repays_shapes = len(writes) >= WRITES_THAT_REPAY_A_SHAPE and graph.shape_symbols <= written_sizes

    def can_stay(write_back: Node) -> bool:
        target, value = write_back.args[:2]
        is_exact = repays_shapes or is_static(*target.tensor.shape)
        is_dense = target.tensor.dense_order is not None
        is_direct = all(
            _rows(node) and aliases.base(node.args[0]) is node.args[0] for node in writes[write_back]
        )
        return is_exact and is_dense and is_direct and returned.isdisjoint(aliases.with_views(value))

    staying = {write_back: updates for write_back, updates in writes.items() if can_stay(write_back)}
    is_read = any(len(aliases.users[node.result]) > 1 for updates in staying.values() for node in updates)
    others_are_small = not any(map(are_large, writes.keys() - staying.keys()))
    return staying if is_read and others_are_small and are_large(*staying) else {}


def with_writes_in_region(graph: Graph, writes: dict[Node, list[Node]]) -> Graph:
    """All write-backs go last, after one node that takes the writes back if a check has failed."""
    updates = {node for chain in writes.values() for node in chain}
    kept: dict[Node, tuple[Any, ...]] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if node in updates and (where := _rows(node)):
            (axis, place, rows, count), x = where, node.args[0]
            positions = _temporary(x, "positions", torch.int64, (count,))
            old = _temporary(x, "rows", x.tensor.dtype, replaced(x.tensor.shape, axis, count))
            kept[node], arguments = (axis, positions, old), (node.op, x, axis, place, rows)
            node = dataclasses.replace(
                node, op=write_rows, args=arguments, kwargs={}, result=(node.result, positions, old)
            )
        if node.op is not aten.copy_.default:
            nodes.append(node)

    aliases, write_backs = Aliases(nodes), [node for node in graph.nodes if node.op is aten.copy_.default]
    others = leaves([graph.outputs, [node.args[1] for node in write_backs if node not in writes]], Var)
    results = [base for base in dict.fromkeys(map(aliases.base, others)) if base in aliases.producers]
    final = {node: Var(f"{node.args[0]}_new", node.args[0].type) for node in writes}
    undoing = (
        [node.args[1] for node in writes],
        [[kept[n] for n in chain] for chain in writes.values()],
        results,
    )
    last = next(node for node in reversed(nodes) if not node.is_view)
    nodes.append(
        dataclasses.replace(last, op=undo_on_failure, args=undoing, kwargs={}, result=(*final.values(),))
    )
    for node in write_backs:
        nodes.append(dataclasses.replace(node, args=(node.args[0], final[node])) if node in final else node)
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _temporary(x: Var, name: str, dtype: torch.dtype, shape: Shape) -> Var:
    return Var(f"{x}_{name}", TensorType(dtype, shape, contiguous_strides(shape), x.tensor.device))


def _rows(update: Node) -> tuple[int, Any, Var, Dim] | None:
    """The axis, the place on it, the new rows and their number, if it replaces whole rows along one axis."""
    x, given = update.args[0].tensor, update.arguments
    if update.op is aten.select_scatter.default:
        return given["dim"] % x.rank, given["index"], given["src"], 1
    if update.op is aten.slice_scatter.default and given["step"] == 1:
        axis, start = given["dim"] % x.rank, given["start"]
        count = given["src"].tensor.shape[axis]
        return None if count == 0 else (axis, 0 if start is None else start, given["src"], count)
    if update.op is aten.index_put.default and not given["accumulate"]:
        indices, rows = [pair for pair in enumerate(given["indices"]) if pair[1] is not None], given["values"]
    elif update.op is aten.index_copy.default and x.rank:
        indices, rows = [(given["dim"] % x.rank, given["index"])], given["source"]
    else:
        return None
    axis, index = indices[0]
    is_vector = len(indices) == index.tensor.rank == 1 and index.tensor.dtype in (torch.int32, torch.int64)
    is_plain = is_vector and index.tensor.shape != (0,) and rows.tensor.rank <= x.rank
    return (axis, index, rows, index.tensor.shape[0]) if is_plain else None
