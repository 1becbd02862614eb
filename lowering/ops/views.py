"""Views. A Value has no memory, so these only select and rearrange elements.

A view that leaves its region is redone by ATen on its base, which keeps the aliasing.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value
from torch_disc.lowering.graph import TensorType
from torch_disc.lowering.ops.positions import from_start
from torch_disc.lowering.registry import lowers
from torch_disc.lowering.shapes import Dim, wrap_axis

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
    return hlo.squeeze(hlo.slice(x, axis, from_start(x, axis, index), 1), [axis])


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
