"""Sliding windows over the spatial axes of a tensor, which are its last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Operand, Value
from torch_disc.lowering.ir.shapes import Dim, Shape


def per_axis(values: Sequence[Dim], rank: int) -> tuple[int, ...]:
    """ATen lets one number stand for every spatial axis."""
    return tuple(map(int, values)) * (rank if len(values) == 1 else 1)


@dataclass(frozen=True)
class Window:
    """Where each result reads. Whatever lies outside the tensor is padding."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    before: tuple[int, ...]  # how far the first window starts before the tensor
    dilation: tuple[int, ...]
    counts: Shape  # of windows

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple(
            (size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True)
        )

    def after(self, lengths: Sequence[Dim]) -> list[Dim]:
        """How far the last window ends past a tensor of these lengths: negative if it stops short."""
        return [
            (self.counts[i] - 1) * self.stride[i] + self.spans[i] - self.before[i] - lengths[i]
            for i in range(self.rank)
        ]

    def padding(self, lengths: Sequence[Dim]) -> list[tuple[int, int]]:
        """Constant amounts with which every window fits, though some more may fit too."""
        return [
            (before, after if isinstance(after, int) else max(before, 0) + stride - 1)
            for before, after, stride in zip(self.before, self.after(lengths), self.stride, strict=True)
        ]

    def padded(self, x: Value, fill: Operand) -> Value:
        none = [0] * (x.rank - self.rank)
        after = [n if not isinstance(n, int) else max(n, 0) for n in self.after(x.shape[-self.rank :])]
        return hlo.pad(x, fill, [*none, *self.before], [*none, *after])

    def taps(self, padded: Value) -> list[Value]:
        """For each place in the window, in row-major order, what every window holds there."""
        taps = []
        for place in itertools.product(*map(range, self.size)):
            tap = padded
            for i, axis in enumerate(range(padded.rank - self.rank, padded.rank)):
                tap = hlo.slice(tap, axis, place[i] * self.dilation[i], self.counts[i], self.stride[i])
            taps.append(tap)
        return taps

    def cropped(self, result: Value) -> Value:
        """Drop the extra windows that `padding` may have let in."""
        for axis, count in enumerate(self.counts, result.rank - self.rank):
            result = hlo.slice(result, axis, 0, count)
        return result
