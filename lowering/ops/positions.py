"""How ATen reads an index: negative ones count from the end, and bad ones raise."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Broadcast, Builder, Value
from torch_disc.lowering.ir.graph import Node
from torch_disc.lowering.ir.shapes import Dim, larger, replaced, symbols_of, to_sympy
from torch_disc.lowering.ops.scans import scan
from torch_disc.torch_private.symbolic import SymT, symbol_is_type
from torch_disc.traits import Trait

MASKS = (torch.bool, torch.uint8)

Combine = Callable[[Value, Value], Value]


def overwrite(old: Value, new: Value) -> Value:
    return new


def from_start(x: Value, axis: int, index: Dim) -> Dim | Value:
    """The place that a slice's start names. Its sign may be known only at run time."""
    size, sign = x.shape[axis], to_sympy(index)
    if sign.is_nonnegative:
        return index
    if sign.is_negative:
        return larger(size + index, 0)
    return hlo.maximum(wrapped(hlo.scalar(x.builder, index, torch.int64), size), 0)


def selected(x: Value, axis: int, index: Dim) -> Dim | Value:
    """The place that `select` names. Dynamo's guards have checked it, unless it was read from data."""
    if any(symbol_is_type(symbol, SymT.UNBACKED_INT) for symbol in symbols_of([index])):
        return checked(hlo.scalar(x.builder, index, torch.int64), x.shape[axis], IndexError, wrap=True)
    return from_start(x, axis, index)


def wrapped(index: Value, size: Dim) -> Value:
    return hlo.where(index < 0, index + size, index)


def checked(index: Value, size: Dim, exception: type[Exception], *, wrap: bool = False) -> Value:
    """`index` as places on an axis. The compilers would clamp a bad one, where eager raises `exception`."""
    index = index.to(torch.int64)
    index = wrapped(index, size) if wrap else index
    hlo.check(
        (index >= 0) & (index < size),
        exception,
        f"index out of range for a dimension of size {size}",
        asserted=True,
    )
    return index


def at_least_1d(x: Value) -> Value:
    return x if x.rank else hlo.reshape(x, (1,))


def flattened(x: Value) -> Value:
    return hlo.reshape(x, (x.numel,))


def along_axis(index: Value, axis: int) -> list[Value]:
    """The coordinates that `gather` and `scatter` visit: `index` on one axis, its own place on the rest."""
    return [index if i == axis else hlo.iota(index.builder, index.shape, i) for i in range(index.rank)]


def as_vector(index: Value, axis: int) -> Value | None:
    """The vector that `index` was expanded from along its other axes, if it was."""
    if not isinstance(index.origin, Broadcast):
        return None
    source = index.origin.source
    varying = [to for size, to in zip(source.shape, index.origin.axes, strict=True) if size != 1]
    if varying != [axis] or index.rank == 1:
        return None
    return hlo.reshape(source, [index.shape[axis]])


def picked(x: Value, index: Value, axis: int) -> Value:
    """As `hlo.take` with a vector, but the result lies in memory as `x` does, and needs no transposition."""
    b = x.builder
    if Trait.ROW_MAJOR_KERNELS not in b.capabilities.traits:
        return hlo.take(x, index, axis)
    if order := hlo.memory_order(x):
        return hlo.untranspose(picked(hlo.transpose(x, order), index, order.index(axis)), order)
    if not b.is_unbounded(x.shape[axis], *index.shape) and 2 * b.stored(index.shape[0]) > b.stored(
        x.shape[axis]
    ):
        x = hlo.stored(x)  # or each reader would compute it again, an element at a time
    grid = (*x.shape[:axis], index.shape[0])
    return hlo.gather(x, [*(hlo.iota(b, grid, i, index.dtype) for i in range(axis)), index], range(axis + 1))


def diagonal_places(b: Builder, length: Dim, offset: Dim) -> list[Value]:
    """The row and the column of each element of a diagonal."""
    steps, shift = hlo.iota(b, (length,), 0), hlo.scalar(b, offset, torch.int64)
    return [steps + hlo.maximum(-shift, 0), steps + hlo.maximum(shift, 0)]


def running_total(x: Value) -> Value:
    """The inclusive prefix sums of a vector of counts or flags."""
    return scan([x.to(torch.int64)], 0, lambda total, term: [total + term])[0]


def segment_of(starts: Value, length: Dim) -> Value:
    """For each place below `length`, the last of the segments that start at or before it."""
    b = starts.builder
    marks = hlo.scatter(
        hlo.full(b, (length,), 0, torch.int64), [starts], [0], b.constant(1, torch.int64), hlo.add
    )
    return running_total(marks) - 1


def on_axis(line: Value, rank: int, axis: int) -> Value:
    """A vector, shaped to broadcast along `axis`."""
    return hlo.reshape(line, replaced([1] * rank, axis, line.shape[0]))


def put(x: Value, index: Value, axis: int, updates: Value, combine: Combine = overwrite) -> Value:
    """Write where `hlo.take` reads. A bad position is dropped."""
    end = axis + index.rank
    updates = hlo.broadcast(updates, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
    updates = hlo.transpose(updates, [*range(axis, end), *range(axis), *range(end, updates.rank)])
    return hlo.scatter(x, [index], [axis], updates, combine)


class Subscript:
    """The tensors of `x[indices]`, in which None skips an axis."""

    def __init__(self, x: Value, indices: list[Value | None], *, check: bool) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        self.axes = list(given)
        self.indices = [
            checked(index, x.shape[axis], IndexError, wrap=True)
            if check
            else wrapped(index.to(torch.int64), x.shape[axis])
            for axis, index in given.items()
        ]
        # hlo.gather puts the indices' axes first. ATen does so only if the indexed axes are apart.
        count = max(index.rank for index in self.indices)
        adjacent = self.axes[-1] - self.axes[0] == len(self.axes) - 1
        end = count + (self.axes[0] if adjacent else 0)
        self.order = [*range(count, end), *range(count), *range(end, count + x.rank - len(self.axes))]


def has_mask(node: Node) -> str | None:
    if any(index is not None and index.tensor.dtype in MASKS for index in node.arguments["indices"]):
        return "selects a number of elements that depends on data"
    return None
