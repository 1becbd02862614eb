"""bfloat16 and int8 on AMX, and the same packing for vectors that multiply pairs of bfloat16.

The matrix unit prefetches nothing: that takes the buffers through which it loads, and gains no time.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch_disc.kernel_ir.accesses import BFLOAT16_PAIR
from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.schedule import panel_words
from torch_disc.kernel_ir.stages import Arithmetic, Factor
from torch_disc.runtime.kernels import amx, vectors
from torch_disc.runtime.kernels.amx import HALF, SIDE
from torch_disc.runtime.kernels.code import FLOAT, WORD, Int, Val
from torch_disc.runtime.kernels.formulas import EpilogueWriter, FormulaRow, Matrix
from torch_disc.runtime.kernels.int4 import Int4
from torch_disc.runtime.kernels.microkernel import Microkernel, heights
from torch_disc.runtime.kernels.stages.gemm.blocked import Blocked
from torch_disc.runtime.kernels.stages.gemm.columns import ColumnBlock, block_count
from torch_disc.runtime.kernels.stages.writer import tasks_wanted
from torch_disc.runtime.kernels.tiles import Tile, skewed

TASKS_PER_WORKER = 4


class OnMatrixUnit(Blocked):
    def set_up(self) -> None:
        super().set_up()
        k, gemm, s = self.k, self.stage, self.schedule
        self.dtype = str(gemm.arithmetic)
        self.run = HALF * s.word  # along K, in one step of the unit
        self.is_one_pass = gemm.k <= s.kc
        self.panels = k.scratch(self.most_weights, s.nc // SIDE, panel_words(gemm, s))
        self.slab = k.scratch(SIDE, skewed(gemm.taps * s.kc // s.word))
        self.spare_panel = k.scratch(panel_words(gemm, s) // SIDE, SIDE)
        self.sums = k.scratch(self.most_weights, SIDE if self.is_one_pass else self.mc, skewed(s.nc))

    def running(self) -> contextlib.AbstractContextManager[None]:
        return amx.configured(self.k)

    def shape_tasks(self, workers: Val) -> tuple[Any, Any]:
        """Each block of columns reads A again, and each block of rows packs again."""
        k, gemm, rows = self.k, self.stage, self.k.index(self.rows)
        wanted = tasks_wanted(k, workers, TASKS_PER_WORKER, self.batches)
        panels, most = block_count(gemm, SIDE), self.schedule.nc // SIDE
        # With few rows, A stays in the cache, and small blocks share the work more evenly.
        size = k.max(k.min(panels // wanted, most), 1)
        size = k.min(k.max(size, rows // (2 * SIDE)), k.min(rows // HALF + 1, most))
        width = ceil_div(panels, ceil_div(panels, size)) * SIDE
        row_blocks = k.min(ceil_div(wanted, block_count(gemm, width)), rows // (2 * SIDE))
        row_blocks = k.max(row_blocks, 1 if self.is_one_pass else k.max(ceil_div(rows, self.mc), 1))
        return k.max(round_up(ceil_div(rows, row_blocks), SIDE), SIDE), width

    def multiply(self, block: ColumnBlock, top: Val, end: Val, is_held: Val | bool) -> None:
        k, gemm, weights = self.k, self.stage, block.branch.weights
        a, epilogue = Matrix(k, gemm.a.terms, block.batch), EpilogueWriter(k, block.branch, block.batch)
        for start, steps, adds, is_last in self.k_blocks(block):
            if self.is_packed:
                packed = [self.in_workspace(weight, block, start) for weight in weights]
            else:
                packed = [self.panels[i] for i in range(len(weights))]
                with k.when(~k.truth(is_held) if self.is_one_pass else True):
                    for weight, panels in zip(weights, packed, strict=True):
                        self.pack(weight, block, start, steps, panels)
            self.prefetch_next_block(block, len(weights) - 1, start, is_last)
            for row in k.range(top, end, SIDE):
                sums = self.sums[:, 0 if self.is_one_pass else row - top :]
                self.multiply_rows(a, row, k.min(row + SIDE, end), start, steps, packed, block, sums, adds)
                with k.when(is_last):
                    for i in k.range(0, k.min(SIDE, end - row)):
                        own = [sums[j, i] for j in range(len(weights))]
                        epilogue(k.index_in(gemm.rows, row + i), block.first, block.width, own)

    def multiply_rows(
        self, a: Matrix, top: Val, end: Val, start: Int, steps: Int, packed: list[Tile], block: ColumnBlock,
        sums: Tile, adds: Val | bool,
    ) -> None:  # fmt: skip
        """Up to SIDE rows, times each weight's whole block."""
        left, is_integer = self.rows_of_a(a, top, end, start, steps), self.dtype == Arithmetic.INT8
        for b, c in self.squares(packed, block, sums):
            amx.multiply(self.k, left, b, c, ceil_div(steps, self.run) * self.stage.taps, adds, is_integer)

    def squares(self, packed: list[Tile], block: ColumnBlock, sums: Tile) -> Iterator[tuple[Tile, Tile]]:
        """A loop over the panels, each with its sums."""
        for i, panels in enumerate(packed):
            for column in self.k.range(0, block.width, SIDE):
                yield panels[column // SIDE].unflatten(0, SIDE), sums[i, :, column:]

    def tap_words(self, steps: Int) -> Any:
        """From one tap of a panel to the next."""
        return ceil_div(steps, self.run) * HALF

    def pack(self, weight: Factor, block: ColumnBlock, start: Int, steps: Int, panels: Tile) -> None:
        k, gemm, n, word = self.k, self.stage, block.branch.n, self.schedule.word
        source, taps, tap_words = Matrix(k, weight.terms, block.batch), gemm.taps, self.tap_words(steps)

        def place(tap: Int, column: Any = 0) -> Tile:
            """[word][column]"""
            return panels[column // SIDE].unflatten(0, SIDE)[tap * tap_words :, column % SIDE :]

        def across(row_at: Callable[[Int], FormulaRow], step: Int) -> vectors.Read:
            read = row_at(step).reader(block.first)
            if Int4.of(weight.terms):  # the one kind of factor whose values are not bfloat16's already
                return lambda column, ragged: amx.before_truncation(k, read(column, ragged))
            return read

        def along(column: Val, first: Int, count: Int, length: int, target: Tile) -> None:
            rows = [source.row(k.min(block.first + column + i, n - 1)) for i in range(HALF)]
            for step, ragged in vectors.runs(k, length, count, self.run):
                square = [row.words(weight, first + step, ragged, self.dtype) for row in rows]
                vectors.store_transposed(k, square, target, step // word)

        if not weight.along_k:
            for tap in k.range(0, taps):
                all_panels = place(tap).strided(SIDE, lambda at: at // SIDE * panels.strides[0] + at % SIDE)
                row_at = self.weight_rows(source, block, tap * gemm.k + start, steps)
                amx.pack_across(k, functools.partial(across, row_at), steps, all_panels, n, block.width)
            return
        for column in k.range(0, block.width, HALF):
            if gemm.taps_last and taps > 1:
                along(column, start * taps, steps * taps, gemm.k * taps, self.spare_panel)
                for tap in k.range(0, taps):
                    self.pick_tap(tap, steps, place(tap, column))
            else:
                for tap in k.range(0, taps):
                    along(column, tap * gemm.k + start, steps, gemm.k, place(tap, column))

    def pick_tap(self, tap: Int, steps: Int, target: Tile) -> None:
        """From the spare panel, whose words run over (input, tap)."""
        k = self.k

        def element(step: Val) -> vectors.Read:
            at = step * self.stage.taps + tap
            words = k.bits(self.spare_panel[at // 2].read(), WORD)
            return lambda *_: k.bits(words << k.cast(16 - at % 2 * 16, WORD), FLOAT)

        amx.pack_across(k, element, steps, target, HALF, HALF)

    def rows_of_a(self, a: Matrix, top: Val, end: Val, start: Int, steps: Int) -> Tile:
        """They are copied unless they lie as a register takes them."""
        k, gemm = self.k, self.stage
        access = gemm.a.stored_as(self.dtype)
        if gemm.window or not (access and len(access.rows) == 1 and gemm.k % self.run == 0):
            self.copy_slab(a, top, end, start, steps)
            return self.slab
        first, last = (k.index_in(gemm.rows, row) for row in (top, end - 1))
        stored, is_whole = a.tiles[access][first:, start:], (end - top).eq(SIDE) & (last - first).eq(SIDE - 1)
        with k.when(~is_whole):
            self.copy_slab(a, top, end, start, steps)
        stride = k.select(is_whole, stored.byte_stride(), self.slab.byte_stride())
        return Tile(k, k.select(is_whole, stored.address, self.slab.address), "uint8", (stride, 1))

    def copy_slab(self, a: Matrix, top: Val, end: Val, start: Int, steps: Int) -> None:
        k, gemm = self.k, self.stage
        if not gemm.a.along_k:
            places = self.spare_panel, self.slab
            amx.pack_a_across(
                k, lambda at: a.row(start + at).reader(top), steps, *places, gemm.a.columns, end - top
            )
            return
        for number in k.range(top, end):
            row = a.row(index := k.index_in(gemm.rows, number))
            images = dict(row.tiles) if self.stage.gathers_a else {}
            tables = {access: vectors.local(k, gemm.taps, dtype="pointer") for access in images}
            for access, table in tables.items():
                self.taps.fill(table, images[access], index)
            for tap in k.range(0, gemm.taps):
                if tables:
                    row.tiles = {
                        access: images[access].at(table[tap].load()) for access, table in tables.items()
                    }
                target = self.slab[number - top, tap * self.tap_words(steps) :]
                for step, ragged in vectors.runs(k, gemm.k, steps, self.run):
                    target[step // self.schedule.word].store(
                        row.words(gemm.a, start + step, ragged, self.dtype)
                    )


class InPairs(OnMatrixUnit):
    """For factors whose pairs do not lie side by side in memory, as a convolution's or an int4 weight."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @property
    def reads_in_place(self) -> bool:
        """Whether the microkernel finds its pixels through an indirection table, with no copy."""
        return (
            self.stage.gathers_a and self.stage.k % 2 == 0 and self.stage.a.stored_as("bfloat16") is not None
        )

    def tap_words(self, steps: Int) -> Any:
        return self.schedule.kc // 2 if self.reads_in_place else super().tap_words(steps)

    def multiply_rows(
        self, a: Matrix, top: Val, end: Val, start: Int, steps: Int, packed: list[Tile], block: ColumnBlock,
        sums: Tile, adds: Val | bool,
    ) -> None:  # fmt: skip
        k, mr, taps = self.k, self.schedule.mr, self.stage.taps * self.reads_in_place
        copy = None if taps else self.rows_of_a(a, top, end, start, steps)
        for row in k.range(0, end - top, mr):
            left: Tile | list[Tile]
            if copy is None:
                left, words = self.indirection_table(a, top + row, end, start), steps // 2
            else:
                left = [Tile(k, copy[row + i].address, "float32") for i in range(mr)]
                words = self.tap_words(steps) * self.stage.taps
            for height in heights(k, mr, end - top - row):
                microkernel = Microkernel(height, SIDE, BFLOAT16_PAIR, taps, prefetched=SIDE // 2)
                for b, c in self.squares(packed, block, sums[:, row:]):
                    by_tap = b.strided(1).unflatten(0, self.schedule.kc // 2, SIDE) if taps else b
                    microkernel(k, left, by_tap, c, words, adds, self.ahead)
