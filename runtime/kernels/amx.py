"""Intel's matrix unit. One step multiplies 32 lines by a panel of 32 columns, over 16 words of the depth.

A word is four bytes: two bfloat16, or four int8. A line has its words side by side, and a panel is
[word][column]. What lies past the depth must be zero in both; a line or column too many may hold anything.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import BOOL, FLOAT, INDEX, POINTER, SHORT, WORD, Code, Int, Val, ceil_div
from torch_disc.runtime.kernels.processors import CACHE_LINE

SIDE, HALF = 32, 16  # of a square of sums, and of a register
PANEL_STRIDE = 4 * SIDE
STEP_BYTES = HALF * PANEL_STRIDE  # of a panel
PAIRED = 2 * HALF  # bfloat16 in a step

Read = Callable[[Int, int | None], Val]  # from a column, and the size of a ragged vector, to float32


def configured(k: Code, tasks: Iterator[Val]) -> Iterator[Val]:
    """The thread gets its own configuration back after them: it may be one that ATen's kernels run on."""
    before, own = k.stack(CACHE_LINE), k.stack(CACHE_LINE)
    palette, widths, heights = [1, *[0] * 7], [CACHE_LINE] * 8, [HALF | HALF << 8] * 4
    k.store(own, k.constant([*palette, *widths, *[0] * 8, *heights, *[0] * 4], SHORT))
    k.amx("sttilecfg", [], before)
    k.amx("ldtilecfg", [], own)
    yield from tasks
    k.amx("ldtilecfg", [], before)


def joined(k: Code, even: Val, odd: Val) -> Val:
    """Each lane of two float32 vectors as one word. Their values are bfloat16's."""
    return k.bits(k.bits(even, WORD) >> 16 | k.bits(odd, WORD) & -0x10000, FLOAT)


def words_along(k: Code, read: Read, column: Int, ragged: int | None) -> Val:
    """One step of a line whose values are bfloat16's."""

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
    k: Code,
    line: Callable[[Val], Read],
    depth: Int,
    columns: Int,
    length: int,
    place: Callable[[Int, Int], Val],
) -> None:
    """Lines that are each one element of the depth. `place` takes a word's number and a column."""
    for word in k.range(0, k.index(ceil_div(depth, PAIRED) * HALF)):
        pair = [(line(k.min(2 * word + i, depth - 1)), 2 * word + i < depth) for i in (0, 1)]
        for column, ragged in vectors.runs(k, columns, length, HALF):
            even, odd = (k.select(is_inside, read(column, ragged), 0) for read, is_inside in pair)
            k.store(place(word, column), joined(k, even, odd))


def pack_lines_across(
    k: Code, line: Callable[[Val], Read], depth: Int, columns: Int, length: int, panel: Val, target: Val,
    stride: int,
) -> None:  # fmt: skip
    """Up to SIDE columns become lines, by way of `panel`."""
    pack_across(
        k, line, depth, columns, length, lambda word, column: panel + (word * PANEL_STRIDE + 4 * column)
    )
    for first in k.range(0, columns, HALF):
        for step in k.range(0, ceil_div(depth, PAIRED)):
            source = panel + (step * STEP_BYTES + 4 * first)
            square = [k.load(source + i * PANEL_STRIDE, FLOAT, HALF) for i in range(HALF)]
            store_turned(k, square, target + (first * stride + step * CACHE_LINE), stride)


def store_turned(k: Code, square: Sequence[Val], target: Val, stride: int) -> None:
    for i, words in enumerate(vectors.transposed(k, square)):
        k.store(target + i * stride, words)


@dataclass(frozen=True)
class Square:
    """sums[line][column], for SIDE of each."""

    sums_stride: int
    is_integer: bool = False

    def __call__(
        self, k: Code, lines: Val, stride: Int, panel: Val, steps: Int, sums: Val, adds: Val | bool = False
    ) -> None:
        """With `adds`, what `sums` holds is added to."""
        routine = k.module.subroutine(self, [POINTER, INDEX, POINTER, INDEX, POINTER, BOOL], self.square)
        flag = adds if isinstance(adds, Val) else k.constant(adds, BOOL)
        k.call(routine, [lines, stride, panel, steps, sums, flag])

    def square(self, k: Code, lines: Val, stride: Val, panel: Val, steps: Val, sums: Val, adds: Val) -> None:
        # Registers 0 to 3 hold the sums, 4 and 5 the lines, and 6 and 7 the panel.
        places = [sums + (i // 2 * HALF * self.sums_stride + i % 2 * CACHE_LINE) for i in range(4)]
        with k.when(adds):
            for register, place in enumerate(places):
                k.amx("tileloadd64", [register], place, self.sums_stride)
        with k.when(~adds):
            for register in range(4):
                k.amx("tilezero", [register])
        multiply = "tdpbssd" if self.is_integer else "tdpbf16ps"
        for step in k.range(0, steps):
            for i in (0, 1):
                k.amx("tileloadd64", [4 + i], lines + (i * HALF * stride + step * CACHE_LINE), stride)
                for j in (0, 1):
                    if i == 0:
                        k.amx(
                            "tileloaddt164",
                            [6 + j],
                            panel + (step * STEP_BYTES + j * CACHE_LINE),
                            PANEL_STRIDE,
                        )
                    k.amx(multiply, [2 * i + j, 4 + i, 6 + j])
        for register, place in enumerate(places):
            k.amx("tilestored64", [register], place, self.sums_stride)
