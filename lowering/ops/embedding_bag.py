"""Bags of embeddings, and the renormalization of the rows that are looked up."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import Node, TensorType
from torch_disc.lowering.ir.shapes import Dim
from torch_disc.lowering.ops.distances import vector_norm
from torch_disc.lowering.ops.positions import checked, flattened, put, segment_of
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def _bags(indices: Value, offsets: Value, padding_idx: int) -> Value:
    """The bag of each index. Padding gets -1, which a scatter drops."""
    return hlo.where(hlo.eq(indices, padding_idx), -1, segment_of(offsets, indices.shape[0]))


def _column(x: Value) -> Value:
    return hlo.unsqueeze(x, 1)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default, widen=True)
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    *,
    mode: int,
    per_sample_weights: Value | None,
    padding_idx: int,
    out: Sequence[TensorType],
) -> tuple[Value | None, ...]:
    b, shape, length = weight.builder, out[0].shape, indices.shape[0]
    indices = checked(indices, weight.shape[0], RuntimeError)
    starts_at_zero = hlo.eq(offsets, 0) | (hlo.iota(b, offsets.shape, 0) > 0)
    hlo.check(
        starts_at_zero & (offsets <= length),
        RuntimeError,
        "offsets must run from 0 to the input's length",
        asserted=True,
    )
    bags, rows = _bags(indices, offsets, padding_idx), hlo.take(weight, indices, 0)
    sizes = put(hlo.full(b, out[2].shape, 0, torch.int64), bags, 0, b.constant(1, torch.int64), hlo.add)
    counts = _column(hlo.slice(sizes, 0, 0, shape[0]))
    winners = hlo.full(b, out[3].shape, 0, torch.int64)
    if mode == _MAX:
        result = put(hlo.full(b, shape, -math.inf, rows.dtype), bags, 0, rows, hlo.maximum)
        wins = hlo.eq(rows, hlo.take(result, bags, 0))
        places = hlo.where(wins, hlo.iota(b, rows.shape, 0), length)
        first = put(hlo.full(b, shape, length, torch.int64), bags, 0, places, hlo.minimum)
        result, winners = (
            hlo.where(counts > 0, result, 0),
            hlo.where(first < length, hlo.take(indices, first, 0), 0),
        )
    else:
        if per_sample_weights is not None:
            rows = rows * _column(per_sample_weights.to(rows.dtype))
        result = put(hlo.full(b, shape, 0, rows.dtype), bags, 0, rows, hlo.add)
        if mode == _MEAN:
            result = result / hlo.maximum(counts, 1).to(rows.dtype)
    return result, None if 0 in out[1].shape else segment_of(offsets, length), sizes, winners


def _scales_by_frequency(node: Node) -> str | None:
    return "has no lowering for scale_grad_by_freq" if node.arguments["scale_grad_by_freq"] else None


@lowers(aten._embedding_bag_backward.default, widen=True, unless=_scales_by_frequency)
def embedding_bag_backward(
    grad: Value,
    indices: Value,
    offsets: Value,
    *,
    bag_size: Value,
    maximum_indices: Value,
    num_weights: Dim,
    mode: int,
    per_sample_weights: Value | None,
    padding_idx: int,
) -> Value:
    b = grad.builder
    zeros = hlo.full(b, (num_weights, grad.shape[1]), 0, grad.dtype)
    counts = _column(hlo.slice(bag_size, 0, 0, grad.shape[0]))
    if mode == _MAX:
        rows = hlo.where(counts > 0, maximum_indices, -1)
        return hlo.scatter(zeros, [rows, hlo.iota(b, grad.shape, 1)], [0, 1], grad, hlo.add)
    if mode == _MEAN:
        grad = grad / hlo.maximum(counts, 1).to(grad.dtype)
    bags = _bags(indices, offsets, padding_idx)
    shares = hlo.take(grad, bags, 0)
    if per_sample_weights is not None:
        shares = shares * _column(per_sample_weights.to(grad.dtype))
    return put(zeros, hlo.where((bags >= 0) & (bags < grad.shape[0]), indices, -1), 0, shares, hlo.add)


@lowers(aten._embedding_bag_per_sample_weights_backward.default, widen=True)
def per_sample_weights_backward(
    grad: Value, weight: Value, indices: Value, offsets: Value, *, padding_idx: int
) -> Value:
    bags = _bags(indices, offsets, padding_idx)
    products = hlo.sum(hlo.take(grad, bags, 0) * hlo.take(weight, indices, 0), [1])
    return hlo.where((bags >= 0) & (bags < grad.shape[0]), products, 0)


@lowers(aten.embedding_renorm.default, widen=True)
def embedding_renorm(weight: Value, indices: Value, max_norm: float, norm_type: float) -> Value:
    indices = checked(flattened(indices), weight.shape[0], IndexError, wrap=True)
    rows = hlo.take(weight, indices, 0)
    norms = _column(vector_norm(rows, norm_type))
    return put(weight, indices, 0, hlo.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))
