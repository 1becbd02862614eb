"""Intel's matrix unit. One step multiplies 32 rows by a panel of 32 columns, over 16 words along K.

A word is four bytes: two bfloat16, or four int8. Its tiles have the type float32, whatever they hold. A is
[row][word], and a panel is [word][column]. What lies past K must be zero in both, while a row or a column too
many may hold anything.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from torch_disc.kernel_ir.blocking import CACHE_LINE, ceil_div
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import BOOL, FLOAT, INDEX, POINTER, SHORT, WORD, Code, Int, Val
from torch_disc.runtime.kernels.tiles import Tile
from torch_disc.runtime.kernels.vectors import Read

SIDE, HALF = 32, 16  # of a square of sums, and of a register
PAIRED = 2 * HALF  # bfloat16 in a step


@contextlib.contextmanager
def configured(k: Code) -> Iterator[None]:
    """The thread gets its own configuration back afterwards: it may be one that ATen's kernels run on."""
    before, own = k.stack(CACHE_LINE), k.stack(CACHE_LINE)
    palette, widths, heights = [1, *[0] * 7], [CACHE_LINE] * 8, [HALF | HALF << 8] * 4
    k.store(own, k.constant([*palette, *widths, *[0] * 8, *heights, *[0] * 4], SHORT))
    k.amx("sttilecfg", [], before)
    k.amx("ldtilecfg", [], own)
    yield
    k.amx("ldtilecfg", [], before)


def before_truncation(k: Code, x: Val) -> Val:
    """Adds half a last place, so that `joined` rounds it to the nearest bfloat16."""
    return k.bits(k.bits(x, WORD) + 0x8000, FLOAT)


def joined(k: Code, even: Val, odd: Val) -> Val:
    """Each lane of two float32 vectors as one word. Each is cut off to a bfloat16."""
    return k.bits(k.bits(even, WORD) >> 16 | k.bits(odd, WORD) & -0x10000, FLOAT)


def stored_words(row: Tile, ragged: int | None) -> Val:
    """One step of a row of bfloat16 or int8."""
    return row.k.bits(row.load(CACHE_LINE // row.item_bytes, ragged), FLOAT)


def computed_words(k: Code, read: Read, column: Int, ragged: int | None) -> Val:
    """One step of a row whose values are bfloat16's."""

    def half(first: int) -> Val:
        count = (ragged or PAIRED) - first
        if count >= HALF:
            return read(column + first, None)
        if count <= 0:
            return k.floats(0)
        return k.select(k.constant([i < count for i in range(HALF)], BOOL), read(column + first, count), 0)

    low, high = (k.bits(half(first), SHORT) for first in (0, HALF))
    return k.bits(k.shuffle(low, high, range(1, 2 * PAIRED, 2)), FLOAT)


def pack_across(
    k: Code, row: Callable[[Val], Read], steps: Int, panel: Tile, length: int, count: Int
) -> None:
    """Rows of `length` columns, each of which is one step along K."""
    for word in k.range(0, k.index(ceil_div(steps, PAIRED) * HALF)):
        pair = [row(k.min(2 * word + i, steps - 1)) for i in (0, 1)]
        inside = k.cast(k.select(2 * word + 1 < steps, -1, k.select(2 * word < steps, 0xFFFF, 0)), WORD)
        for column, ragged in vectors.runs(k, length, count):
            words = joined(k, *(read(column, ragged) for read in pair))
            panel[word, column].store(k.bits(words, WORD) & inside)


def pack_a_across(
    k: Code, row: Callable[[Val], Read], steps: Int, panel: Tile, a: Tile, length: int, count: Int
) -> None:
    """Up to SIDE columns of such rows become the rows of `a`, by way of `panel`."""
    pack_across(k, row, steps, panel, length, count)
    for first in k.range(0, count, HALF):
        for word in k.range(0, ceil_div(steps, PAIRED) * HALF, HALF):
            vectors.store_transposed(
                k, [panel[word + i, first].read() for i in range(HALF)], a[first:, word:]
            )


def multiply(
    k: Code, a: Tile, b: Tile, c: Tile, steps: Int, adds: Val | bool = False, is_integer: bool = False
) -> None:
    """c[row][column], for SIDE of each. With `adds`, what `c` holds is added to."""

    def square(k: Code, rows: Val, stride: Val, panel: Val, sums: Val, steps: Val, adds: Val) -> None:
        # Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the panel.
        own_a, own_b = Tile(k, rows, "uint8", (stride, CACHE_LINE)), Tile(k, panel, b.dtype, b.strides)
        places = [Tile(k, sums, c.dtype, c.strides)[i // 2 * HALF, i % 2 * HALF] for i in range(4)]
        with k.when(adds):
            for register, place in enumerate(places):
                k.amx("tileloadd64", [register], place.address, c.byte_stride())
        with k.when(~adds):
            for register in range(4):
                k.amx("tilezero", [register])
        for step in k.range(0, steps):
            for i in (0, 1):
                k.amx("tileloadd64", [4 + i], own_a[i * HALF, step].address, stride)
                for j in (0, 1):
                    if i == 0:
                        k.amx("tileloaddt164", [6 + j], own_b[step * HALF, j * HALF].address, b.byte_stride())
                    k.amx("tdpbssd" if is_integer else "tdpbf16ps", [2 * i + j, 4 + i, 6 + j])
        for register, place in enumerate(places):
            k.amx("tilestored64", [register], place.address, c.byte_stride())

    types = [POINTER, INDEX, POINTER, POINTER, INDEX, BOOL]
    routine = k.module.subroutine((square.__name__, b.strides, c.strides, is_integer), types, square)
    k.call(routine, [a.address, a.byte_stride(), b.address, c.address, steps, k.truth(adds)])
