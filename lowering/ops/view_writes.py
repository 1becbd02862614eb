"""Writes through views, which functionalization turns into copies of the base."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Dim, wrap_axis
from torch_disc.lowering.ops.positions import diagonal_places, from_start, on_axis, selected
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten


@lowers(aten.slice_scatter.default)
def slice_scatter(x: Value, src: Value, dim: int, start: Dim | None, *, step: Dim) -> Value:
    axis, src = wrap_axis(dim, x.rank), src.to(x.dtype)
    first = 0 if start is None else from_start(x, axis, start)
    if step == 1:
        return hlo.update_slice(x, src, axis, first)
    distance = hlo.iota(x.builder, (x.shape[axis],), 0) - first
    written = (distance >= 0) & (distance < src.shape[axis] * step) & hlo.eq(hlo.remainder(distance, step), 0)
    return hlo.where(on_axis(written, x.rank, axis), hlo.take(src, distance / step, axis), x)


@lowers(aten.select_scatter.default)
def select_scatter(x: Value, src: Value, dim: int, index: Dim) -> Value:
    axis = wrap_axis(dim, x.rank)
    return hlo.update_slice(x, hlo.unsqueeze(src.to(x.dtype), axis), axis, selected(x, axis, index))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(x: Value, src: Value, offset: Dim, dim1: int, dim2: int) -> Value:
    places = diagonal_places(x.builder, src.shape[-1], offset)
    axes = [wrap_axis(dim1, x.rank), wrap_axis(dim2, x.rank)]
    return hlo.scatter(x, places, axes, hlo.moveaxis(src.to(x.dtype), src.rank - 1, 0))
