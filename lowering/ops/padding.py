"""Constant, reflecting and replicating borders."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Dim, Scalar, replaced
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
    return hlo.pad(x, value, low, high)


def _register(name: str, border: Border) -> None:
    def sources(x: Value, size: Dim, before: Dim, after: Dim) -> Value:
        return border(hlo.iota(x.builder, (before + size + after,), 0) - before, size - 1)

    @lowers(*(getattr(aten, f"{name}_pad{n}d").default for n in (1, 2, 3)))
    def forward(x: Value, padding: list[Dim]) -> Value:
        for axis, before, after in _amounts(x.rank, padding):
            x = hlo.take(x, sources(x, x.shape[axis], before, after), axis)
        return x

    @lowers(*(getattr(aten, f"{name}_pad{n}d_backward").default for n in (1, 2, 3)), widen=True)
    def backward(grad: Value, x: Value, padding: list[Dim]) -> Value:
        for axis, before, after in _amounts(x.rank, padding):
            zeros = hlo.full(x.builder, replaced(grad.shape, axis, x.shape[axis]), 0, grad.dtype)
            grad = put(zeros, sources(x, x.shape[axis], before, after), axis, grad, hlo.add)
        return grad


_register("reflection", lambda place, last: last - hlo.abs(last - hlo.abs(place)))
_register("replication", lambda place, last: hlo.minimum(hlo.maximum(place, 0), last))
