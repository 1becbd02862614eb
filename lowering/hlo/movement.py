"""Operations that move elements without computing on them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from torch_disc.lowering.hlo.builder import Broadcast, Builder, Operand, Reshaped, Value
from torch_disc.lowering.hlo.creation import (
    assume_shape,
    broadcast,
    broadcast_in_dim,
    full,
    iota,
    scalar,
    shape_tensor,
)
from torch_disc.lowering.hlo.elementwise import bitcast, maximum, remainder, where
from torch_disc.lowering.hlo.indexing import gather
from torch_disc.lowering.hlo.layout import barrier, memory_order, transpose, untranspose
from torch_disc.lowering.hlo.padding import as_stored, fill_padding
from torch_disc.lowering.hlo.provenance import may_overlap
from torch_disc.lowering.ir.shapes import Dim, Shape, is_static, numel, replaced, without
from torch_disc.traits import Trait

__all__ = [
    "concatenate", "moveaxis", "pad", "reshape", "reverse", "slice", "squeeze", "take", "unsqueeze",
    "update_slice",
]  # fmt: skip


def moveaxis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return transpose(x, order)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    return reshape(x, without(x.shape, axes))


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    b, shape = x.builder, tuple(shape)
    if x.shape != shape and isinstance(x.origin, Reshaped):
        x = x.origin.source
    if x.shape == shape:
        return x
    if 0 in shape or 0 in x.shape:
        return full(b, shape, 0, x.dtype)
    if (kept := _reshape_in_memory_order(_repeated_in_memory_order(x), shape)) is not None:
        return kept
    if b.is_unbounded(*shape):
        result = b.emit("dynamic_reshape", [x, shape_tensor(b, shape)], x.dtype, shape)
    elif any(map(b.is_padded, x.shape + shape)):
        result = _reshape_padded(x, shape)
    else:
        result = b.emit("reshape", [x], x.dtype, shape)
    return dataclasses.replace(result, origin=Reshaped(x))


def _repeated_in_memory_order(x: Value) -> Value:
    """A channels-last image whose pixels are repeated, as in upsampling, stays channels-last."""
    if not (isinstance(x.origin, Broadcast) and x.origin.axes == tuple(range(x.rank))):
        return x
    source = x.origin.source
    long_axes = [axis for axis in memory_order(source) or () if source.shape[axis] != 1]
    if not long_axes or long_axes[-1] == max(long_axes):
        return x
    # Each repeating axis follows the long one before it, with which a reshape will merge it.
    leaders = [max((long for long in long_axes if long <= axis), default=-1) for axis in range(x.rank)]
    order = sorted(range(x.rank), key=lambda axis: [-1, *long_axes].index(leaders[axis]))
    return untranspose(broadcast(transpose(source, order), [x.shape[axis] for axis in order]), order)


def _reshape_in_memory_order(x: Value, shape: Shape) -> Value | None:
    """Reshape the source of a transposition, if the axes that are merged lie side by side in it."""
    order = memory_order(x)
    if order is None or not is_static(*x.shape, *shape):
        return None
    long_axes = [axis for axis in order if x.shape[axis] != 1]
    old_places = (long_axes.index(axis) for axis in sorted(long_axes))
    new_axes = (axis for axis, size in enumerate(shape) if size != 1)
    groups = {}
    for old, new in _matching_groups(x.shape, shape):
        places = [next(old_places) for _ in old]
        if places != list(range(places[0], places[0] + len(old))):
            return None
        groups[places[0]] = [next(new_axes) for _ in new]
    new_order = [axis for axis, size in enumerate(shape) if size == 1]
    new_order += [axis for place in sorted(groups) for axis in groups[place]]
    return untranspose(reshape(transpose(x, order), [shape[axis] for axis in new_order]), new_order)


def _reshape_padded(x: Value, shape: Shape) -> Value:
    """Flatten each group of merged or split axes, and move its elements if padding lies between them."""
    b, groups = x.builder, _matching_groups(x.shape, shape)
    flat = reshape(as_stored(x), [numel(b.stored_shape(old)) for old, _ in groups])
    for axis, (old, new) in enumerate(groups):
        if is_static(*old[1:], *new[1:]):
            flat = assume_shape(flat, replaced(flat.shape, axis, numel(b.stored_shape(new))))
        else:
            make = functools.partial(_source_positions, b, old, new)
            flat = take(flat, b.once(("source positions", old, new), make), axis)
    return assume_shape(reshape(flat, b.stored_shape(shape)), shape)


def _matching_groups(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """Cut both shapes into the shortest runs that hold equally many elements."""
    old, new = tuple(n for n in old if n != 1), tuple(n for n in new if n != 1)
    for i, j in itertools.product(range(1, len(old)), range(1, len(new))):
        if numel(old[:i]) == numel(new[:j]) or numel(old[i:]) == numel(new[j:]):
            return _matching_groups(old[:i], new[:j]) + _matching_groups(old[i:], new[j:])
    return [(old, new)]


def _source_positions(b: Builder, old: Shape, new: Shape) -> Value:
    """For each stored element of the flattened `new`, its place among those of the flattened `old`."""
    stored_old, stored_new = b.stored_shape(old), b.stored_shape(new)
    dtype = torch.int32 if max(numel(stored_old), numel(stored_new)) < 2**31 else torch.int64
    rank = full(b, stored_new, 0, dtype)
    for axis, size in enumerate(new):
        rank = rank * size + iota(b, stored_new, axis, dtype)
    position = full(b, stored_new, 0, dtype)
    for axis in range(len(old) - 1, 0, -1):
        length = maximum(scalar(b, old[axis], dtype), 1)
        position = position + remainder(rank, length) * numel(stored_old[axis + 1 :])
        rank = rank / length
    return reshape(position + rank * numel(stored_old[1:]), [numel(stored_new)])


def take(x: Value, index: Value, axis: int) -> Value:
    """Replace `axis` by the axes of `index`, whose positions are clamped."""
    taken = gather(x, [index], [axis])
    end = index.rank + axis
    return transpose(taken, [*range(index.rank, end), *range(index.rank), *range(end, taken.rank)])


def _on_axis(rank: int, axis: int, value: Dim, default: Dim) -> Shape:
    return replaced([default] * rank, axis, value)


def slice(x: Value, axis: int, start: Dim | Value, size: Dim, step: int = 1) -> Value:
    """`size` elements from `start`, which must all exist."""
    b, shape = x.builder, replaced(x.shape, axis, size)
    if not isinstance(start, Value) and (start, size, step) == (0, x.shape[axis], 1):
        return x
    if 0 in shape or x.shape[axis] == 0:
        return full(b, shape, 0, x.dtype)
    if order := memory_order(x):
        return untranspose(slice(transpose(x, order), order.index(axis), start, size, step), order)
    strides = _on_axis(x.rank, axis, step, 1)
    span = (b.stored(size) - 1) * step + 1
    if b.is_unbounded(*x.shape, size):
        if isinstance(start, Value):
            return take(x, iota(b, (size,), 0) * step + start.to(torch.int64), axis)
        bounds = _on_axis(x.rank, axis, start, 0), replaced(x.shape, axis, start + span), strides
        return b.emit("real_dynamic_slice", [x, *(shape_tensor(b, part) for part in bounds)], x.dtype, shape)

    x = as_stored(x)
    if not isinstance(start, int):
        if b.is_padded(size):  # else the window would be clamped to fit
            x = assume_shape(x, replaced(x.shape, axis, x.shape[axis] + span))
        starts = [scalar(b, start if i == axis else 0, torch.int64) for i in range(x.rank)]
        window = replaced(x.shape, axis, span)
        x, start = b.emit("dynamic_slice", [x, *starts], x.dtype, window, slice_sizes=window), 0
    x = assume_shape(x, replaced(x.shape, axis, max(x.shape[axis], start + span)))
    first, limit = _on_axis(x.rank, axis, start, 0), replaced(x.shape, axis, start + span)
    return b.emit("slice", [x], x.dtype, shape, start_indices=first, limit_indices=limit, strides=strides)


def update_slice(x: Value, update: Value, axis: int, start: Dim | Value) -> Value:
    """`x` with `update` written along `axis` from `start`, where it must fit."""
    b, size = x.builder, update.shape[axis]
    update = assume_shape(update, replaced(x.shape, axis, size))
    if 0 in update.shape:
        return x
    overlaps = may_overlap(x, update)
    # A loop has no barrier, so there the result is a new tensor.
    if b.is_padded(size) or (overlaps and b.opaque_true is not None):
        offset = iota(b, (x.shape[axis],), 0) - scalar(b, start, torch.int64)
        inside = broadcast_in_dim((offset >= 0) & (offset < size), x.shape, [axis])
        return where(inside, take(update, offset, axis), x)
    return _write_slice(x, barrier(update) if overlaps else update, axis, start)


def _write_slice(x: Value, update: Value, axis: int, start: Dim | Value) -> Value:
    starts = [scalar(x.builder, start if i == axis else 0, torch.int64) for i in range(x.rank)]
    return _move("dynamic_update_slice", [x, update], starts, x.shape)


def _move(
    name: str, parts: Sequence[Value], others: Sequence[Value], shape: Shape, **attributes: Any
) -> Value:
    """Emit an operation that only copies the elements of `parts`."""
    b, dtype = parts[0].builder, parts[0].dtype
    is_widened = dtype == torch.bfloat16 and Trait.WIDENS_BFLOAT16 in b.capabilities.traits
    moved = torch.int16 if is_widened else dtype
    return bitcast(
        b.emit(name, [*(bitcast(x, moved) for x in parts), *others], moved, shape, **attributes), dtype
    )


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    if order := memory_order(parts[0]):
        return untranspose(_concatenate([transpose(x, order) for x in parts], order.index(axis)), order)
    return _concatenate(parts, axis)


def _concatenate(parts: Sequence[Value], axis: int) -> Value:
    b, first = parts[0].builder, parts[0]
    parts = [assume_shape(x, replaced(first.shape, axis, x.shape[axis])) for x in parts if x.shape[axis] != 0]
    if len(parts) <= 1:
        return parts[0] if parts else first
    sizes = [x.shape[axis] for x in parts]
    shape = replaced(first.shape, axis, sum(sizes))
    with_padding = replaced(first.shape, axis, sum(map(b.stored, sizes)))
    if not any(map(b.is_padded, sizes[:-1])):
        return assume_shape(_move("concatenate", parts, [], with_padding, dimension=axis), shape)
    # Each part overwrites the padding of the one before.
    joined = assume_shape(as_stored(parts[0]), b.stored_shape(with_padding))
    for start, x in zip(itertools.accumulate(sizes), parts[1:], strict=False):
        joined = _write_slice(joined, as_stored(x), axis, start)
    return assume_shape(joined, shape)


def pad(
    x: Value, value: Operand, low: Sequence[Dim], high: Sequence[Dim], interior: Sequence[int] | None = None
) -> Value:
    """Add `value` before, after and between the elements of each axis. Negative amounts crop."""
    b, interior = x.builder, interior or [0] * x.rank
    changed = [axis for axis in range(x.rank) if (low[axis], high[axis], interior[axis]) != (0, 0, 0)]
    if not changed:
        return x
    if order := memory_order(x):
        low, high = [low[axis] for axis in order], [high[axis] for axis in order]
        interior = [interior[axis] for axis in order]
        return untranspose(pad(transpose(x, order), value, low, high, interior), order)
    value = scalar(b, value, x.dtype)

    def spread(size: Dim, axis: int) -> Dim:
        return 0 if size == 0 else size + (size - 1) * interior[axis]

    shape = [low[axis] + spread(size, axis) + high[axis] for axis, size in enumerate(x.shape)]
    if b.is_unbounded(*low, *high):
        amounts = [shape_tensor(b, part) for part in (low, high, interior)]
        return b.emit("dynamic_pad", [x, value, *amounts], x.dtype, shape)
    for axis in changed:
        if b.is_padded(low[axis]):
            x = pad(x, value, replaced(low, axis, 0), replaced(high, axis, 0), interior)
            offset = iota(b, (shape[axis],), 0) - low[axis]
            inside = broadcast_in_dim((offset >= 0) & (offset < x.shape[axis]), shape, [axis])
            return where(inside, take(x, offset, axis), value)
    if not b.sizes.unbounded:
        x = fill_padding(x, changed, value)
        high = [b.stored(shape[i]) - low[i] - spread(b.stored(x.shape[i]), i) for i in range(x.rank)]
    return b.emit(
        "pad",
        [x, value],
        x.dtype,
        shape,
        edge_padding_low=low,
        edge_padding_high=high,
        interior_padding=interior,
    )


def reverse(x: Value, axes: Sequence[int]) -> Value:
    b = x.builder
    if order := memory_order(x):
        return untranspose(reverse(transpose(x, order), [order.index(axis) for axis in axes]), order)
    for axis in axes:
        if b.is_padded(x.shape[axis]):
            x = take(x, (x.shape[axis] - 1) - iota(b, (x.shape[axis],), 0), axis)
    plain = [axis for axis in axes if not b.is_padded(x.shape[axis])]
    return b.emit("reverse", [x], x.dtype, x.shape, dimensions=plain) if plain else x
