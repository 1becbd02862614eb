"""Reads at positions that are computed at run time. Callers check the positions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.creation import broadcast, broadcast_in_dim, full, iota, shape_tensor
from torch_disc.lowering.hlo.elementwise import maximum, minimum
from torch_disc.lowering.hlo.layout import transpose
from torch_disc.lowering.ir.shapes import Shape, broadcast_shapes, without
from torch_disc.traits import Feature

__all__ = ["gather", "runs"]


def stacked(indices: Sequence[Value]) -> Value:
    """Broadcast the indices together and stack them on a new last axis."""
    shape = broadcast_shapes(*(index.shape for index in indices))
    dtype = torch.int32 if all(index.dtype == torch.int32 for index in indices) else torch.int64
    columns = [
        broadcast_in_dim(broadcast(i.to(dtype), shape), (*shape, 1), range(len(shape))) for i in indices
    ]
    if len(columns) == 1:
        return columns[0]
    return columns[0].builder.emit(
        "concatenate", columns, dtype, (*shape, len(columns)), dimension=len(shape)
    )


def gather(x: Value, indices: Sequence[Value], axes: Sequence[int]) -> Value:
    """Index `axes[i]` by `indices[i]`, clamped. The result has the indices' axes, then x's others."""
    if Feature.INDEX_BOUNDS in x.builder.capabilities.missing:
        indices = [
            minimum(maximum(i.to(torch.int64), 0), x.shape[a] - 1) for i, a in zip(indices, axes, strict=True)
        ]
    b, coordinates = x.builder, stacked(indices)
    batch = coordinates.shape[:-1]
    shape = batch + without(x.shape, axes)
    if 0 in x.shape or 0 in shape:
        return full(b, shape, 0, x.dtype)
    if Feature.DYNAMIC_GATHER in b.capabilities.missing:
        if b.is_unbounded(*without(x.shape, axes)):
            return _gather_open_axes(x, indices, axes, batch)
        if len(indices) == 1 and b.is_unbounded(*batch):
            coordinates = indices[0].to(coordinates.dtype)  # the last axis, of size 1, may be left implied
    numbers = stablehlo.GatherDimensionNumbers.get(
        offset_dims=list(range(len(batch), len(shape))),
        collapsed_slice_dims=sorted(axes),
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=list(axes),
        index_vector_dim=len(batch),
    )
    window = [1 if axis in axes else b.stored(size) for axis, size in enumerate(x.shape)]
    if b.is_unbounded(*window):
        operands = [x, coordinates, shape_tensor(b, window)]
        return b.emit("dynamic_gather", operands, x.dtype, shape, dimension_numbers=numbers)
    return b.emit("gather", [x, coordinates], x.dtype, shape, dimension_numbers=numbers, slice_sizes=window)


def runs(vector: Value, starts: Value, length: int) -> Value:
    """On a new last axis, `length` consecutive elements from each start. All sizes are static."""
    numbers = stablehlo.GatherDimensionNumbers.get([starts.rank], [], [], [], [0], starts.rank)
    operands, shape = [vector, stacked([starts])], (*starts.shape, length)
    return vector.builder.emit(
        "gather", operands, vector.dtype, shape, dimension_numbers=numbers, slice_sizes=[length]
    )


def _gather_open_axes(x: Value, indices: Sequence[Value], axes: Sequence[int], batch: Shape) -> Value:
    """Index the unbounded axes as well, by every position, which leaves a window of fixed size."""
    b, others = x.builder, [axis for axis in range(x.rank) if axis not in axes]
    open_axes = [axis for axis in others if b.is_unbounded(x.shape[axis])]
    grid = (*batch, *(x.shape[axis] for axis in open_axes))
    given = [broadcast_in_dim(broadcast(index, batch), grid, range(len(batch))) for index in indices]
    every = [iota(b, grid, axis) for axis in range(len(batch), len(grid))]
    result = gather(x, [*given, *every], [*axes, *open_axes])
    order = open_axes + [axis for axis in others if axis not in open_axes]
    return transpose(result, [*range(len(batch)), *(len(batch) + order.index(axis) for axis in others)])
