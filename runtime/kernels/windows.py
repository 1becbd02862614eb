"""Finds the memory under each tap of a window."""

from __future__ import annotations

from collections.abc import Callable

from torch_disc.kernel_specs import ITEM_BYTES, Window
from torch_disc.runtime.kernels.code import INDEX, WORD, Int, Val, round_up
from torch_disc.runtime.kernels.kernel import Kernel


def places_of(k: Kernel, window: Window, line: Int) -> Callable[[Int], Val]:
    """From a tap to its entry in the window's table."""
    offset = 4 * k.offset(window.places.lines, line)
    return lambda tap: k.cast(k.load(k.start_of(window.places, tap) + offset, WORD), INDEX)


class Taps:
    """A tap outside the image reads `channels` zeros."""

    def __init__(self, k: Kernel, window: Window, channels: int) -> None:
        self.k, self.window, length = k, window, round_up(channels, k.lanes)
        self.zeros = k.scratch(4 * length)
        for column in k.range(0, length, k.lanes):
            k.store(self.zeros + 4 * column, k.floats(0))

    def of(self, line: Int, image: Val, dtype: str = "float32") -> Callable[[Int], Val]:
        """From a tap to its address."""
        place = places_of(self.k, self.window, line)

        def address(tap: Int) -> Val:
            offset = place(tap)
            return self.k.select(offset < 0, self.zeros, image + ITEM_BYTES[dtype] * offset)

        return address
