"""The innermost loop of every product: a few lines times a packed panel, summed in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_disc.runtime.kernels.code import BOOL, FLOAT, INDEX, POINTER, Code, Int, Val, ceil_div
from torch_disc.runtime.kernels.pairs import INT8_PAIR, multiply_add, no_sums
from torch_disc.runtime.kernels.processors import CACHE_LINE, Processor

UNROLLED_MULTIPLIES = 96
WIDE_PANEL, STEPS_AHEAD = 3 * CACHE_LINE, 8  # at this many bytes a step, a panel is fetched ahead


def tile_height(processor: Processor, vectors: int) -> int:
    """How many lines fit: the sums take three quarters of the registers."""
    return processor.registers * 3 // 4 // vectors


class Prefetcher:
    """Walks over memory that will be wanted next, a little at each step of a tile."""

    AT, END, PACE, RUNS, LENGTH, STRIDE = range(0, 48, 8)

    def __init__(self, k: Code) -> None:
        self.k, self.state = k, k.stack(48)
        self.aim(self.state, 0, 0, 0)

    def is_idle(self) -> Val:
        return self.k.load(self.state + self.PACE, INDEX).eq(0)

    def aim(self, start: Val, runs: Int, length: Int, stride: Int) -> None:
        """At `runs` of `length` bytes, `stride` apart."""
        fields = {self.AT: start, self.END: start + length, self.PACE: self.k.select(runs > 0, 1, 0)}
        for offset, value in {**fields, self.RUNS: runs, self.LENGTH: length, self.STRIDE: stride}.items():
            self.k.store(self.state + offset, value)


class _Walk:
    """A Prefetcher inside a tile, with the state that each step needs in registers."""

    def __init__(self, k: Code, state: Val, lines: int) -> None:
        self.k, self.state, self.lines = k, state, lines
        self.at, self.end = (
            k.variable(k.load(state + at, POINTER)) for at in (Prefetcher.AT, Prefetcher.END)
        )
        self.pace = k.variable(k.load(state + Prefetcher.PACE, INDEX) * (lines * CACHE_LINE))

    def step(self) -> None:
        k, state = self.k, self.state
        for line in range(self.lines):
            k.prefetch(self.at.value + line * CACHE_LINE)
        self.at.value += self.pace.value
        with k.when(self.at.value > self.end.value):
            runs, length, stride = (
                k.load(state + at, INDEX) for at in (Prefetcher.RUNS, Prefetcher.LENGTH, Prefetcher.STRIDE)
            )
            k.store(state + Prefetcher.RUNS, runs - 1)
            k.store(state + Prefetcher.PACE, k.select(runs > 1, 1, 0))
            self.pace.value = k.select(runs > 1, self.pace.value, 0)
            self.end.value += k.select(runs > 1, stride, 0)
            self.at.value = self.end.value + -length

    def save(self) -> None:
        self.k.store(self.state + Prefetcher.AT, self.at.value)
        self.k.store(self.state + Prefetcher.END, self.end.value)


@dataclass(frozen=True)
class Tile:
    """sums[line][column] = the sum of lines[line][step] * panel[step][column]. Strides are in bytes."""

    height: int
    vectors: int
    panel_stride: int
    sums_stride: int
    line_stride: int | None = None  # None: each line has a pointer of its own
    step_stride: int = 4
    prefetched: int = 0  # bytes for each step
    taps: int = 0  # if any, the one pointer is to a table with each tap's lines, and the steps are repeated
    tap_stride: int = 0  # in the panel
    dtype: str = "float32"  # of a word of the lines and the panel

    def __call__(
        self, k: Code, lines: Sequence[Val], panel: Val, steps: Int, sums: Val, adds: Val | bool = False,
        ahead: Prefetcher | None = None,
    ) -> None:  # fmt: skip
        """With `adds`, what `sums` holds is added to."""
        count = 1 if self.line_stride or self.taps else self.height
        types = [POINTER, INDEX, POINTER, BOOL, POINTER, *[POINTER] * count]
        flag = adds if isinstance(adds, Val) else k.constant(adds, BOOL)
        arguments = [panel, steps, sums, flag, ahead.state if ahead else sums, *lines[:count]]
        k.call(k.module.subroutine(self, types, self.tile), arguments)

    def _lines(self, k: Code, given: Sequence[Val], tap: Int) -> Sequence[Val]:
        if self.taps:
            return [k.load(given[0] + 8 * (i * self.taps + tap), POINTER) for i in range(self.height)]
        return [given[0] + i * self.line_stride for i in range(self.height)] if self.line_stride else given

    def tile(self, k: Code, panel: Val, steps: Val, sums: Val, adds: Val, ahead: Val, *lines: Val) -> None:
        width, unroll = k.lanes * 4, 8 if self.height * self.vectors * 8 <= UNROLLED_MULTIPLIES else 4
        totals = [
            [k.variable(no_sums(k, self.dtype)) for _ in range(self.vectors)] for _ in range(self.height)
        ]
        walk = _Walk(k, ahead, ceil_div(self.prefetched * unroll, CACHE_LINE)) if self.prefetched else None

        def multiply(lines: Sequence[Val], panel: Val, step: Val) -> None:
            at = panel + step * self.panel_stride
            columns = [k.load(at + v * width, FLOAT, k.lanes) for v in range(self.vectors)]
            if self.vectors * width >= WIDE_PANEL:
                for part in range(0, self.vectors * width, CACHE_LINE):
                    k.prefetch(at + (STEPS_AHEAD * self.panel_stride + part), level=1)
            for line, row in zip(lines, totals, strict=True):
                factor = k.splat(k.load(line + step * self.step_stride))
                for column, total in zip(columns, row, strict=True):
                    total.value = multiply_add(k, self.dtype, factor, column, total.value)
            k.keep_order()

        for tap in k.range(0, self.taps or 1):
            own, part, unrolled = self._lines(k, lines, tap), panel + tap * self.tap_stride, steps & -unroll
            for step in k.range(0, unrolled, unroll):
                if walk:
                    walk.step()
                # Unrolled, sums of integers would be regrouped until they overflow the registers.
                for i in k.range(0, unroll) if self.dtype == INT8_PAIR else range(unroll):
                    multiply(own, part, step + i)
            for step in k.range(unrolled, steps):
                multiply(own, part, step)
        if walk:
            walk.save()

        places = {
            total: sums + (i * self.sums_stride + v * width)
            for i, row in enumerate(totals)
            for v, total in enumerate(row)
        }
        with k.when(adds):
            for total, place in places.items():
                total.value += k.load(place, total.value.element, k.lanes)
        for total, place in places.items():
            k.store(place, total.value)
