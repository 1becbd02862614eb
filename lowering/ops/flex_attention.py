"""`flex_attention`. As in eager, the mask's function decides what is visible, and not its list of blocks."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.emit import emit_graph
from torch_disc.lowering.forms.products import as_factor
from torch_disc.lowering.frontend.vectorizing import NotElementwise, vectorized
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.graph import Graph, Node, leaves
from torch_disc.lowering.ir.shapes import Dim, Scalar, replaced
from torch_disc.lowering.kernels import flex as kernel
from torch_disc.lowering.ops.attention import POSITION, in_blocks, per_query
from torch_disc.lowering.registry import lowers


@dataclass(frozen=True)
class _Function:
    """A score's or a mask's."""

    graph: Graph
    captured: Sequence[Any]

    def __call__(self, *arguments: Value) -> Value:
        graph = vectorized(self.graph, [x.shape for x in arguments], arguments[0].dtype.is_floating_point)
        [result] = leaves(emit_graph(arguments[0].builder, graph, [*arguments, *self.captured]), Value)
        return result


def _is_not_elementwise(node: Node) -> str | None:
    try:
        for graph, count in ((node.args[3], 5), (node.args[4][-1], 4)):
            vectorized(graph, [(2,)] * count)
    except NotElementwise as op:
        return f"applies {op} to a score or an index, which is not elementwise"
    return None


def _positions(query: Value, axis: int, length: Dim, true_length: Dim, first: Value | int = 0) -> Value:
    """Those that only fill a block repeat the last, so that they too can index what a function captured."""
    b = query.builder
    numbers = hlo.iota(b, replaced((1,) * 4, axis, length), axis, torch.int32) + hlo.scalar(
        b, first, torch.int32
    )
    return hlo.minimum(numbers, hlo.scalar(b, true_length - 1, torch.int32))


def _in_kernel(
    query: Value, key: Value, value: Value, scale: Value, score: _Function, mask: _Function
) -> Any:
    def formulas(scores: Value) -> tuple[Value, Value]:
        sizes = (*query.shape[:2], key.shape[POSITION], query.shape[POSITION])
        batch, head, keys, queries = (_positions(query, i, scores.shape[i], n) for i, n in enumerate(sizes))
        # Whatever a head's number leads to then has all four axes, and so is computed in the kernel.
        each_head = hlo.broadcast(head, (*scores.shape[:2], 1, 1))
        return score(scores, batch, each_head, queries, keys), mask(batch, head, queries, keys)

    return kernel.attend(query, key, value, scale, formulas)


def _plain(
    query: Value, key: Value, value: Value, scale: Value, score: _Function, mask: _Function
) -> list[Value]:
    b, dtype, length = query.builder, scale.dtype, key.shape[POSITION]
    key, value = (hlo.broadcast(as_factor(x), replaced(x.shape, 0, query.shape[0])) for x in (key, value))

    def block(
        first: Value | int, rows: Sequence[Value], _: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        scores = per_query(rows[0], key, -1) * scale
        sizes = zip(scores.shape, (*query.shape[:3], length), (0, 0, first, 0), strict=True)
        indices = [_positions(query, axis, *own) for axis, own in enumerate(sizes)]
        changed = hlo.broadcast(score(scores, *indices).to(dtype), scores.shape)
        scores = hlo.where(mask(*indices).to(torch.bool), changed, -math.inf)
        top = hlo.max(scores, [3])
        weights = hlo.exp(scores - hlo.unsqueeze(hlo.maximum(top, torch.finfo(dtype).min), 3))
        total = hlo.sum(weights, [3])  # 0 if every key is masked, and otherwise 1 or more
        result = per_query(weights, value, -2) / hlo.unsqueeze(hlo.maximum(total, 1), 3)
        return [result, top + hlo.log(total), top], []

    shape = query.shape[:3]
    zeros = [hlo.full(b, own, 0, dtype) for own in ((*shape, value.shape[3]), shape, shape)]
    return in_blocks(block, [as_factor(query)], length, zeros)


@lowers(torch.ops.higher_order.flex_attention, unless=_is_not_elementwise)
def flex_attention(
    query: Value, key: Value, value: Value, score: Graph, block_mask: Sequence[Any], scale: Scalar,
    options: Mapping[str, Any], of_score: Sequence[Any] = (), of_mask: Sequence[Any] = (),
) -> list[Value]:  # fmt: skip
    """The result, then each query's logsumexp and largest score in base 2. The last is 0 if unwanted."""
    factor = hlo.scalar(query.builder, scale, opmath(query.dtype))
    arguments = query, key, value, factor, _Function(score, of_score), _Function(block_mask[-1], of_mask)
    if not options.get("OUTPUT_MAX") and (found := _in_kernel(*arguments)):
        return [found[0], found[1] / math.log(2), hlo.full_like(found[1], 0)]
    result, *logarithms = _plain(*arguments)
    return [result, *(x / math.log(2) for x in logarithms)]
