"""Views. A Value has no memory, so these only select and rearrange elements.

A view that leaves its region is redone by ATen on its base, which keeps the aliasing.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Builder, Operand, Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import Dim, wrap_axis
from torch_disc.lowering.ops.positions import at_least_1d, diagonal_places, from_start, selected
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten
prims = torch.ops.prims


@lowers(aten.alias.default, aten.detach.default, aten.lift_fresh.default, prims.view_of.default)
def alias(x: Value) -> Value:
    return x


@lowers(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
    prims.collapse_view.default,
    prims.reshape.default,
    prims.split_dim.default,
    prims.squeeze.default,
)
def view(x: Value, *, out: TensorType) -> Value:
    return hlo.reshape(x, out.shape)


@lowers(aten.expand.default)
def expand(x: Value, *, out: TensorType) -> Value:
    return hlo.broadcast(x, out.shape)


@lowers(prims.broadcast_in_dim.default)
def broadcast_in_dim(x: Value, *, broadcast_dimensions: list[int], out: TensorType) -> Value:
    return hlo.broadcast_in_dim(x, out.shape, broadcast_dimensions)


@lowers(aten.permute.default, prims.transpose.default)
def permute(x: Value, dims: list[int]) -> Value:
    return hlo.transpose(x, [wrap_axis(dim, x.rank) for dim in dims])


@lowers(aten.t.default)
def t(x: Value) -> Value:
    return hlo.transpose(x, range(x.rank)[::-1])


@lowers(aten.transpose.int)
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    first, second = wrap_axis(dim0, x.rank), wrap_axis(dim1, x.rank)
    swapped = {first: second, second: first}
    return hlo.transpose(x, [swapped.get(axis, axis) for axis in range(x.rank)])


@lowers(aten.slice.Tensor)
def slice_(x: Value, dim: int, start: Dim | None, *, step: Dim, out: TensorType) -> Value:
    axis = wrap_axis(dim, x.rank)
    first = 0 if start is None else from_start(x, axis, start)
    return hlo.slice(x, axis, first, out.shape[axis], int(step))


@lowers(aten.select.int)
def select(x: Value, dim: int, index: Dim) -> Value:
    axis = wrap_axis(dim, x.rank)
    return hlo.squeeze(hlo.slice(x, axis, selected(x, axis, index), 1), [axis])


@lowers(
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
def split(x: Value, *, dim: int, out: Sequence[TensorType]) -> list[Value]:
    axis = wrap_axis(dim, x.rank)
    sizes = [part.shape[axis] for part in out]
    starts = itertools.accumulate(sizes, initial=0)
    return [hlo.slice(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers(aten.unbind.int)
def unbind(x: Value, dim: int, *, out: Sequence[TensorType]) -> list[Value]:
    return [select(x, dim, index) for index in range(len(out))]


@lowers(aten.diagonal.default)
def diagonal(x: Value, offset: Dim, dim1: int, dim2: int, *, out: TensorType) -> Value:
    places = diagonal_places(x.builder, out.shape[-1], offset)
    taken = hlo.gather(x, places, [wrap_axis(dim1, x.rank), wrap_axis(dim2, x.rank)])
    return hlo.moveaxis(taken, 0, taken.rank - 1)


@lowers(aten.unfold.default)
def unfold(x: Value, dimension: int, size: Dim, step: Dim, *, out: TensorType) -> Value:
    if x.rank == 0:
        return at_least_1d(x)
    b, axis = x.builder, wrap_axis(dimension, x.rank)
    windows = (out.shape[axis], size)
    places = hlo.iota(b, windows, 0) * step + hlo.iota(b, windows, 1)
    return hlo.moveaxis(hlo.take(x, places, axis), axis + 1, x.rank)


@lowers(aten._conj.default, prims.conj.default)
def conj(x: Operand, *, b: Builder, out: TensorType) -> Value:
    return hlo.conj(hlo.scalar(b, x, out.dtype))  # a product's backward conjugates a Python factor too


@lowers(aten._neg_view.default)
def neg_view(x: Value) -> Value:
    return -x


@lowers(aten.view_as_real.default)
def view_as_real(x: Value) -> Value:
    return hlo.concatenate([hlo.unsqueeze(part, x.rank) for part in (hlo.real(x), hlo.imag(x))], x.rank)


@lowers(aten.view_as_complex.default)
def view_as_complex(x: Value) -> Value:
    return hlo.complex(select(x, -1, 0), select(x, -1, 1))


@lowers(aten.view.dtype, prims.view_of_dtype.default)
def view_dtype(x: Value, *, out: TensorType) -> Value:
    # StableHLO reinterprets neither complex numbers nor booleans.
    source = view_as_real(x) if x.dtype.is_complex else x.to(torch.uint8) if x.dtype == torch.bool else x
    dtype = torch.uint8 if out.dtype == torch.bool else out.dtype.to_real()
    shape = (*out.shape, 2) if out.dtype.is_complex else out.shape
    pieces = dtype.itemsize // source.dtype.itemsize
    if pieces > 1:
        source = hlo.reshape(source, (*shape, pieces))
    result = hlo.reshape(hlo.bitcast(source, dtype), shape)
    return view_as_complex(result) if out.dtype.is_complex else result
