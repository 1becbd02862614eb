"""Distances between the rows of matrices."""

from __future__ import annotations

import math

import numpy as np
import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ops.positions import put
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten


def vector_norm(x: Value, p: float) -> Value:
    """The p-norm along the last axis."""
    last = [x.rank - 1]
    if p == 0:
        return hlo.sum(hlo.ne(x, 0).to(x.dtype), last)
    if p == 1:
        return hlo.sum(hlo.abs(x), last)
    if p == 2:
        return hlo.sqrt(hlo.sum(x * x, last))
    if p == math.inf:
        return hlo.maximum(hlo.max(hlo.abs(x), last), 0)
    return hlo.power(hlo.sum(hlo.power(hlo.abs(x), p), last), 1 / p)


def _norm_backward(grad: Value, x: Value, norm: Value, p: float) -> Value:
    """The gradient of `vector_norm`, which ATen takes to be zero where it is undefined."""
    grad, norm = hlo.unsqueeze(grad, grad.rank), hlo.unsqueeze(norm, norm.rank)
    if p == 0:
        return hlo.full_like(x, 0)
    if p == 1:
        return grad * hlo.sign(x)
    if p == math.inf:
        return hlo.where(hlo.eq(hlo.abs(x), norm), grad * hlo.sign(x), 0)
    slope = x / norm if p == 2 else hlo.sign(x) * hlo.power(hlo.abs(x) / norm, p - 1)
    return hlo.where(hlo.eq(norm, 0) | hlo.eq(x, 0), 0, grad * slope)


def _cross_differences(x1: Value, x2: Value) -> Value:
    return hlo.unsqueeze(x1, x1.rank - 1) - hlo.unsqueeze(x2, x2.rank - 2)


@lowers(aten._cdist_forward.default, widen=True)
def cdist(x1: Value, x2: Value, p: float) -> Value:
    differences = _cross_differences(x1, x2)
    if p == math.inf:  # ATen's maximum skips NaN here, though not in pdist
        differences = hlo.where(hlo.is_nan(differences), 0, differences)
    return vector_norm(differences, p)


@lowers(aten._cdist_backward.default, widen=True)
def cdist_backward(
    grad: Value, x1: Value, x2: Value, p: float, distances: Value, *, out: TensorType
) -> Value:
    if 0 in grad.shape:  # the batch axes are then not broadcast
        return hlo.full(grad.builder, out.shape, 0, out.dtype)
    shares = _norm_backward(grad, _cross_differences(x1, x2), distances, p)
    return hlo.sum(shares, [shares.rank - 2])


def _pairs(x: Value) -> list[Value]:
    """The first and the second row of each pair."""
    return [x.builder.constant(rows, torch.int32) for rows in np.triu_indices(int(x.shape[0]), 1)]


@lowers(aten._pdist_forward.default, widen=True)
def pdist(x: Value, p: float) -> Value:
    first, second = _pairs(x)
    return vector_norm(hlo.take(x, first, 0) - hlo.take(x, second, 0), p)


@lowers(aten._pdist_backward.default, widen=True)
def pdist_backward(grad: Value, x: Value, p: float, distances: Value) -> Value:
    first, second = _pairs(x)
    shares = _norm_backward(grad, hlo.take(x, first, 0) - hlo.take(x, second, 0), distances, p)
    return put(put(hlo.full_like(x, 0), first, 0, shares, hlo.add), second, 0, -shares, hlo.add)
