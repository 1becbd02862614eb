"""Finds the memory under each tap of a window, from the window's number and its geometry."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch_disc.kernel_ir.accesses import SlidingWindow, WindowAxis
from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.tiles import Tile

OUTSIDE = -(1 << 60)  # an offset stays negative whatever the other axes add to it
UNROLLED_TAPS = 9
TABLE_LANES = 8  # pointers that are found together


@dataclass(frozen=True)
class _Span:
    """One window along one axis."""

    k: Kernel
    axis: WindowAxis
    start: Val
    length: Val  # of the image, or 0 for a window in a bucket's padding

    def offset(self, tap: Int, shift: Int = 0) -> Val:
        """Of the pixel `shift` past the one under that tap."""
        k, axis = self.k, self.axis
        at = self.start + tap * k.number(axis.dilation) + shift
        is_inside = at >= 0
        if axis.spread > 1:
            is_inside &= (at % axis.spread).eq(0)
            at //= axis.spread
        return k.select(is_inside & (at < self.length), at * k.number(axis.step), OUTSIDE)

    def covered(self) -> Iterator[Val]:
        k, axis = self.k, self.axis
        first, end = (ceil_div(k.max(at, 0), axis.spread) for at in (self.start, self.start + axis.size))
        for at in k.range(first, k.min(end, self.length)):
            yield at * k.number(axis.step)


class TapOffsets:
    """Of one window, or of a vector of them, in elements. That of a tap outside the image is negative."""

    def __init__(self, k: Kernel, window: SlidingWindow, row: Int) -> None:
        self.k, self.window = k, window
        self._spans: list[_Span] = []
        for axis in reversed(window.axes):
            row, number = k.divmod(row, k.number(axis.windows))
            length = k.number(axis.length)
            if axis.true_windows is not None:
                length = k.select(number < k.number(axis.true_windows), length, 0)
            start = number * k.number(axis.stride) - k.number(axis.before)
            self._spans.insert(0, _Span(k, axis, start, length))
        self.image_number: Int = row
        self.image: Val = row * k.number(window.image)
        self.last_axis = self._spans[-1]

    def before_last_axis(self, tap: Int) -> Val:
        """`tap` counts along the other axes."""
        offset = self.image
        for span in reversed(self._spans[:-1]):
            offset += span.offset(tap % span.axis.size)
            tap //= span.axis.size
        return offset

    def of(self, tap: Int) -> Val:
        width = self.last_axis.axis.size
        return self.before_last_axis(tap // width) + self.last_axis.offset(tap % width)

    def each(self) -> Iterator[tuple[Int, Val]]:
        """Loops over the taps and their offsets, in row-major order."""
        k, last = self.k, self.last_axis
        width, rows = last.axis.size, self.window.taps // last.axis.size
        shared = list(enumerate(map(last.offset, range(width)))) if width <= UNROLLED_TAPS else []
        for row in range(rows) if self.window.taps <= UNROLLED_TAPS else k.range(0, rows):
            start = self.before_last_axis(row)
            for tap, offset in shared or ((tap, last.offset(tap)) for tap in k.range(0, width)):
                yield row * width + tap, start + offset

    def covered(self, axis: int = 0) -> Iterator[Val]:
        """Loops over the pixels under a window with no dilation, by their offsets within the image."""
        for offset in self._spans[axis].covered():
            if axis + 1 == len(self._spans):
                yield offset
            else:
                yield from (offset + rest for rest in self.covered(axis + 1))


class Taps:
    """The pixels under taps, each as a row. One outside the image reads `channels` zeros."""

    def __init__(self, k: Kernel, window: SlidingWindow, channels: int) -> None:
        self.k, self.window = k, window
        self.zeros = k.scratch(round_up(channels, k.lanes))
        self.zeros.fill(channels)

    def pixel(self, images: Tile, offset: Val) -> Tile:
        return images.at(self.k.select(offset < 0, self.zeros.address, images.strided(1)[offset].address))

    def one(self, images: Tile, row: Int, tap: Int) -> Tile:
        return self.pixel(images, TapOffsets(self.k, self.window, row).of(tap))

    def fill(self, table: Tile, images: Tile, row: Int) -> None:
        """Write an indirection table, with a pointer for each tap, or a vector of them for one of rows."""
        for tap, offset in TapOffsets(self.k, self.window, row).each():
            table[tap].store(self.pixel(images, offset).address)
