"""The innermost loop of every product in vectors: a few rows of A times a panel of B, summed in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch_disc.kernel_ir.accesses import INT8_PAIR
from torch_disc.kernel_ir.blocking import CACHE_LINE, ceil_div
from torch_disc.runtime.kernels.code import BOOL, INDEX, POINTER, Code, Int, Val
from torch_disc.runtime.kernels.prefetcher import Prefetcher, Walk
from torch_disc.runtime.kernels.tiles import Tile
from torch_disc.runtime.kernels.words import is_integer, multiply_add, no_sums

UNROLLED_MULTIPLIES = 96
WIDE_PANEL, STEPS_AHEAD = 3 * CACHE_LINE, 8  # at this many bytes a step, a panel is fetched ahead


@dataclass(frozen=True)
class Microkernel:
    """c[row][column] = the sum of a[row][step] * b[step][column], for `mr` rows and `nr` columns."""

    mr: int
    nr: int
    word: str = "float32"
    taps: int = 0  # if any, `a` is an indirection table, [row][tap], and `b` has the taps as its first axis
    prefetched: int = 0  # bytes for each step
    vector_stride: int = 0  # in `b`, unless a step's vectors lie side by side
    is_transposed: bool = False  # `a` is the weight

    def __call__(
        self, k: Code, a: Tile | Sequence[Tile], b: Tile, c: Tile, steps: Int, adds: Val | bool = False,
        ahead: Prefetcher | None = None,
    ) -> None:  # fmt: skip
        """`a` may be a list of rows. With `adds`, what `c` holds is added to. No stride is an argument."""
        tiles = [b, c, *([a] if isinstance(a, Tile) else a[: self.mr])]

        def microkernel(k: Code, steps: Val, adds: Val, ahead: Val, *addresses: Val) -> None:
            b, c, *a = (Tile(k, at, x.dtype, x.strides) for at, x in zip(addresses, tiles, strict=True))
            self._write(k, a, b, c, steps, adds, ahead)

        key, types = (self, *(x.strides for x in tiles)), [INDEX, BOOL, POINTER, *[POINTER] * len(tiles)]
        arguments = [steps, k.truth(adds), (ahead.state if ahead else c).address, *(x.address for x in tiles)]
        k.call(k.module.subroutine(key, types, microkernel), arguments)

    def _rows(self, a: Sequence[Tile], tap: Int) -> Sequence[Tile]:
        if self.taps:
            return [Tile(a[0].k, a[0][row, tap].load(), "float32") for row in range(self.mr)]
        return a if len(a[0].strides) == 1 else [a[0][row] for row in range(self.mr)]

    def _write(self, k: Code, a: Sequence[Tile], b: Tile, c: Tile, steps: Val, adds: Val, ahead: Val) -> None:
        vectors = range(self.nr // k.lanes)
        unroll = 8 if self.mr * len(vectors) * 8 <= UNROLLED_MULTIPLIES else 4
        totals = [[k.variable(no_sums(k, self.word)) for _ in vectors] for _ in range(self.mr)]
        walk = Walk(k, ahead, ceil_div(self.prefetched * unroll, CACHE_LINE)) if self.prefetched else None

        def multiply(rows: Sequence[Tile], panel: Tile, step: Val) -> None:
            at = panel[step]
            columns = [at[v * (self.vector_stride or k.lanes)].read() for v in vectors]
            if self.nr * b.item_bytes >= WIDE_PANEL:
                at.prefetch(self.nr, STEPS_AHEAD * panel.byte_stride(), level=1)
            for row, own in zip(rows, totals, strict=True):
                factor = row[step].broadcast()
                for column, total in zip(columns, own, strict=True):
                    factors = (column, factor) if self.is_transposed else (factor, column)
                    total.value = multiply_add(k, self.word, *factors, total.value)
            k.keep_order()

        for tap in k.range(0, self.taps or 1):
            rows, panel, unrolled = self._rows(a, tap), b[tap] if self.taps else b, steps & -unroll
            for step in k.range(0, unrolled, unroll):
                if walk:
                    walk.step()
                # Unrolled, sums of integers would be regrouped until they overflow the registers.
                for i in k.range(0, unroll) if self.word == INT8_PAIR else range(unroll):
                    multiply(rows, panel, step + i)
            for step in k.range(unrolled, steps):
                multiply(rows, panel, step)
        if walk:
            walk.save()

        c = c.as_type("int32") if is_integer(self.word) else c
        places = {totals[row][v]: c[row, v * k.lanes] for row in range(self.mr) for v in vectors}
        with k.when(adds):
            for total, place in places.items():
                total.value += place.load(k.lanes)
        for total, place in places.items():
            place.store(total.value)


def heights(k: Code, mr: int, rows: Any) -> Iterator[int]:
    """A branch for a whole register tile, and one for a tile of half its height, if `rows` fit that."""
    for height, applies in ((mr, rows > mr // 2), (mr // 2, rows <= mr // 2)):
        with k.when(applies):
            yield height
