"""Reads and writes at positions that are computed at run time. Callers check the positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.creation import broadcast, broadcast_in_dim, full, iota, shape_tensor
from torch_disc.lowering.hlo.elementwise import maximum, minimum, where
from torch_disc.lowering.hlo.layout import barrier, transpose, untranspose
from torch_disc.lowering.hlo.overlap import may_overlap
from torch_disc.lowering.hlo.padding import fill_padding
from torch_disc.lowering.ir.shapes import Shape, broadcast_shapes, numel, without
from torch_disc.traits import Feature

__all__ = ["gather", "runs", "scatter"]

Combine = Callable[[Value, Value], Value]


def _coordinates(indices: Sequence[Value]) -> Value:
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
    b, coordinates = x.builder, _coordinates(indices)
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
    operands, shape = [vector, _coordinates([starts])], (*starts.shape, length)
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


def scatter(
    x: Value,
    indices: Sequence[Value],
    axes: Sequence[int],
    updates: Value,
    combine: Combine = lambda old, new: new,
) -> Value:
    """Write where `gather` reads; `updates` broadcasts to its result. A bad position is dropped."""
    b, coordinates = x.builder, _coordinates(indices)
    batch = coordinates.shape[:-1]
    updates = broadcast(updates, batch + without(x.shape, axes))
    if 0 in x.shape or 0 in updates.shape:
        return x
    if Feature.INDEX_BOUNDS in b.capabilities.missing:
        return _scatter_in_bounds(x, indices, axes, updates, combine)
    if may_overlap(x, updates):  # XLA may turn a scatter into a write of a slice
        updates = barrier(updates)
    return _scatter(x, fill_padding(coordinates, range(len(batch)), -1), axes, updates, combine)


def _scatter_in_bounds(
    x: Value, indices: Sequence[Value], axes: Sequence[int], updates: Value, combine: Combine
) -> Value:
    """Write whole rows of a matrix, with one spare row at its end that takes every bad position."""
    from torch_disc.lowering.hlo import movement  # built on `gather`

    b, others = x.builder, [axis for axis in range(x.rank) if axis not in axes]
    batch = updates.shape[: updates.rank - len(others)]
    source = transpose(x, [*axes, *others])
    rows, width = numel(source.shape[: len(axes)]), numel(source.shape[len(axes) :])
    row, inside = full(b, batch, 0, torch.int64), full(b, batch, True, torch.bool)
    for index, size in zip(indices, source.shape, strict=False):
        index = index.to(torch.int64)
        row, inside = row * size + index, inside & (index >= 0) & (index < size)
    row = fill_padding(movement.reshape(where(inside, row, rows), [numel(batch), 1]), [0], rows)
    matrix = movement.pad(movement.reshape(source, [rows, width]), 0, [0, 0], [1, 0])
    written = _scatter(matrix, row, [0], movement.reshape(updates, [numel(batch), width]), combine)
    return untranspose(movement.reshape(movement.slice(written, 0, 0, rows), source.shape), [*axes, *others])


def _scatter(x: Value, coordinates: Value, axes: Sequence[int], updates: Value, combine: Combine) -> Value:
    b, batch = x.builder, coordinates.shape[:-1]
    numbers = stablehlo.ScatterDimensionNumbers.get(
        update_window_dims=list(range(len(batch), updates.rank)),
        inserted_window_dims=sorted(axes),
        input_batching_dims=[],
        scatter_indices_batching_dims=[],
        scattered_dims_to_operand_dims=list(axes),
        index_vector_dim=len(batch),
    )
    operands = [x, coordinates, updates]
    body = b.body(combine, [(x.dtype, ())] * 2)
    return b.emit("scatter", operands, x.dtype, x.shape, bodies=[body], scatter_dimension_numbers=numbers)
