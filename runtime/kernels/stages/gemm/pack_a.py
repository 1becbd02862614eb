"""Few rows: packing a weight would cost too much, so the rows are packed, and the weight passes by them.

The microkernel computes the transposed product. Its vectors run over the rows, and it broadcasts the weight.
"""

from __future__ import annotations

from torch_disc.kernel_ir.blocking import round_up
from torch_disc.kernel_ir.stages import Factor, Gemm
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import EpilogueWriter, Matrix
from torch_disc.runtime.kernels.microkernel import Microkernel
from torch_disc.runtime.kernels.prefetcher import Prefetcher
from torch_disc.runtime.kernels.stages.gemm.columns import ColumnBlock, block_count, bulk, column_block
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile, skewed
from torch_disc.runtime.kernels.words import INT8_QUAD, excess, steps_per_column, stored_words, word_of


class PackA(Writer[Gemm]):
    def set_up(self) -> None:
        k, gemm, s = self.k, self.stage, self.schedule
        assert isinstance(s.mc, int)
        self.mc, self.rows, self.held = s.mc, k.number(gemm.rows.count), k.variable(-1)
        self.packed = k.scratch(s.mc // k.lanes, skewed(gemm.k * k.lanes))  # [vector of rows][step][lane]
        most = max(len(branch.weights) for branch in gemm.branches)
        # [column][row]. A last register tile is moved back to fit, which may take it into the block before.
        self.sums = k.scratch(s.mr + s.nc, s.mc)[s.mr :]
        self.by_row = k.scratch(most, s.mc, s.nc)
        self.widened = k.scratch(s.mr, skewed(round_up(s.kc, k.lanes)))
        self.excesses = k.scratch(s.mc, dtype="int32")
        self.ahead = Prefetcher(k)

    def task_count(self, workers: Val) -> Int:
        blocks = block_count(self.stage, self.schedule.nc)
        return self.k.select(self.rows > 0, self.k.number(self.stage.batches.count) * blocks, 0)

    def task(self, number: Val) -> None:
        k, gemm, blocks = self.k, self.stage, block_count(self.stage, self.schedule.nc)
        batch = k.index(k.index_in(gemm.batches, number // blocks))
        with k.when(self.held.value.ne(batch)):
            self.pack(Matrix(k, gemm.a.terms, batch))
            for row in k.range(0, self.rows):
                if (extra := excess(k, gemm, batch, k.index_in(gemm.rows, row))) is not None:
                    self.excesses[row].store(extra)
            self.held.value = batch
        for block in column_block(k, gemm, batch, number % blocks, self.schedule.nc):
            for i, weight in enumerate(block.branch.weights):
                self.multiply(weight, block)
                for column in k.range(0, self.schedule.nc, k.lanes):
                    readers = [vectors.reader(self.sums[column + j]) for j in range(k.lanes)]
                    target = self.by_row[i, :, column:]
                    vectors.copy_transposed(k, readers, target, self.mc, round_up(self.rows, k.lanes))
            epilogue = EpilogueWriter(k, block.branch, batch)
            for row in k.range(0, self.rows):
                sums = [self.by_row[i, row] for i in range(len(block.branch.weights))]
                extra = self.excesses[row].load() if word_of(gemm) == INT8_QUAD else None
                epilogue(k.index_in(gemm.rows, row), block.first, block.width, sums, extra)

    def panel(self, row: Val) -> Tile:
        return self.packed[row // self.k.lanes].unflatten(0, self.k.lanes)

    def pack(self, a: Matrix) -> None:
        k, gemm = self.k, self.stage
        for row in k.range(0, self.rows, k.lanes):
            rows = [a.row(k.index_in(gemm.rows, k.min(row + i, self.rows - 1))) for i in range(k.lanes)]
            vectors.copy_transposed(k, [each.reader() for each in rows], self.panel(row), gemm.k)

    def multiply(self, weight: Factor, block: ColumnBlock) -> None:
        k, gemm, s = self.k, self.stage, self.schedule
        source, in_place, large = (
            Matrix(k, weight.terms, block.batch),
            stored_words(weight),
            bulk(weight),
        )
        assert large and len(large.rows) == 1
        stored, stride = source.tiles[large], k.number(large.columns[0].stride) * steps_per_column(weight)
        for offset in k.range(0, block.width, s.mr):
            column = k.min(block.first + offset, block.branch.n - s.mr)
            self.ahead.start(stored[column + s.mr :], s.mr, gemm.k * stride)
            for start in k.range(0, gemm.k, s.kc):
                steps = k.min(s.kc, gemm.k - start)
                for i in () if in_place else k.range(0, s.mr):
                    vectors.copy(k, source.row(column + i).reader(start), self.widened[i], gemm.k, steps)
                left = stored[column:, start:] if in_place else self.widened
                pace = stored.item_bytes * stride
                self.multiply_rows(left, self.sums[column - block.first :], start, steps, pace)

    def multiply_rows(self, left: Tile, sums: Tile, start: Int, steps: Int, pace: int) -> None:
        """All packed rows, two vectors at a time and then a single one. `pace` is a step's bytes."""
        k, s, stride = self.k, self.schedule, self.packed.strides[0]
        assert isinstance(stride, int)
        for row in k.range(0, self.rows, 2 * k.lanes):
            for count, applies in ((2, self.rows - row > k.lanes), (1, self.rows - row <= k.lanes)):
                height = min(s.mr, k.processor.blocking.tile_rows(count))
                microkernel = Microkernel(
                    height, count * k.lanes, word_of(self.stage), 0, height * pace, stride, is_transposed=True
                )
                with k.when(applies):
                    for first in range(0, s.mr, height):
                        b, c = self.panel(row)[start:], sums[first:, row:]
                        microkernel(k, left[first:], b, c, steps, start > 0, self.ahead)
