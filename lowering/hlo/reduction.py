"""Reductions, windows and sorting."""

from __future__ import annotations

import builtins
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from jaxlib.mlir import ir

from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.creation import assume_shape, broadcast_in_dim
from torch_disc.lowering.hlo.elementwise import abs, add, eq, is_nan, maximum, minimum, where
from torch_disc.lowering.hlo.layout import barrier, memory_order, transpose, untranspose
from torch_disc.lowering.hlo.movement import concatenate, slice
from torch_disc.lowering.hlo.padding import as_stored, fill_padding, is_valid
from torch_disc.lowering.hlo.provenance import work_in
from torch_disc.lowering.ir.dtypes import highest, lowest
from torch_disc.lowering.ir.shapes import Dim, Scalar, numel
from torch_disc.traits import Defect, Trait

__all__ = [
    "is_staged",
    "max",
    "min",
    "reduce",
    "reduce_many",
    "reduce_window",
    "sort",
    "stored",
    "sum",
    "window_count",
    "window_padding",
    "with_nans",
]

Combine = Callable[..., Value | Sequence[Value]]

SHORT = 32  # the longest axis that Trait.FUSES_SHORT_REDUCTIONS allows
SHORTEST_RUN, LONG_RUN = 4, 8
LANES = (32, 16)  # a run along the innermost axis takes elements this far apart, so that it fills vectors
STAGED_ELEMENTS = 1 << 14
LONG_ROW = 1 << 7  # from here, a kernel reduces the last axes before the others are
LONGEST_ROW = 1 << 18  # that a kernel reduces
LONGEST_CHAIN = 64  # of additions to one total, each of which rounds


def reduce_many(
    operands: Sequence[Value],
    combine: Combine,
    identities: Sequence[Scalar],
    axes: Iterable[int],
    keepdim: bool = False,
) -> list[Value]:
    """Reduce several tensors together. `combine` takes one element of each, then another of each."""
    b, shape, axes = operands[0].builder, operands[0].shape, sorted(axes)
    if not axes:
        return list(operands)
    starts = [b.constant(identity, x.dtype) for x, identity in zip(operands, identities, strict=True)]
    operands = [fill_padding(assume_shape(x, shape), axes, s) for x, s in zip(operands, starts, strict=True)]
    body = b.body(combine, [(x.dtype, ()) for x in operands] * 2)
    order = memory_order(operands[0]) or range(len(shape))
    operands = [transpose(x, order) for x in operands]
    places = sorted(order.index(axis) for axis in axes)
    is_kernel = b.takes_kernels and combine in (add, maximum, minimum)
    reduction = operands[0].dtype, b.stored_shape(operands[0].shape), places
    is_kernel = is_kernel and (reduces_rows(*reduction) or reduces_columns(*reduction))
    if len(operands) == 1 and not is_kernel:
        operands = [_first_stage(operands[0], starts[0], body, places)]
        if combine is add and (operands[0].dtype.is_floating_point or operands[0].dtype.is_complex):
            operands = [_axis_by_axis(operands[0], starts[0], body, places)]
    left = [axis for axis in order if axis not in axes]
    types = [(x.dtype, [shape[axis] for axis in left]) for x in operands]
    results = b.emit_many("reduce", [*operands, *starts], types, [body], dimensions=places)
    results = [untranspose(x, [sorted(left).index(axis) for axis in left]) for x in results]
    if not keepdim:
        return results
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return [
        broadcast_in_dim(x, kept, [axis for axis in range(len(shape)) if axis not in axes]) for x in results
    ]


def reduces_rows(dtype: torch.dtype, shape: Sequence[Dim], axes: Sequence[int]) -> bool:
    """Whether a generated kernel takes this sum or extreme. One thread reduces each line."""
    is_last = list(axes) == list(range(len(shape) - len(axes), len(shape)))
    columns = numel(shape[axis] for axis in axes)
    return dtype == torch.float32 and is_last and 16 <= columns <= LONGEST_ROW and numel(shape) >= 1 << 11


def reduces_columns(dtype: torch.dtype, shape: Sequence[Dim], axes: Sequence[int]) -> bool:
    """Whether a generated kernel takes this sum or extreme over neighbouring axes, which others follow."""
    if dtype != torch.float32 or not axes or axes[-1] - axes[0] >= len(axes):
        return False
    lines, columns = numel(shape[axis] for axis in axes), numel(shape[axes[-1] + 1 :])
    return lines > SHORT and columns >= 16 and numel(shape) >= 1 << 15


def is_staged(x: Value, axes: Sequence[int]) -> bool:
    """Whether a reduction of `x` alone is large, and gets a first stage that is vectorized."""
    b = x.builder
    if Trait.FUSES_SHORT_REDUCTIONS not in b.capabilities.traits or b.is_unbounded(*x.shape):
        return False
    shape = b.stored_shape(x.shape)
    return numel(shape) >= STAGED_ELEMENTS and any(shape[axis] > SHORT for axis in axes)


def stored(x: Value) -> Value:
    """`x`, computed once. That costs nothing if it is only read."""
    return barrier(x) if work_in(transpose(x, memory_order(x) or range(x.rank))) else x


def _first_stage(x: Value, start: Value, body: Callable[[ir.Region], None], axes: Sequence[int]) -> Value:
    """Shorten one of `axes` by reducing short runs of it, in one vectorized loop with what computes `x`."""
    b, shape = x.builder, x.builder.stored_shape(x.shape)
    if not is_staged(x, axes):
        return x

    long_axes = [axis for axis in axes if shape[axis] >= LONG_RUN]
    axis = (
        long_axes[-1]
        if shape[long_axes[-1]] >= LANES[0] * SHORTEST_RUN
        else builtins.max(long_axes, key=shape.__getitem__)
    )
    before, length, after = shape[:axis], int(shape[axis]), shape[axis + 1 :]
    widths = [n // 2 for n in LANES] if x.dtype.itemsize == 8 else LANES
    lanes = next((n for n in widths if numel(after) < n and length >= n * SHORTEST_RUN), 1)
    longest = builtins.min(SHORT, length // lanes)
    run = next((n for n in range(longest, LONG_RUN - 1, -1) if length // lanes % n == 0), longest)
    count, left = divmod(length, run * lanes)
    # LLVM vectorizes across runs only if it can unroll one.
    x = as_stored(barrier(x) if work_in(x) == math.inf else x)
    runs = b.emit(
        "reshape", [slice(x, axis, 0, length - left)], x.dtype, (*before, count, run, lanes, *after)
    )
    totals = b.emit(
        "reduce",
        [runs, start],
        x.dtype,
        (*before, count, lanes, *after),
        bodies=[body],
        dimensions=[axis + 1],
    )
    # Without the barrier, XLA would merge the two stages again.
    totals = b.emit("reshape", [barrier(totals)], x.dtype, (*before, count * lanes, *after))
    return concatenate([totals, slice(x, axis, length - left, left)], axis)


def _axis_by_axis(x: Value, start: Value, body: Callable[[ir.Region], None], axes: Sequence[int]) -> Value:
    """Sum some of `axes` alone. XLA would add up to SHORT elements of each in one chain, and lose digits."""
    b = x.builder
    if Trait.FUSES_SHORT_REDUCTIONS not in b.capabilities.traits or b.is_unbounded(*x.shape):
        return x
    shape = list(b.stored_shape(x.shape))
    while math.prod(builtins.min(shape[axis], SHORT) for axis in axes) > LONGEST_CHAIN:
        axis = builtins.max(axes, key=shape.__getitem__)
        left = shape[:axis] + shape[axis + 1 :]
        totals = b.emit("reduce", [as_stored(x), start], x.dtype, left, bodies=[body], dimensions=[axis])
        shape[axis] = 1
        x = b.emit("reshape", [barrier(totals)], x.dtype, tuple(shape))
    return x


def _rows_among(x: Value, axes: Sequence[int]) -> list[int]:
    """Those of `axes` that are innermost in memory, if they are only some, and a kernel would reduce them."""
    order = memory_order(x) or range(x.rank)
    inner = list(itertools.takewhile(axes.__contains__, reversed(order)))
    if not (x.builder.takes_kernels and 0 < len(inner) < len(axes)):
        return []
    shape = x.builder.stored_shape([x.shape[axis] for axis in order])
    is_long = numel(shape[-len(inner) :]) >= LONG_ROW
    return inner if is_long and reduces_rows(x.dtype, shape, range(x.rank - len(inner), x.rank)) else []


def reduce(x: Value, combine: Combine, identity: Scalar, axes: Iterable[int], keepdim: bool = False) -> Value:
    axes = list(axes)
    if combine in (add, maximum, minimum) and (inner := _rows_among(x, axes)):  # as in a batch norm
        x = reduce_many([x], combine, [identity], inner, keepdim=True)[0]
    return reduce_many([x], combine, [identity], axes, keepdim)[0]


def sum(x: Value, axes: Iterable[int], keepdim: bool = False) -> Value:
    return reduce(x, add, 0, axes, keepdim)


def max(x: Value, axes: Iterable[int], keepdim: bool = False) -> Value:
    axes = list(axes)
    return with_nans(reduce(x, maximum, lowest(x.dtype), axes, keepdim), x, lambda v: sum(v, axes, keepdim))


def min(x: Value, axes: Iterable[int], keepdim: bool = False) -> Value:
    axes = list(axes)
    return with_nans(reduce(x, minimum, highest(x.dtype), axes, keepdim), x, lambda v: sum(v, axes, keepdim))


def with_nans(extremes: Value, x: Value, add_up: Callable[[Value], Value]) -> Value:
    """Put back the NaNs of `x`, if the compiler's maxima and minima skip them.

    `add_up` sums over the same elements. A sum of magnitudes is NaN only if one of them is.
    """
    if not x.dtype.is_floating_point or Defect.EXTREMES_SKIP_NAN not in x.builder.capabilities.defects:
        return extremes
    return where(is_nan(add_up(abs(x))), math.nan, extremes)


def window_count(
    size: Dim, window: Dim, stride: int, padding: tuple[int, int], dilation: int = 1, spread: int = 1
) -> Dim:
    """How many windows fit on an axis whose elements stand `spread` apart."""
    length = (0 if size == 0 else (size - 1) * spread + 1) + padding[0] + padding[1]
    count = (length - (window - 1) * dilation - 1) // stride + 1
    return 0 if isinstance(count, int) and count < 0 else count


def window_padding(padding: Sequence[tuple[int, int]]) -> ir.Attribute:
    amounts = [[int(low), int(high)] for low, high in padding]
    return ir.DenseIntElementsAttr.get(np.array(amounts, np.int64).reshape(-1, 2))


def reduce_window(
    operands: Sequence[Value],
    combine: Combine,
    identities: Sequence[Scalar],
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int] | None = None,
) -> list[Value]:
    """Reduce each window. Every argument has one entry per axis, and the edges hold the identity."""
    b, shape = operands[0].builder, operands[0].shape
    dilation = dilation or [1] * len(shape)
    starts = [b.constant(identity, x.dtype) for x, identity in zip(operands, identities, strict=True)]
    sliding = [axis for axis in range(len(shape)) if window[axis] != 1 or tuple(padding[axis]) != (0, 0)]
    operands = [
        fill_padding(assume_shape(x, shape), sliding, s) for x, s in zip(operands, starts, strict=True)
    ]
    stored = list(map(window_count, b.stored_shape(shape), window, strides, padding, dilation))
    results = b.emit_many(
        "reduce_window",
        [*operands, *starts],
        [(x.dtype, stored) for x in operands],
        [b.body(combine, [(x.dtype, ()) for x in operands] * 2)],
        window_dimensions=window,
        window_strides=strides,
        window_dilations=dilation,
        padding=window_padding(padding),
    )
    return [
        assume_shape(x, list(map(window_count, shape, window, strides, padding, dilation))) for x in results
    ]


def sort(operands: Sequence[Value], axis: int, before: Callable[[Value, Value], Value]) -> list[Value]:
    """Stably sort all the operands by the first, given a strict order on its elements."""
    b, shape = operands[0].builder, operands[0].shape
    valid = is_valid(operands[0], [axis])
    columns = [assume_shape(x, shape) for x in operands] + ([] if valid is None else [valid.to(torch.int8)])

    def compare(*pairs: Value) -> Value:
        ordered = before(pairs[0], pairs[1])
        return ordered if valid is None else where(eq(pairs[-2], pairs[-1]), ordered, pairs[-2] > pairs[-1])

    body = b.body(compare, [(x.dtype, ()) for x in columns for _ in range(2)])
    results = b.emit_many(
        "sort", columns, [(x.dtype, shape) for x in columns], [body], dimension=axis, is_stable=True
    )
    return results[: len(operands)]
