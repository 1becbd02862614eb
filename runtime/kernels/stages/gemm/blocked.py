"""What the forms share that pack a block of the weight into the cache, and pass the rows by it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.blocking import ceil_div
from torch_disc.kernel_ir.schedule import packed_words, panel_words
from torch_disc.kernel_ir.stages import Factor, Gemm
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import FormulaRow, Matrix
from torch_disc.runtime.kernels.prefetcher import Prefetcher
from torch_disc.runtime.kernels.stages.gemm.columns import ColumnBlock, block_count, bulk, column_block
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile
from torch_disc.runtime.kernels.windows import TABLE_LANES, Taps
from torch_disc.runtime.kernels.words import STEPS, steps_per_column


class Blocked(Writer[Gemm]):
    """A packed block is [panel][word], and a panel is [tap][step][column].

    Past the last column, a panel holds anything. With a workspace, a first phase packs every block there.
    """

    def set_up(self) -> None:
        k, gemm, s = self.k, self.stage, self.schedule
        assert isinstance(s.mc, int)
        self.mc, self.batches, self.rows = s.mc, k.number(gemm.batches.count), k.number(gemm.rows.count)
        self.most_weights = max(len(branch.weights) for branch in gemm.branches)
        self.is_packed = s.workspace is not None
        if gemm.window:
            self.taps = Taps(k, gemm.window, gemm.k if self.stage.gathers_a else gemm.branches[0].n)
            lines = gemm.taps if gemm.gathers_a else ceil_div(s.kc, TABLE_LANES)
            self.table = k.scratch(lines, TABLE_LANES, dtype="pointer")
        self.ahead = Prefetcher(k)
        self.held = k.variable(-1)  # the block that the last task packed

    def shape_tasks(self, workers: Val) -> tuple[Any, Any]:
        """The rows and the columns of each."""
        raise NotImplementedError

    def multiply(self, block: ColumnBlock, top: Val, end: Val, is_held: Val | bool) -> None:
        raise NotImplementedError

    def pack(self, weight: Factor, block: ColumnBlock, start: Int, steps: Int, panels: Tile) -> None:
        raise NotImplementedError

    def task_count(self, workers: Val) -> Int:
        self.height, self.width = self.shape_tasks(workers)
        self.row_blocks = ceil_div(self.rows, self.height)
        self.column_blocks = block_count(self.stage, self.width)
        return self.batches * self.column_blocks * self.row_blocks

    def task(self, number: Val) -> None:
        k, which, top = self.k, number // self.row_blocks, number % self.row_blocks * self.height
        batch = k.index_in(self.stage.batches, which // self.column_blocks)
        for block in column_block(k, self.stage, batch, which % self.column_blocks, self.width):
            self.multiply(block, top, k.min(top + self.height, self.rows), self.held.value.eq(which))
        self.held.value = which

    def _widest_block(self, number: Int) -> Iterator[ColumnBlock]:
        count = block_count(self.stage, self.schedule.nc)
        batch = self.k.index_in(self.stage.batches, number // count)
        return column_block(self.k, self.stage, batch, number % count, self.schedule.nc)

    def compute_rows(self, top: Val, end: Val) -> None:
        k = self.k
        for row in k.range(top, end, self.mc):
            for number in k.range(0, self.workspace_task_count()):
                for block in self._widest_block(number):
                    self.multiply(block, row, k.min(row + self.mc, end), is_held=True)

    def workspace_task_count(self) -> Int:
        return self.batches * block_count(self.stage, self.schedule.nc)

    def workspace_task(self, number: Val) -> None:
        for block in self._widest_block(number):
            for weight in block.branch.weights:
                for start, steps, _, _ in self.k_blocks(block):
                    self.pack(weight, block, start, steps, self.in_workspace(weight, block, start))

    def in_workspace(self, weight: Factor, block: ColumnBlock, start: Int) -> Tile:
        """It is [batch][weight][block along K][panel]."""
        gemm, s = self.stage, self.schedule
        assert s.workspace is not None
        sizes = [packed_words(gemm, s, branch.n) for branch in gemm.branches for _ in branch.weights]
        before = sum(sizes[: [each is weight for each in gemm.weights].index(True)])
        own = self.k.buffer(s.workspace, "float32").strided(sum(sizes), 1)[block.batch, before:]
        panels = own.unflatten(0, ceil_div(block.branch.n, s.nr), panel_words(gemm, s))
        return panels[start // s.kc, block.first // s.nr :]

    def k_blocks(self, block: ColumnBlock) -> Iterator[tuple[Int, Int, Val | bool, Val | bool]]:
        """A loop over their starts and steps, whether each adds to earlier sums, and whether it is the last.

        Each is summed from zero, which bounds the error. An empty range has one block, with no steps.
        """
        k, gemm, kc = self.k, self.stage, self.schedule.kc
        first, end = k.part_of(gemm.k)
        if gemm.k_ends:
            ends = k.flat(gemm.k_ends)
            before = k.select(block.batch > 0, ends[k.max(block.batch - 1, 0)].index(), 0)
            first = k.min(k.max(before, 0), gemm.k)
            end = k.min(k.max(ends[block.batch].index(), first), gemm.k)
        for start in k.range(first, k.max(end, first + 1), kc):
            yield start, k.min(kc, end - start), start > first, start + kc >= end

    def weight_rows(
        self, weight: Matrix, block: ColumnBlock, first: Int, steps: Int
    ) -> Callable[[Int], FormulaRow]:
        """So many steps along K, by their distance from the first."""
        k = self.k
        if not self.stage.gathers_weight:
            return lambda step: weight.row(first + step)
        [(access, images)], tap = weight.row(0).tiles.items(), block.batch % self.taps.window.taps
        for step in k.range(0, steps, TABLE_LANES):
            pixels = self.taps.one(images, vectors.indices(k, first + step, TABLE_LANES), tap)
            self.table[step // TABLE_LANES].store(pixels.address)
        return lambda step: FormulaRow(weight, {access: images.at(self.table.strided(1)[step].load())})

    def indirection_table(self, a: Matrix, top: Val, end: Val, start: Int) -> Tile:
        """[row][tap], for a register tile. Past the end, it has the last row again."""
        assert self.schedule.mr <= TABLE_LANES
        k, [images] = self.k, a.row(0).tiles.values()
        rows = k.index_in(self.stage.rows, k.min(vectors.indices(k, top, TABLE_LANES), end - 1))
        self.taps.fill(self.table, images.strided(1)[start:], rows)
        return self.table.T

    def prefetch_next_block(self, block: ColumnBlock, index: int, start: Int, is_last: Val | bool) -> None:
        """Along K, or else of the next weight, or else of the next columns."""
        k, weights = self.k, block.branch.weights
        with k.when(~k.truth(is_last)):
            self.prefetch_block(weights[index], block, start + self.schedule.kc)
        with k.when(is_last):
            if index + 1 == len(weights):
                first = block.first + block.width
                block = block._replace(first=first, width=k.min(block.width, block.branch.n - first))
            self.prefetch_block(weights[(index + 1) % len(weights)], block, 0)

    def prefetch_block(self, weight: Factor, block: ColumnBlock, start: Int) -> None:
        k, gemm, s, access = self.k, self.stage, self.schedule, bulk(weight)
        if self.is_packed:
            panels = self.in_workspace(weight, block, start)
            self.ahead.start(panels, ceil_div(block.width, s.nr), panel_words(gemm, s))
        elif access and not gemm.gathers_weight:
            along_n = block.first, block.width
            each = gemm.taps * steps_per_column(weight)
            along_k = start * each, k.min(s.kc, gemm.k - start) * each
            (row, rows), (column, columns) = (along_n, along_k) if weight.along_k else (along_k, along_n)
            corner = k.tile(access)[block.batch, row, column]
            self.start_prefetch(access, corner, k.select(block.width > 0, rows, 0), columns)

    def start_prefetch(self, access: Access, corner: Tile, rows: Int, columns: Int) -> None:
        run = columns * STEPS.get(access.dtype, 1)
        self.ahead.start(corner.strided(self.k.number(access.rows[-1].stride)), rows, run)
