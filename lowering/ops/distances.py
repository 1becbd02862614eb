"""Distances between the rows of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import Dim, Shape, broadcast_shapes, numel, replaced
from torch_disc.lowering.ops.positions import Combine, on_axis, put
from torch_disc.lowering.registry import lowers
from torch_disc.traits import Trait

aten = torch.ops.aten

MOST_TERMS, RUN = 1 << 20, 8

# Takes the same places along the given axis of each operand.
Pick = Callable[[Value, int], Value]


def _magnitudes(x: Value, p: float) -> Value:
    """What a p-norm adds up, or at infinity takes the largest of."""
    if p == 0:
        return hlo.ne(x, 0).to(x.dtype)
    return x * x if p == 2 else hlo.abs(x) if p in (1, math.inf) else hlo.power(hlo.abs(x), p)


def _root(total: Value, p: float) -> Value:
    return total if p in (0, 1, math.inf) else hlo.sqrt(total) if p == 2 else hlo.power(total, 1 / p)


def vector_norm(x: Value, p: float) -> Value:
    """The p-norm along the last axis."""
    return _root(hlo.reduce(_magnitudes(x, p), hlo.maximum if p == math.inf else hlo.add, 0, [x.rank - 1]), p)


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


def _summed(
    terms: Callable[[Pick], Value],
    length: Dim,
    like: Value,
    shape: Shape,
    axis: int,
    combine: Combine = hlo.add,
) -> Value:
    """Combine `length` terms along an `axis` that the result's `shape` lacks, starting from 0.

    `terms` makes them from what it picks along such an axis of its operands. A compiler that would store
    them all gets a few at a time.
    """
    b = like.builder
    is_large = (
        not b.is_unbounded(length, *shape)
        and b.stored(length) > RUN
        and numel(b.stored_shape((length, *shape))) > MOST_TERMS
    )
    if Trait.FUSES_SHORT_REDUCTIONS not in b.capabilities.traits or not is_large:
        return hlo.reduce(terms(lambda x, _: x), combine, 0, [axis])

    def step(i: Value, total: Value) -> list[Value]:
        def pick(x: Value, along: int) -> Value:
            stored = hlo.as_stored(hlo.assume_shape(x, replaced(x.shape, along, length)))
            return hlo.assume_shape(hlo.slice(stored, along, first, RUN), replaced(x.shape, along, RUN))

        # The last run may reach back over places that are done.
        first = hlo.minimum(i * RUN, b.stored(length) - RUN)
        places = hlo.iota(b, (RUN,), 0) + first
        some = terms(pick)
        is_due = on_axis((places >= i * RUN) & (places < length), some.rank, axis)
        return [combine(total, hlo.reduce(hlo.where(is_due, some, 0), combine, 0, [axis]))]

    return hlo.for_loop((length + RUN - 1) // RUN, step, [hlo.full(b, shape, 0, like.dtype)])[0]


def _distances(x1: Value, x2: Value, p: float, skips_nan: bool) -> Value:
    # With the features first, a loop runs along the rows of x2.
    left, right = (hlo.materialize(hlo.moveaxis(x, x.rank - 1, x.rank - 2)) for x in (x1, x2))
    shape = (*broadcast_shapes(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2])

    def terms(pick: Pick) -> Value:
        u, v = pick(left, left.rank - 2), pick(right, right.rank - 2)
        gaps = hlo.unsqueeze(u, u.rank) - hlo.unsqueeze(v, v.rank - 1)
        return _magnitudes(hlo.where(hlo.is_nan(gaps), 0, gaps) if skips_nan else gaps, p)

    combine = hlo.maximum if p == math.inf else hlo.add
    return _root(_summed(terms, x1.shape[-1], x1, shape, len(shape) - 2, combine), p)


def _pulls(
    grad: Value, x1: Value, x2: Value, p: float, distances: Value, counted: Value | None = None
) -> Value:
    """The gradient of x1, from the pairs that are `counted`."""
    last = grad.rank - 1

    def terms(pick: Pick) -> Value:
        differences = hlo.unsqueeze(x1, x1.rank - 1) - hlo.unsqueeze(pick(x2, x2.rank - 2), x2.rank - 2)
        shares = _norm_backward(pick(grad, last), differences, pick(distances, last), p)
        return (
            shares if counted is None else hlo.where(hlo.unsqueeze(pick(counted, last), last + 1), shares, 0)
        )

    return _summed(terms, grad.shape[last], x1, (*grad.shape[:last], x1.shape[-1]), last)


@lowers(aten._cdist_forward.default, widen=True)
def cdist(x1: Value, x2: Value, p: float) -> Value:
    return _distances(x1, x2, p, skips_nan=p == math.inf)  # as ATen's maximum does here, though not in pdist


@lowers(aten._cdist_backward.default, widen=True)
def cdist_backward(
    grad: Value, x1: Value, x2: Value, p: float, distances: Value, *, out: TensorType
) -> Value:
    if 0 in grad.shape:  # the batch axes are then not broadcast
        return hlo.full(grad.builder, out.shape, 0, out.dtype)
    return _pulls(grad, x1, x2, p, distances)


def _pairs(x: Value) -> tuple[Value, Value, Value]:
    """Over the matrix of all pairs of rows: the first, the second, and where pdist lists the two."""
    count = x.shape[0]
    first, second = (hlo.iota(x.builder, (count, count), axis) for axis in (0, 1))
    low, high = hlo.minimum(first, second), hlo.maximum(first, second)
    return first, second, low * (2 * count - 1 - low) / 2 + high - low - 1


@lowers(aten._pdist_forward.default, widen=True)
def pdist(x: Value, p: float, *, out: TensorType) -> Value:
    first, second, place = _pairs(x)
    zeros = hlo.full(x.builder, out.shape, 0, x.dtype)
    return put(zeros, hlo.where(first < second, place, -1), 0, _distances(x, x, p, skips_nan=False))


@lowers(aten._pdist_backward.default, widen=True)
def pdist_backward(grad: Value, x: Value, p: float, distances: Value) -> Value:
    first, second, place = _pairs(x)
    return _pulls(hlo.take(grad, place, 0), x, x, p, hlo.take(distances, place, 0), hlo.ne(first, second))
