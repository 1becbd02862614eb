"""Many rows, in vectors. The rows are read where they lie, or else from a small copy."""

from __future__ import annotations

from typing import Any

from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.schedule import panel_words
from torch_disc.kernel_ir.stages import Branch, Factor
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import EpilogueWriter, Matrix
from torch_disc.runtime.kernels.microkernel import Microkernel, heights
from torch_disc.runtime.kernels.stages.gemm.blocked import Blocked
from torch_disc.runtime.kernels.stages.gemm.columns import ColumnBlock, block_count, bulk
from torch_disc.runtime.kernels.stages.writer import tasks_wanted
from torch_disc.runtime.kernels.tiles import Tile, skewed
from torch_disc.runtime.kernels.words import excess, stored_words, word_of

SLAB = 48  # rows that are copied together: whole register tiles, and whole vectors
TASKS_PER_WORKER = 6


class PackB(Blocked):
    def set_up(self) -> None:
        super().set_up()
        k, gemm, s = self.k, self.stage, self.schedule
        assert not self.stage.gathers_a or getattr(gemm.a.terms[0], "dtype", "") == "float32"
        self.in_place = None if self.stage.gathers_a else stored_words(gemm.a)
        self.panels = k.scratch(s.nc // s.nr, panel_words(gemm, s))
        self.slab = k.scratch(SLAB, skewed(round_up(s.kc, k.lanes)))
        self.sums = k.scratch(self.most_weights, self.mc, s.nc)

    def is_one_pass(self, branch: Branch) -> bool:
        return len(branch.weights) == 1 and self.stage.k <= self.schedule.kc

    def shape_tasks(self, workers: Val) -> tuple[Any, Any]:
        """Rows are split last: each part packs the weight again."""
        k, gemm, s = self.k, self.stage, self.schedule
        wanted = tasks_wanted(k, workers, TASKS_PER_WORKER, self.batches)
        row_blocks = k.max(ceil_div(self.rows, self.mc), 1)
        if not gemm.a.along_k:  # each block transposes A again, which costs more than packing
            wanted = ceil_div(wanted * 2, TASKS_PER_WORKER)
            enough = ceil_div(wanted, block_count(gemm, s.nc))
            row_blocks = k.max(row_blocks, k.min(enough, self.rows // (2 * SLAB)))
        width = k.max(1, k.min(block_count(gemm, s.nr) // ceil_div(wanted, row_blocks), s.nc // s.nr)) * s.nr
        if not (self.is_packed or all(map(self.is_one_pass, gemm.branches))):  # no task reuses a packing
            wanted = ceil_div(wanted * 2, TASKS_PER_WORKER)
        row_blocks = k.max(row_blocks, k.min(ceil_div(wanted, block_count(gemm, width)), self.rows // SLAB))
        unit = s.mr if gemm.a.along_k else SLAB
        return k.max(round_up(ceil_div(self.rows, row_blocks), unit), unit), width

    def multiply(self, block: ColumnBlock, top: Val, end: Val, is_held: Val | bool) -> None:
        k, gemm, mr, weights = self.k, self.stage, self.schedule.mr, block.branch.weights
        a, epilogue = Matrix(k, gemm.a.terms, block.batch), EpilogueWriter(k, block.branch, block.batch)
        is_one_pass = self.is_one_pass(block.branch)
        for index, weight in enumerate(weights):
            is_last_weight = index + 1 == len(weights)
            for start, steps, adds, is_last in self.k_blocks(block):
                panels = self.in_workspace(weight, block, start) if self.is_packed else self.panels
                with k.when(~k.truth(is_held) if is_one_pass else True):
                    if not self.is_packed:
                        self.pack(weight, block, start, steps, panels)
                    self.prefetch_next_block(block, index, start, is_last)
                for slab in k.range(top, end, SLAB):
                    bottom = k.min(slab + SLAB, end)
                    self.copy_slab(a, slab, bottom, start, steps)
                    for row in k.range(slab, bottom, mr):
                        sums = self.sums[:, 0 if is_one_pass else row - top :]
                        left = self.rows_of_a(a, slab, row, bottom, start)
                        self.prefetch_rows(a, row + mr, end, start, steps)
                        rows = self.tile_rows(row, bottom) if is_last_weight else []
                        streams = [x for i in rows for x in epilogue.streams(i)]
                        self.multiply_rows(
                            left, bottom - row, panels, block, sums[index], steps, adds, streams
                        )
                        with k.when(is_last if is_last_weight else False):
                            for i in k.range(0, k.min(mr, bottom - row)) if is_last_weight else ():
                                own = [sums[j, i] for j in range(len(weights))]
                                at = k.index_in(gemm.rows, row + i)
                                epilogue(at, block.first, block.width, own, excess(k, gemm, block.batch, at))

    def multiply_rows(
        self, a: Tile | list[Tile], rows: Val, panels: Tile, block: ColumnBlock, c: Tile, steps: Int,
        adds: Val | bool, streams: list[Tile],
    ) -> None:  # fmt: skip
        """One register tile's rows, times the whole block. `streams` are what the epilogue will touch."""
        k, s, taps = self.k, self.schedule, self.stage.taps * self.stage.gathers_a
        for height in heights(k, s.mr, rows):
            microkernel = Microkernel(height, s.nr, word_of(self.stage), taps, prefetched=s.nr // 2)
            for panel in k.range(0, ceil_div(block.width, s.nr)):
                for stream in streams:
                    stream[block.first + panel * s.nr].prefetch(s.nr)
                b = panels[panel].unflatten(0, s.kc, s.nr)
                microkernel(k, a, b if taps else b[0], c[:, panel * s.nr :], steps, adds, self.ahead)

    def pack(self, weight: Factor, block: ColumnBlock, start: Int, steps: Int, panels: Tile) -> None:
        k, gemm, s, n = self.k, self.stage, self.schedule, block.branch.n
        source, taps = Matrix(k, weight.terms, block.batch), gemm.taps

        def place(column: Any) -> Tile:
            """[tap][step], for one vector of columns."""
            return panels[column // s.nr].unflatten(0, s.kc, s.nr)[:, :, column % s.nr]

        if not weight.along_k:
            for tap in k.range(0, taps):
                row_at = self.weight_rows(source, block, tap * gemm.k + start, steps)
                for step in k.range(0, steps):
                    read = row_at(step).reader(block.first)
                    for column, ragged in vectors.runs(k, n, block.width):
                        place(column)[tap, step].write(read(column, ragged))
            return
        for column in k.range(0, block.width, k.lanes):
            rows = [source.row(k.min(block.first + column + i, n - 1)) for i in range(k.lanes)]
            if gemm.taps_last:
                by_tap = place(column).strided(lambda at: (at % taps * s.kc + at // taps) * s.nr)
                readers = [row.reader(start * taps) for row in rows]
                vectors.copy_transposed(k, readers, by_tap, gemm.k * taps, steps * taps)
                continue
            for tap in k.range(0, taps):
                readers = [row.reader(tap * gemm.k + start) for row in rows]
                vectors.copy_transposed(k, readers, place(column)[tap], gemm.k, steps)

    def prefetch_rows(self, a: Matrix, row: Val, end: Val, start: Int, steps: Int) -> None:
        """The weight goes first, since it comes from further away."""
        k, access = self.k, self.in_place
        if access and access.rows and not k.is_in_cache(access):
            with k.when(self.ahead.is_idle() & (row < end)):
                corner = a.tiles[access][k.index_in(self.stage.rows, row), start]
                self.start_prefetch(access, corner, self.schedule.mr, steps)

    def copy_slab(self, a: Matrix, top: Val, bottom: Val, start: Int, steps: Int) -> None:
        """The rows that the microkernel cannot read as they lie."""
        k, factor = self.k, self.stage.a
        if self.stage.gathers_a or self.in_place:
            return
        if factor.along_k:
            for row in k.range(top, bottom):
                read = a.row(k.index_in(self.stage.rows, row)).reader(start)
                vectors.copy(k, read, self.slab[row - top], factor.columns, steps)
            return
        for step in k.range(0, steps, k.lanes):
            readers = [a.row(start + k.min(step + i, steps - 1)).reader(top) for i in range(k.lanes)]
            vectors.copy_transposed(k, readers, self.slab[:, step:], factor.columns, bottom - top)
        if access := bulk(factor):
            with k.when(self.ahead.is_idle()):
                self.start_prefetch(access, a.tiles[access][start, top + SLAB], steps, SLAB)

    def tile_rows(self, top: Val, bottom: Val) -> list[Val]:
        """The indices of a register tile's rows. Past the bottom, it has the last one again."""
        k = self.k
        return [k.index_in(self.stage.rows, k.min(top + i, bottom - 1)) for i in range(self.schedule.mr)]

    def rows_of_a(self, a: Matrix, slab: Val, top: Val, bottom: Val, start: Int) -> Tile | list[Tile]:
        """For the microkernel."""
        k = self.k
        if self.in_place:
            return [a.tiles[self.in_place][row, start:] for row in self.tile_rows(top, bottom)]
        if not self.stage.gathers_a:
            return [self.slab[k.min(top + i, bottom - 1) - slab] for i in range(self.schedule.mr)]
        return self.indirection_table(a, top, bottom, start)
