"""Tables of where each tap of a window lies, so that no kernel knows a convolution's geometry."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_disc import kernel_specs as specs
from torch_disc.lowering import hlo
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.hlo.record import Tensor
from torch_disc.lowering.ir.shapes import Shape, numel
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.views import Digits, Matrices, merged

LARGEST_IMAGE = 2**30 - 1  # elements: a place is an int32, even once the edges are padded


def places(
    b: Builder, lengths: Shape, step: int, window: Window, spread: Sequence[int] | None = None
) -> Value:
    """(tap, *counts): the offset in an image with `step` elements to a pixel, or -1 outside it.

    With a `spread`, the pixels stand that far apart, with nothing between them.
    """

    def make() -> Value:
        grid = (*window.size, *window.counts)
        offset, inside = hlo.full(b, grid, 0, torch.int32), hlo.full(b, grid, True, torch.bool)
        for i, (length, apart) in enumerate(zip(lengths, spread or [1] * window.rank, strict=True)):
            tap, number = (hlo.iota(b, grid, axis, torch.int32) for axis in (i, window.rank + i))
            at = number * window.stride[i] + tap * window.dilation[i] - window.before[i]
            inside &= (at >= 0) & (number < window.counts[i])
            if apart > 1:
                inside, at = inside & hlo.eq(hlo.remainder(at, apart), 0), at / apart
            offset, inside = offset * b.stored(length) + at, inside & (at < length)
        return hlo.reshape(hlo.where(inside, offset * step, -1), (window.volume, *window.counts))

    return b.once(("places", lengths, step, window, spread), make)


def dense(x: Tensor, batches: Digits, lines: Digits, columns: int) -> Matrices:
    return Matrices(x, 0, merged(batches), merged(lines), merged([(columns, 1)]))


@dataclass(frozen=True)
class Images:
    """Channels-last images and a table of their places, as a matrix with a line for each window."""

    x: Tensor
    table: Tensor

    @property
    def taps(self) -> int:
        return self.table.shape[0]

    @property
    def per_image(self) -> int:
        return self.table.numel // self.taps

    @property
    def lines(self) -> int:
        return self.x.shape[0] * self.per_image

    def matrices(self, batches: Digits, columns: int) -> Matrices:
        """A line starts at its image, and the table has the rest of the way."""
        return dense(
            self.x, batches, ((self.x.shape[0], int(numel(self.x.shape[1:]))), (self.per_image, 0)), columns
        )

    def places(self, groups: int = 1) -> Matrices:
        """A batch is a tap, or with `groups` a tap of each group."""
        taps, lines = ((groups, 0), (self.taps, self.per_image)), ((self.x.shape[0], 0), (self.per_image, 1))
        return dense(self.table, taps, lines, 1)

    def window(self, call: Call, taps_last: bool = False) -> specs.Window:
        return specs.Window(call.read(self.places()), self.taps, taps_last)
