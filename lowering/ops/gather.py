"""Reads at positions that a tensor holds."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import wrap_axis
from torch_disc.lowering.ops.positions import (
    Subscript,
    along_axis,
    as_vector,
    at_least_1d,
    checked,
    flattened,
    has_mask,
    picked,
    running_total,
    segment_of,
)
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten


@lowers(aten.embedding.default)
def embedding(weight: Value, indices: Value) -> Value:
    return hlo.take(weight, checked(indices, weight.shape[0], IndexError), 0)


def _read(x: Value, subscript: Subscript) -> Value:
    if len(subscript.axes) == 1 and subscript.indices[0].rank == 1:
        return picked(x, subscript.indices[0], subscript.axes[0])
    return hlo.transpose(hlo.gather(x, subscript.indices, subscript.axes), subscript.order)


@lowers(aten.index.Tensor, unless=has_mask)
def index(x: Value, indices: list[Value | None]) -> Value:
    return _read(x, Subscript(x, indices, check=True))


@lowers(aten._unsafe_index.Tensor, unless=has_mask)
def unsafe_index(x: Value, indices: list[Value | None]) -> Value:
    return _read(x, Subscript(x, indices, check=False))


@lowers(aten.gather.default)
def gather(x: Value, dim: int, index: Value, *, out: TensorType) -> Value:
    x, axis = at_least_1d(x), wrap_axis(dim, x.rank)
    if (vector := as_vector(index, axis)) is not None:
        for other in set(range(x.rank)) - {axis}:  # the index may be smaller
            x = hlo.slice(x, other, 0, index.shape[other])
        return picked(x, checked(vector, x.shape[axis], RuntimeError), axis)
    index = checked(at_least_1d(index), x.shape[axis], RuntimeError)
    return hlo.reshape(hlo.gather(x, along_axis(index, axis), range(x.rank)), out.shape)


@lowers(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value, *, out: TensorType) -> Value:
    x, axis = at_least_1d(x), wrap_axis(dim, x.rank)
    # ATen has a kernel of its own for the second axis.
    index = checked(at_least_1d(index), x.shape[axis], RuntimeError if axis == 1 else IndexError)
    return hlo.reshape(picked(x, index, axis), out.shape)


@lowers(aten.take.default)
def take(x: Value, index: Value) -> Value:
    return hlo.take(flattened(x), checked(index, x.numel, IndexError, wrap=True), 0)


@lowers(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Value, *, out: TensorType) -> Value:
    repeats, (length,) = repeats.to(torch.int64), out.shape
    hlo.check(repeats >= 0, RuntimeError, "repeats can not be negative", asserted=True)
    hlo.check(
        hlo.eq(hlo.sum(repeats, [0]), length),
        RuntimeError,
        "output_size is not the sum of the repeats",
        asserted=True,
    )
    return segment_of(running_total(repeats) - repeats, length)
