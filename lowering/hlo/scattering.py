"""Writes at positions that are computed at run time. Callers check the positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.creation import assume_shape, broadcast, full
from torch_disc.lowering.hlo.elementwise import where
from torch_disc.lowering.hlo.indexing import stacked
from torch_disc.lowering.hlo.layout import barrier, materialize, transpose, untranspose
from torch_disc.lowering.hlo.movement import pad, reshape, slice
from torch_disc.lowering.hlo.padding import as_stored, fill_padding
from torch_disc.lowering.hlo.provenance import may_overlap
from torch_disc.lowering.ir.shapes import numel, without
from torch_disc.traits import Feature, Trait

__all__ = ["scatter"]

Combine = Callable[[Value, Value], Value]


def scatter(
    x: Value,
    indices: Sequence[Value],
    axes: Sequence[int],
    updates: Value,
    combine: Combine = lambda old, new: new,
) -> Value:
    """Write where `gather` reads; `updates` broadcasts to its result. A bad position is dropped."""
    b, coordinates = x.builder, stacked(indices)
    batch = coordinates.shape[:-1]
    updates = broadcast(updates, batch + without(x.shape, axes))
    if 0 in x.shape or 0 in updates.shape:
        return x
    if Feature.INDEX_BOUNDS in b.capabilities.missing:
        return _scatter_in_bounds(x, indices, axes, updates, combine)
    if may_overlap(x, updates):  # XLA may turn a scatter into a write of a slice
        updates = barrier(updates)
    if Trait.SCALAR_KERNELS in b.capabilities.traits and len(axes) == x.rank > 1 and _has_short_addresses(x):
        return _scatter_by_address(x, indices, axes, updates, combine)
    if Trait.SCALAR_KERNELS in b.capabilities.traits and _has_scattered_windows(x, axes, updates):
        order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
        rows = scatter(materialize(transpose(x, order)), indices, range(len(axes)), updates, combine)
        return untranspose(rows, order)
    return _scatter(x, fill_padding(coordinates, range(len(batch)), -1), axes, updates, combine)


def _has_scattered_windows(x: Value, axes: Sequence[int], updates: Value) -> bool:
    """Whether each update's elements lie far apart in `x`, and there are enough to pay for transposing it."""
    b = x.builder
    if x.rank - 1 not in axes or len(axes) == x.rank or b.is_unbounded(*x.shape, *updates.shape):
        return False
    return numel(b.stored_shape(updates.shape)) >= max(numel(b.stored_shape(x.shape)), 1 << 16)


def _has_short_addresses(x: Value) -> bool:
    return not x.builder.is_unbounded(*x.shape) and numel(x.builder.stored_shape(x.shape)) < 2**31


def _scatter_by_address(
    x: Value, indices: Sequence[Value], axes: Sequence[int], updates: Value, combine: Combine
) -> Value:
    """The coordinates are stored, so one int32 for each element saves most of the memory and the time."""
    stored = as_stored(x)
    address, inside = (
        full(x.builder, updates.shape, 0, torch.int32),
        full(x.builder, updates.shape, True, torch.bool),
    )
    for index, axis in zip(indices, axes, strict=True):
        address = address + index.to(torch.int32) * numel(stored.shape[axis + 1 :])
        inside = inside & (index >= 0) & (index < stored.shape[axis])
    address = as_stored(fill_padding(where(inside, address, -1), range(updates.rank), -1))
    flat = [reshape(part, [part.numel]) for part in (stored, address, as_stored(updates))]
    written = _scatter(flat[0], stacked([flat[1]]), [0], flat[2], combine)
    return assume_shape(reshape(written, stored.shape), x.shape)


def _scatter_in_bounds(
    x: Value, indices: Sequence[Value], axes: Sequence[int], updates: Value, combine: Combine
) -> Value:
    """Write whole rows of a matrix, with one spare row at its end that takes every bad position."""
    b, others = x.builder, [axis for axis in range(x.rank) if axis not in axes]
    batch = updates.shape[: updates.rank - len(others)]
    source = transpose(x, [*axes, *others])
    rows, width = numel(source.shape[: len(axes)]), numel(source.shape[len(axes) :])
    row, inside = full(b, batch, 0, torch.int64), full(b, batch, True, torch.bool)
    for index, size in zip(indices, source.shape, strict=False):
        index = index.to(torch.int64)
        row, inside = row * size + index, inside & (index >= 0) & (index < size)
    row = fill_padding(reshape(where(inside, row, rows), [numel(batch), 1]), [0], rows)
    matrix = pad(reshape(source, [rows, width]), 0, [0, 0], [1, 0])
    written = _scatter(matrix, row, [0], reshape(updates, [numel(batch), width]), combine)
    return untranspose(reshape(slice(written, 0, 0, rows), source.shape), [*axes, *others])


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
