"""Sorting, order statistics, binary search and histograms. NaN is the largest value, and -0 equals 0."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms import ieee
from torch_disc.lowering.hlo.builder import Builder, Operand, Value
from torch_disc.lowering.ir.dtypes import highest, lowest, opmath
from torch_disc.lowering.ir.graph import Node
from torch_disc.lowering.ir.shapes import Dim, is_static, replaced
from torch_disc.lowering.ops.arithmetic import SAME_WIDTH_INTEGER
from torch_disc.lowering.ops.positions import flattened, put
from torch_disc.lowering.registry import common_dtype, has_complex_input, lowers
from torch_disc.traits import Feature, Trait

aten = torch.ops.aten

SHORT_LINE, FEW = 32, 4  # as when a router picks experts


def _key(x: Value) -> Value:
    """Signed integers of 32 or 64 bits that order as `x` does."""
    if x.dtype == torch.uint64:
        return hlo.bitcast(x, torch.int64) ^ lowest(torch.int64)
    if not x.dtype.is_floating_point:
        return x.to(torch.int64 if x.dtype in (torch.int64, torch.uint32) else torch.int32)
    x = x.to(opmath(x.dtype))
    bits = hlo.bitcast(x, SAME_WIDTH_INTEGER[x.dtype.itemsize])
    magnitude = bits & highest(bits.dtype)
    return hlo.where(hlo.is_nan(x), highest(bits.dtype), hlo.where(bits < 0, -magnitude, magnitude))


def _with_positions(key: Value) -> Value:
    """Distinct integers that order as the int32 keys of a line do, with the position in the low half."""
    packed = hlo.shift_left(key.to(torch.int64), 32) | hlo.iota(key.builder, key.shape, key.rank - 1)
    return hlo.fill_padding(packed, [key.rank - 1], highest(torch.int64))


def _first_few(key: Value, count: int) -> Value:
    """The positions of the least keys of short lines, one after another."""
    last, left, found = key.rank - 1, _with_positions(key), []
    for _ in range(count):
        found.append(hlo.barrier(hlo.min(left, [last], keepdim=True)))
        left = hlo.where(left > found[-1], left, highest(torch.int64))
    return hlo.concatenate(found, last) & 0xFFFFFFFF


def _order(x: Value, descending: bool = False) -> Value:
    """The positions that stably sort the last axis."""
    b, axis = x.builder, x.rank - 1
    key = ~_key(x) if descending else _key(x)
    if key.dtype == torch.int64 or b.is_unbounded(x.shape[axis]) or b.stored(x.shape[axis]) >= 2**31:
        return hlo.sort([key, hlo.iota(b, x.shape, axis)], axis, hlo.lt)[1]
    # XLA sorts one column of distinct integers six times faster than it sorts two columns.
    packed = _with_positions(key)
    less = b.body(hlo.lt, [(torch.int64, ())] * 2)
    return b.emit("sort", [packed], torch.int64, x.shape, bodies=[less], dimension=axis) & 0xFFFFFFFF


def _pick(x: Value, position: Value) -> Value:
    """Read each line of `x` at the same line of `position`. A single line serves them all."""
    lines = [hlo.iota(x.builder, position.shape, axis) for axis in range(x.rank - 1)]
    return hlo.gather(x, [*lines, position], range(x.rank))


def _select(x: Value, dim: int, choose: Callable[[Value], Value], keepdim: bool = True) -> list[Value]:
    """The values and positions along `dim` that `choose` finds along a last axis."""
    if not x.rank:
        return [x, x.builder.constant(0, torch.int64)]
    axis, last = dim % x.rank, x.rank - 1
    lines = hlo.moveaxis(x, axis, last)
    position = choose(lines)
    results = [_pick(lines, position), position]
    return [hlo.moveaxis(y, last, axis) if keepdim else hlo.squeeze(y, [last]) for y in results]


@lowers(aten.sort.default, aten.sort.stable, unless=has_complex_input, needs=Feature.SORT)
def sort(x: Value, *, dim: int, descending: bool) -> list[Value]:
    return _select(x, dim, lambda lines: _order(lines, descending))


@lowers(aten.topk.default, unless=has_complex_input, needs=Feature.SORT)
def topk(x: Value, k: Dim, dim: int, largest: bool, *, b: Builder) -> list[Value]:
    def choose(lines: Value) -> Value:
        last = lines.rank - 1
        if opmath(x.dtype) != torch.float32 or not is_static(k) or b.is_unbounded(*x.shape):
            return hlo.slice(_order(lines, descending=largest), last, 0, k)
        is_short = is_static(lines.shape[last]) and lines.shape[last] <= SHORT_LINE and 0 < k <= FEW
        if is_short and Trait.FUSES_SHORT_REDUCTIONS in b.capabilities.traits:
            return _first_few(~_key(lines) if largest else _key(lines), int(k))
        # top_k orders by sign and then by bits, so a NaN's sign says at which end it stands.
        wide = lines.to(torch.float32)
        bits = hlo.bitcast(hlo.where(hlo.is_nan(wide), math.nan, wide), torch.int32)
        bits = hlo.fill_padding(bits if largest else bits ^ lowest(torch.int32), [last], -1)
        shape = replaced(lines.shape, last, k)
        types = [(torch.float32, shape), (torch.int32, shape)]
        return b.emit_many("chlo.top_k", [hlo.bitcast(bits, torch.float32)], types, k=k)[1].to(torch.int64)

    return _select(x, dim, choose)


@lowers(aten.kthvalue.default, unless=has_complex_input, needs=Feature.SORT)
def kthvalue(x: Value, k: Dim, dim: int, keepdim: bool) -> list[Value]:
    return _select(x, dim, lambda lines: hlo.slice(_order(lines), lines.rank - 1, k - 1, 1), keepdim)


def _count_numbers(lines: Value) -> Value:
    return hlo.sum((~hlo.is_nan(lines)).to(torch.int64), [lines.rank - 1], keepdim=True)


@lowers(aten.median.dim, unless=has_complex_input, needs=Feature.SORT)
def median(x: Value, dim: int, keepdim: bool) -> list[Value]:
    def choose(lines: Value) -> Value:
        # The first NaN, if there is one, stands right after the numbers.
        count = _count_numbers(lines)
        return _pick(_order(lines), hlo.where(count < lines.shape[-1], count, (count - 1) / 2))

    return _select(x, dim, choose, keepdim)


@lowers(aten.nanmedian.dim, unless=has_complex_input, needs=Feature.SORT)
def nanmedian(x: Value, dim: int, keepdim: bool) -> list[Value]:
    return _select(x, dim, lambda lines: _pick(_order(lines), (_count_numbers(lines) - 1) / 2), keepdim)


@lowers(aten.median.default, aten.nanmedian.default, unless=has_complex_input, needs=Feature.SORT)
def median_of_all(x: Value, *, b: Builder, node: Node) -> Value:
    if x.numel == 0:
        return b.constant(math.nan if x.dtype.is_floating_point else lowest(x.dtype), x.dtype)
    along = median if node.op is aten.median.default else nanmedian
    return along(hlo.reshape(x, [x.numel]), 0, False)[0]


@lowers(aten.mode.default, unless=has_complex_input, needs=Feature.SORT)
def mode(x: Value, dim: int, keepdim: bool, *, b: Builder) -> list[Value]:
    def choose(lines: Value) -> Value:
        """The last occurrence of the smallest of the commonest values."""
        order, size = _order(lines), lines.shape[-1]
        ordered, place = _pick(lines, order), hlo.iota(b, lines.shape, lines.rank - 1)
        run = place - _search(ordered, ordered, right=False)
        best = hlo.max(
            hlo.where(hlo.is_nan(ordered), 0, run) * size + (size - 1 - place), [lines.rank - 1], True
        )
        return _pick(order, size - 1 - hlo.remainder(best, size))

    return _select(x, dim, choose, keepdim)


def _search(edges: Value, values: Value, right: bool) -> Value:
    """Bisect as ATen does, so that even unsorted edges give its answer."""
    b, size = edges.builder, edges.shape[-1]

    def halve(_: Value, start: Value, end: Value) -> Sequence[Value]:
        middle = start + hlo.shift_right_logical(end - start, 1)
        edge = _pick(edges, middle)
        beyond = (start < end) & ~(edge > values if right else edge >= values)
        return [hlo.where(beyond, middle + 1, start), hlo.where(beyond, end, middle)]

    steps = 40 if b.is_unbounded(size) else int(b.stored(size)).bit_length()
    bounds = [hlo.full(b, values.shape, bound, torch.int64) for bound in (0, size)]
    return hlo.for_loop(steps, halve, bounds)[0] if steps else bounds[0]


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar, unless=has_complex_input)
def searchsorted(
    edges: Value, values: Operand, *, right: bool, side: str | None = None, sorter: Value | None = None
) -> Value:
    dtype = common_dtype([edges, values])
    if sorter is not None:
        hlo.check((sorter >= 0) & (sorter < edges.shape[-1]), RuntimeError, "sorter index out of range")
        edges = _pick(edges, sorter)
    edges, values = (hlo.scalar(edges.builder, x, dtype).to(opmath(dtype)) for x in (edges, values))
    return _search(edges, values, right or side == "right")


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar, unless=has_complex_input)
def bucketize(values: Operand, edges: Value, *, right: bool) -> Value:
    return searchsorted(edges, values, right=right)


def _why_no_histogram(node: Node) -> str | None:
    if node.inputs[0].tensor.dtype not in (torch.float32, torch.float64):
        return "has a lowering only for float32 and float64"
    return None if is_static(node.arguments["min"], node.arguments["max"]) else "has limits that change"


@lowers(aten.histc.default, unless=_why_no_histogram)
def histc(x: Value, bins: int, low: float, high: float, *, b: Builder) -> Value:
    x = flattened(x)
    first, last = (hlo.scalar(b, limit, x.dtype) for limit in (low, high))
    if low == high and x.numel != 0:
        first, last = hlo.min(x, [0]), hlo.max(x, [0])
    below, above = (hlo.elementwise("chlo.next_after", first, end) for end in (-math.inf, math.inf))
    is_point = hlo.eq(first, last)
    first = hlo.where(is_point, hlo.minimum(first - 1, below), first)
    last = hlo.where(is_point, hlo.maximum(last + 1, above), last)
    hlo.check(
        (first > -math.inf) & (first < last) & (last < math.inf), RuntimeError, "histc needs a finite range"
    )
    place = ieee.divide(ieee.multiply(x - first, hlo.scalar(b, bins, x.dtype)), last - first).to(torch.int64)
    place = hlo.where((x >= first) & (x <= last), hlo.minimum(place, bins - 1), -1)
    return put(hlo.full(b, (bins,), 0, torch.int64), place, 0, b.constant(1, torch.int64), hlo.add)
