"""Writes at positions that a tensor holds."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Operand, Value
from torch_disc.lowering.ir.dtypes import highest, is_integer, lowest, opmath
from torch_disc.lowering.ir.graph import Node, TensorType
from torch_disc.lowering.ir.shapes import Dim, Scalar, inverse, numel, replaced, without, wrap_axis
from torch_disc.lowering.ops import positions
from torch_disc.lowering.ops.positions import (
    MASKS,
    Combine,
    Subscript,
    along_axis,
    as_vector,
    at_least_1d,
    checked,
    flattened,
    overwrite,
    running_total,
)
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten

# Writes updates into a tensor at some fixed positions: write(x, updates, combine).
Write = Callable[[Value, Value, Combine], Value]

_REDUCTIONS: dict[str, tuple[Combine, Callable[[torch.dtype], Scalar]]] = {
    "sum": (hlo.add, lambda _: 0),
    "add": (hlo.add, lambda _: 0),
    "mean": (hlo.add, lambda _: 0),
    "prod": (hlo.multiply, lambda _: 1),
    "multiply": (hlo.multiply, lambda _: 1),
    "amax": (hlo.maximum, lowest),
    "max": (hlo.maximum, lowest),
    "amin": (hlo.minimum, highest),
    "min": (hlo.minimum, highest),
}


def _reduced(write: Write, x: Value, updates: Value, reduce: str | None, include_self: bool = True) -> Value:
    """Merge the updates into `x` by the named reduction, or overwrite if there is none."""
    if reduce is None:
        return write(x, updates.to(x.dtype), overwrite)
    b, (combine, identity) = x.builder, _REDUCTIONS[reduce]
    x = x.to(opmath(x.dtype))
    if not include_self:
        x = write(x, hlo.scalar(b, identity(x.dtype), x.dtype), overwrite)
    total = write(x, updates.to(x.dtype), combine)
    if reduce != "mean":
        return total
    count = write(hlo.full(b, x.shape, include_self, torch.int64), b.constant(1, torch.int64), hlo.add)
    count = hlo.maximum(count, 1).to(x.dtype)
    if not is_integer(x.dtype):
        return total / count
    return total / count - (hlo.remainder(total, count) < 0).to(x.dtype)  # rounded down


@lowers(
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    aten.scatter_reduce.two,
)
def scatter(
    x: Value, dim: int, index: Value, src: Operand, *, reduce: str | None = None, include_self: bool = True
) -> Value:
    if 0 in index.shape:
        return x
    target, axis = at_least_1d(x), wrap_axis(dim, x.rank)
    index, updates = at_least_1d(index), hlo.scalar(x.builder, src, x.dtype)
    for i in range(updates.rank):  # the source may be larger than the index
        updates = hlo.slice(updates, i, 0, index.shape[i])
    vector = as_vector(index, axis)
    if vector is not None and without(index.shape, [axis]) == without(x.shape, [axis]):
        return _write_slices(x, axis, vector, updates, reduce, include_self, RuntimeError)
    coordinates = along_axis(checked(index, target.shape[axis], RuntimeError), axis)

    def write(into: Value, values: Value, combine: Combine) -> Value:
        return hlo.scatter(into, coordinates, range(into.rank), values, combine)

    return hlo.reshape(_reduced(write, target, updates, reduce, include_self), x.shape)


@lowers(aten.scatter_add.default)
def scatter_add(x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter(x, dim, index, src, reduce="sum")


def _write_slices(
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
    exception: type[Exception] = IndexError,
    wrap: bool = False,
) -> Value:
    target, axis = at_least_1d(x), wrap_axis(dim, x.rank)
    index = checked(at_least_1d(index), target.shape[axis], exception, wrap=wrap)

    def write(into: Value, values: Value, combine: Combine) -> Value:
        return positions.put(into, index, axis, values, combine)

    return hlo.reshape(_reduced(write, target, source, reduce, include_self), x.shape)


@lowers(aten.index_copy.default)
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return _write_slices(x, dim, index, source)


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, dim: int, index: Value, value: Operand) -> Value:
    return _write_slices(x, dim, index, hlo.scalar(x.builder, value, x.dtype), wrap=True)


@lowers(aten.index_reduce.default)
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool
) -> Value:
    return _write_slices(x, dim, index, source, reduce, include_self)


@lowers(aten.index_add.default, widen=True)
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: Scalar) -> Value:
    # ATen hands these cases to scatter_add, which raises another type.
    delegated = x.rank > 1 and dim % x.rank in (0, x.rank - 1) and alpha == 1 and index.dtype == torch.int64
    source = source if alpha == 1 else source * alpha
    return _write_slices(x, dim, index, source, "sum", exception=RuntimeError if delegated else IndexError)


@lowers(aten.put.default)
def put(x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    reduce = "sum" if accumulate else None
    return hlo.reshape(
        _write_slices(flattened(x), 0, flattened(index), flattened(source), reduce, wrap=True), x.shape
    )


def _mixes_masks(node: Node) -> str | None:
    indices = [index.tensor for index in node.arguments["indices"] if index is not None]
    if len(indices) > 1 and any(index.dtype in MASKS for index in indices):
        return "combines a mask with other indices, whose number then depends on data"
    return None


def _index_put(
    x: Value, indices: list[Value | None], values: Value, accumulate: bool, *, check: bool
) -> Value:
    axis, first = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    if first.dtype in MASKS:
        return _masked_put(x, axis, first.to(torch.bool), values.to(x.dtype), accumulate)
    subscript = Subscript(x, indices, check=check)
    values = hlo.transpose(_with_rank(values, len(subscript.order)), inverse(subscript.order))

    def write(into: Value, updates: Value, combine: Combine) -> Value:
        return hlo.scatter(into, subscript.indices, subscript.axes, updates, combine)

    return _reduced(write, x, values, "sum" if accumulate else None)


lowers(aten.index_put.default, unless=_mixes_masks)(functools.partial(_index_put, check=True))
lowers(aten._unsafe_index_put.default, unless=_mixes_masks)(functools.partial(_index_put, check=False))


def _with_rank(x: Value, rank: int) -> Value:
    """Add or drop leading axes of size 1."""
    return hlo.reshape(x, ((1,) * rank + x.shape)[x.rank :])


def _places_among_selected(mask: Value) -> Value:
    """For each true element, how many others come before it."""
    return hlo.reshape(running_total(flattened(mask)) - 1, mask.shape)


def _count(mask: Value) -> Value:
    return hlo.sum(mask.to(torch.int64), range(mask.rank))


def _masked_put(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """Each selected element fetches its value, so no shape depends on how many there are."""
    values = _with_rank(values, x.rank - mask.rank + 1)
    given = values.shape[axis]
    if given == 1:
        places = hlo.full(x.builder, [1] * mask.rank, 0, torch.int64)
    else:
        places = _places_among_selected(mask)
        fits = hlo.eq(_count(mask), given) | hlo.eq(hlo.scalar(x.builder, given, torch.int64), 1)
        hlo.check(
            fits, RuntimeError, "shape mismatch: the values do not match the number of selected elements"
        )
        places = hlo.minimum(places, given - 1)
    values = hlo.take(values, places, axis)
    selected = hlo.broadcast_in_dim(mask, x.shape, range(axis, axis + mask.rank))
    return hlo.where(selected, x + values if accumulate else values, x)


@lowers(aten.masked_scatter.default)
def masked_scatter(x: Value, mask: Value, source: Value, *, out: TensorType) -> Value:
    mask = hlo.broadcast(mask, out.shape)
    hlo.check(
        _count(mask) <= source.numel,
        RuntimeError,
        "the source has fewer elements than the mask selects",
        asserted=True,
    )
    return hlo.where(mask, hlo.take(flattened(source), _places_among_selected(mask), 0), x)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(grad: Value, mask: Value, sizes: list[Dim]) -> Value:
    mask = hlo.broadcast(mask, grad.shape)
    zeros = hlo.full(grad.builder, (numel(sizes),), 0, grad.dtype)
    return hlo.reshape(
        hlo.scatter(zeros, [hlo.where(mask, _places_among_selected(mask), -1)], [0], grad), sizes
    )


@lowers(aten.nonzero_static.default)
def nonzero_static(x: Value, *, fill_value: int, out: TensorType) -> Value:
    b, mask = x.builder, x.to(torch.bool)
    if 0 in x.shape:
        return hlo.full(b, out.shape, fill_value, out.dtype)
    rows = hlo.where(mask, _places_among_selected(mask), -1)
    columns = [hlo.unsqueeze(hlo.iota(b, x.shape, axis), x.rank) for axis in range(x.rank)]
    return hlo.scatter(
        hlo.full(b, out.shape, fill_value, out.dtype), [rows], [0], hlo.concatenate(columns, x.rank)
    )


@lowers(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Value, indices: Value, output_size: list[Dim], *, out: TensorType) -> Value:
    leading = x.rank - len(output_size)
    planes = (*x.shape[:leading], numel(x.shape[leading:]))
    zeros = hlo.full(x.builder, replaced(planes, leading, numel(output_size)), 0, x.dtype)
    return hlo.reshape(
        scatter(zeros, leading, hlo.reshape(indices, planes), hlo.reshape(x, planes)), out.shape
    )
