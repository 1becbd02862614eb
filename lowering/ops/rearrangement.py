"""Joining, repeating and reordering elements."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import Dim, is_static, wrap_axis
from torch_disc.lowering.ops.positions import flattened, wrapped
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten
prims = torch.ops.prims


@lowers(aten.cat.default, prims.cat.default)
def cat(tensors: list[Value], dim: int, *, out: TensorType) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    parts = [x.to(out.dtype) for x in tensors if x.rank == out.rank]
    return hlo.concatenate(parts, wrap_axis(dim, out.rank))


@lowers(aten.stack.default)
def stack(tensors: list[Value], dim: int, *, out: TensorType) -> Value:
    axis = wrap_axis(dim, out.rank)
    return hlo.concatenate([hlo.unsqueeze(x.to(out.dtype), axis) for x in tensors], axis)


@lowers(aten.repeat.default)
def repeat(x: Value, repeats: list[Dim], *, out: TensorType) -> Value:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    paired = [size for pair in zip(repeats, sizes, strict=True) for size in pair]
    tiles = hlo.broadcast_in_dim(hlo.reshape(x, sizes), paired, range(1, len(paired), 2))
    return hlo.reshape(tiles, out.shape)


@lowers(aten.flip.default, prims.rev.default)
def flip(x: Value, dims: list[int]) -> Value:
    return hlo.reverse(x, [wrap_axis(dim, x.rank) for dim in dims]) if x.rank else x


@lowers(aten.im2col.default)
def im2col(
    x: Value, size: list[Dim], dilation: list[Dim], padding: list[Dim], stride: list[Dim], *, out: TensorType
) -> Value:
    """One axis at a time, so that the last and largest step copies whole rows."""
    first = x.rank - 2
    borders = [*[0] * first, *padding]
    x = hlo.pad(x, 0, borders, borders)
    for i in (1, 0):
        axis, taps, step, gap = x.rank - 2 + i, int(size[i]), int(stride[i]), int(dilation[i])
        count = (x.shape[axis] - (taps - 1) * gap - 1) // step + 1
        if (step, gap) == (taps, 1):  # the windows tile the axis, as patches do
            tiled = (*x.shape[:axis], count, taps, *x.shape[axis + 1 :])
            x = hlo.moveaxis(hlo.reshape(hlo.slice(x, axis, 0, count * taps), tiled), axis + 1, first)
        else:
            slices = (hlo.slice(x, axis, tap * gap, count, step) for tap in range(taps))
            x = hlo.concatenate([hlo.unsqueeze(each, first) for each in slices], first)
    return hlo.reshape(x, out.shape)


@lowers(aten.roll.default)
def roll(x: Value, shifts: list[Dim], dims: list[int]) -> Value:
    if not dims or not x.rank:
        return hlo.reshape(_rolled(flattened(x), shifts[0], 0), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _rolled(x, shift, wrap_axis(dim, x.rank))
    return x


def _rolled(x: Value, shift: Dim, axis: int) -> Value:
    size = x.shape[axis]
    if is_static(size, shift):
        moved = shift % size
        return hlo.concatenate(
            [hlo.slice(x, axis, size - moved, moved), hlo.slice(x, axis, 0, size - moved)], axis
        )
    return hlo.take(x, wrapped(hlo.remainder(hlo.iota(x.builder, (size,), 0) - shift, size), size), axis)


@lowers(aten.channel_shuffle.default)
def channel_shuffle(x: Value, groups: Dim) -> Value:
    grouped = hlo.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return hlo.reshape(hlo.moveaxis(grouped, 1, 2), x.shape)


def _diagonal_numbers(x: Value) -> Value:
    """Each element's column less its row."""
    return hlo.iota(x.builder, x.shape[-2:], 1) - hlo.iota(x.builder, x.shape[-2:], 0)


@lowers(aten.tril.default)
def tril(x: Value, diagonal: Dim = 0) -> Value:
    return hlo.where(_diagonal_numbers(x) <= diagonal, x, 0)


@lowers(aten.triu.default)
def triu(x: Value, diagonal: Dim = 0) -> Value:
    return hlo.where(_diagonal_numbers(x) >= diagonal, x, 0)
