"""Constant, reflecting and replicating borders."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Dim, Scalar, is_static, replaced
from torch_disc.lowering.ops.positions import put
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten

# Maps places, which may lie outside 0 to `last`, to the places whose elements they repeat.
Border = Callable[[Value, Dim], Value]


def _amounts(rank: int, padding: list[Dim]) -> Iterator[tuple[int, Dim, Dim]]:
    """Each padded axis with its amounts before and after. ATen lists the last axis first."""
    return zip(range(rank)[::-1], padding[::2], padding[1::2], strict=False)


@lowers(aten.constant_pad_nd.default)
def constant_pad_nd(x: Value, padding: list[Dim], value: Scalar) -> Value:
    low: list[Dim] = [0] * x.rank
    high = low.copy()
    for axis, before, after in _amounts(x.rank, padding):
        low[axis], high[axis] = before, after
    result = hlo.pad(x, value, low, high)
    is_zero = isinstance(value, int | float) and value == 0
    if is_zero and result is not x and is_static(*low, *high) and min(low + high) >= 0:
        x.builder.zero_bordered[result] = x, tuple(low)
    return result


def _has_plain_borders(x: Value, axis: int, before: Dim, after: Dim) -> bool:
    """Whether they can be made from slices, which vectorizes."""
    return is_static(x.shape[axis], before, after) and before >= 0 and after >= 0


def _register(name: str, border: Border, mirrors: bool) -> None:
    def sources(x: Value, size: Dim, before: Dim, after: Dim) -> Value:
        return border(hlo.iota(x.builder, (before + size + after,), 0) - before, size - 1)

    def repeated(size: Dim, before: Dim, after: Dim) -> list[tuple[Dim, Dim]]:
        """The start and the length of what each border repeats."""
        return [(1, before), (size - 1 - after, after)] if mirrors else [(0, 1), (size - 1, 1)]

    @lowers(*(getattr(aten, f"{name}_pad{n}d").default for n in (1, 2, 3)))
    def forward(x: Value, padding: list[Dim]) -> Value:
        for axis, before, after in _amounts(x.rank, padding):
            if not _has_plain_borders(x, axis, before, after):
                x = hlo.take(x, sources(x, x.shape[axis], before, after), axis)
                continue
            first, last = (
                hlo.broadcast(hlo.reverse(hlo.slice(x, axis, *span), [axis]), replaced(x.shape, axis, width))
                for span, width in zip(repeated(x.shape[axis], before, after), (before, after), strict=True)
            )
            x = hlo.concatenate([first, x, last], axis)
        return x

    @lowers(*(getattr(aten, f"{name}_pad{n}d_backward").default for n in (1, 2, 3)), widen=True)
    def backward(grad: Value, x: Value, padding: list[Dim]) -> Value:
        def folded(grad: Value, amounts: list[tuple[int, Dim, Dim]]) -> Value:
            """The middle is copied once, whatever the number of axes. Only thin borders are added to it."""
            if not amounts:
                return grad
            (axis, before, after), *others = amounts
            size = x.shape[axis]
            if not _has_plain_borders(x, axis, before, after):
                zeros = hlo.full(x.builder, replaced(grad.shape, axis, size), 0, grad.dtype)
                return folded(put(zeros, sources(x, size, before, after), axis, grad, hlo.add), others)
            borders = hlo.slice(grad, axis, 0, before), hlo.slice(grad, axis, before + size, after)
            grad = folded(hlo.slice(grad, axis, before, size), others)
            for (start, length), part in zip(repeated(size, before, after), borders, strict=True):
                part = hlo.reverse(part, [axis]) if mirrors else hlo.sum(part, [axis], keepdim=True)
                total = hlo.slice(grad, axis, start, length) + folded(part, others)
                grad = hlo.update_slice(grad, total, axis, start)
            return grad

        return folded(grad, list(_amounts(x.rank, padding)))


_register("reflection", lambda place, last: last - hlo.abs(last - hlo.abs(place)), mirrors=True)
_register("replication", lambda place, last: hlo.minimum(hlo.maximum(place, 0), last), mirrors=False)
