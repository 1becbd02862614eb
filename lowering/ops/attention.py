"""Scaled dot-product attention. Long queries go in blocks, so memory grows linearly with length.

Tensors are (batch, head, position, feature). A group of query heads may share one head of keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value
from torch_disc.lowering.dtypes import opmath
from torch_disc.lowering.graph import Node
from torch_disc.lowering.registry import lowers
from torch_disc.lowering.shapes import Dim, Scalar, is_static, numel, replaced, without

aten = torch.ops.aten

POSITION = 2
MAX_SCORES = 1 << 22  # at a time, unless that would leave a block with fewer than
MIN_BLOCK = 128  # queries

# From the first position of a block, its rows and the running totals, to its results and the new totals.
Block = Callable[[Value | int, Sequence[Value], Sequence[Value]], tuple[list[Value], list[Value]]]


def _grouped(x: Value, heads: Dim) -> Value:
    """Gather each group's rows: on one axis, which XLA's fast kernel needs, unless that is padded."""
    *batch, query_heads, length, features = x.shape
    if query_heads == heads:
        return x
    rows = (query_heads // heads * length,) if is_static(length) else (query_heads // heads, length)
    return hlo.reshape(x, (*batch, heads, *rows, features))


def _per_query(x: Value, y: Value, axis: int) -> Value:
    """Contract the last axis of `x`, which has a row for each query, with an axis of keys or values."""
    rows = _grouped(x, y.shape[-3])
    product = hlo.dot(rows, y, ([rows.rank - 1], [axis % y.rank]), (range(y.rank - 2),) * 2)
    return hlo.reshape(product, (*x.shape[:-1], product.shape[-1]))


def _over_queries(x: Value, y: Value, heads: Dim) -> Value:
    x, y = _grouped(x, heads), _grouped(y, heads)
    return hlo.dot(x, y, (range(2, x.rank - 1),) * 2, ((0, 1), (0, 1)))


def _unrepeated(x: Value) -> Value:
    """The distinct heads of a key or value that the model repeated for each query of a group."""
    copies = x.origin[1] if x.origin[:1] == ("reshape",) else x
    if copies.rank != 5 or copies.origin[:1] != ("broadcast",) or copies.origin[2] != (0, 1, 2, 3, 4):
        return x
    batch, heads, _, *rest = copies.shape
    if copies.origin[1].shape != (batch, heads, 1, *rest) or (batch, *rest) != without(x.shape, [1]):
        return x
    return hlo.squeeze(copies.origin[1], [2])


def _masks(mask: Value | None, query: Value) -> list[Value]:
    if mask is None:
        return []
    mask = hlo.reshape(mask, (*[1] * (4 - mask.rank), *mask.shape)).to(query.dtype)
    return [hlo.broadcast(mask, replaced(mask.shape, POSITION, query.shape[POSITION]))]


def _scale(query: Value, scale: Scalar | None) -> Value:
    b = query.builder
    if scale is None and isinstance(query.shape[-1], int):
        scale = 1 / math.sqrt(query.shape[-1])
    if scale is None:
        return hlo.rsqrt(hlo.scalar(b, query.shape[-1], query.dtype))
    return hlo.scalar(b, scale, query.dtype)


def _scores(query: Value, key: Value, masks: Sequence[Value], is_causal: bool, first: Value | int) -> Value:
    scores = _per_query(query, key, -1)
    for mask in masks:
        scores = scores + mask
    if is_causal:
        row, column = (hlo.iota(scores.builder, scores.shape[-2:], axis, torch.int32) for axis in range(2))
        scores = hlo.where(column <= row + hlo.scalar(scores.builder, first, torch.int32), scores, -math.inf)
    return scores


def _in_blocks(
    block: Block, rows: Sequence[Value], keys: Dim, results: Sequence[Value], totals: Sequence[Value] = ()
) -> list[Value]:
    """Apply `block` to runs of positions. `results` are zeros with the shapes of the whole results."""
    b, length = rows[0].builder, rows[0].shape[POSITION]
    if b.is_unbounded(*rows[0].shape, keys):
        size = stored = 0
    else:
        stored = int(b.stored(length))
        scores_per_row = int(numel(b.stored_shape((*rows[0].shape[:POSITION], keys))))
        size = max(MIN_BLOCK, MAX_SCORES // scores_per_row)
    if size >= stored:
        found, totals = block(0, rows, totals)
        return [*found, *totals]

    count = -(-stored // size)
    size = -(-stored // count)

    def extended(x: Value) -> Value:
        # Rows of zeros add nothing to the totals.
        none = [0] * x.rank
        return hlo.pad(x, 0, none, replaced(none, POSITION, count * size - length))

    rows = [extended(x) for x in rows]

    def step(i: Value, *state: Value) -> list[Value]:
        parts = [hlo.slice(x, POSITION, i * size, size) for x in rows]
        found, sums = block(i * size, parts, state[len(results) :])
        return [
            hlo.update_slice(*pair, POSITION, i * size) for pair in zip(state, found, strict=False)
        ] + sums

    state = hlo.for_loop(count, step, [*map(extended, results), *totals])
    return [hlo.slice(x, POSITION, 0, length) for x in state[: len(results)]] + state[len(results) :]


def _has_dropout(node: Node) -> str | None:
    return "has no lowering with dropout" if node.arguments["dropout_p"] != 0 else None


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default, unless=_has_dropout)
def attention(
    query: Value, key: Value, value: Value, *, is_causal: bool, attn_mask: Value | None, scale: Scalar | None
) -> list[Value]:
    b, lowest = query.builder, torch.finfo(opmath(query.dtype)).min
    if _unrepeated(key).shape[1] == _unrepeated(value).shape[1]:
        key, value = _unrepeated(key), _unrepeated(value)
    query, key, value = (x.to(opmath(x.dtype)) for x in (query, key, value))

    def block(
        first: Value | int, rows: Sequence[Value], _: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        # XLA drops a batch of one from the products alone, which keeps it from fusing them with the rest.
        single = [0] if query.shape[0] == 1 else []
        keys, values, queries, *masks = (hlo.squeeze(x, single) for x in (key, value, *rows))
        scores, last = _scores(queries, keys, masks, is_causal, first), [queries.rank - 1]
        # A row with every key masked has weights of 0, and so a result of 0. Any other sums to 1 or more.
        top = hlo.reduce(scores, hlo.maximum, lowest, last, keepdim=True)
        weights = hlo.exp(scores - top)
        total = hlo.sum(weights, last, keepdim=True)
        result = _per_query(weights, values, -2) / hlo.maximum(total, 1)
        logsumexp = hlo.where(hlo.eq(total, 0), 0, top + hlo.log(total))
        shape = rows[0].shape[:-1]
        return [hlo.reshape(result, (*shape, value.shape[-1])), hlo.reshape(logsumexp, shape)], []

    shape = query.shape[:-1]
    zeros = [hlo.full(b, (*shape, value.shape[-1]), 0, query.dtype), hlo.full(b, shape, 0, query.dtype)]
    rows = [query * _scale(query, scale), *_masks(attn_mask, query)]
    return _in_blocks(block, rows, key.shape[POSITION], zeros)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward.default, widen=True, unless=_has_dropout)
def attention_backward(
    grad: Value,
    query: Value,
    key: Value,
    value: Value,
    result: Value,
    logsumexp: Value,
    *,
    is_causal: bool,
    attn_mask: Value | None,
    scale: Scalar | None,
) -> list[Value]:
    def block(
        first: Value | int, rows: Sequence[Value], totals: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        scaled, grad, logsumexp, expected, *masks = rows
        weights = hlo.exp(_scores(scaled, key, masks, is_causal, first) - logsumexp)
        of_scores = weights * (_per_query(grad, value, -1) - expected)
        of_key = totals[0] + _over_queries(of_scores, scaled, key.shape[1])
        of_value = totals[1] + _over_queries(weights, grad, value.shape[1])
        return [_per_query(of_scores, key, -2)], [of_key, of_value]

    factor = _scale(query, scale)
    rows = [query * factor, grad, hlo.unsqueeze(logsumexp, 3), hlo.sum(grad * result, [3], keepdim=True)]
    rows += _masks(attn_mask, query)
    zeros = [hlo.full_like(x, 0) for x in (query, key, value)]
    of_query, of_key, of_value = _in_blocks(block, rows, key.shape[POSITION], zeros[:1], zeros[1:])
    return [of_query * factor, of_key, of_value]
