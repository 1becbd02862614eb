"""Up to four rows: the time goes to reading the weight, so it is read once, in its own order and type."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace

from torch_disc.kernel_ir.accesses import ITEM_BYTES, Access
from torch_disc.kernel_ir.blocking import CACHE_LINE, ceil_div, round_up
from torch_disc.kernel_ir.expressions import HALVES, Apply, operands_of
from torch_disc.kernel_ir.stages import GEMV_ROWS, Arithmetic, Factor, Gemm
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Int, Val, Variable
from torch_disc.runtime.kernels.formulas import EpilogueWriter, FormulaRow, Matrix
from torch_disc.runtime.kernels.int4 import Int4
from torch_disc.runtime.kernels.stages.gemm.columns import ColumnBlock, block_count, bulk, column_block
from torch_disc.runtime.kernels.stages.gemm.int4_gemv import AHEAD, Int4Gemv
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile
from torch_disc.runtime.kernels.words import excess, multiply_add, no_sums, word_of

DOT_BLOCK = 32  # columns of a task, where each is a run of the weight's memory
WIDEST_BLOCK = 2048  # and where they lie side by side
TOGETHER = 4  # rows of the weight's memory
MOST_VECTORS = 4  # of such a row, in one turn of the loop


class _ScaledWeight:
    """A weight along K, as an inner term times a scale that is the same within a run of steps."""

    def __init__(self, factor: Factor, is_half: bool) -> None:
        self.terms = factor.terms
        accesses = [term for term in factor.terms if isinstance(term, Access)]
        sizes = (access.columns[-1].size for access in accesses if len(access.columns) > 1)
        self.run = math.gcd(*(size for size in sizes if isinstance(size, int)))  # 0: the whole of K
        self.varies: list[bool] = []  # within a run
        for term in factor.terms:
            is_read = isinstance(term, Access) and term.varies_along_columns
            self.varies.append(is_read or any(self.varies[i] for i in operands_of(term)))
        self.inner = len(factor.terms) - 1
        self.scale: int | None = None
        if all(access.dtype in ("int8", "uint8") for access in accesses if access.varies_along_columns):
            self._factor_out(is_half)

    def _factor_out(self, is_half: bool) -> None:
        """Rounding each dequantized element would take longer than all the rest. A half product skips it."""

        def unrounded(number: int) -> int:
            term = self.terms[number]
            return term.operands[0] if is_half and isinstance(term, Apply) and term.op in HALVES else number

        last = self.terms[unrounded(self.inner)]
        if isinstance(last, Apply) and last.op == "multiply":
            scale, inner = sorted(last.operands, key=self.varies.__getitem__)
            if not self.varies[scale]:
                self.inner, self.scale = unrounded(inner), scale


class Gemv(Writer[Gemm]):
    def set_up(self) -> None:
        k, gemm = self.k, self.stage
        assert isinstance(gemm.rows.count, int)
        self.rows, self.word, self.held = range(gemm.rows.count), word_of(gemm), k.variable(-1)
        self.a = k.scratch(len(self.rows), round_up(gemm.k, k.lanes))
        self.sums = k.scratch(max(len(each.weights) for each in gemm.branches), len(self.rows), WIDEST_BLOCK)
        self.packed = [int4 for weight in gemm.weights if (int4 := Int4.of(weight.terms))]
        self.int4 = Int4Gemv(k, self.a, len(self.rows), gemm.k, {int4.group for int4 in self.packed})

    def task_count(self, workers: Val) -> Int:
        k, gemm, batches = self.k, self.stage, self.k.number(self.stage.batches.count)
        self.width: Int = math.lcm(DOT_BLOCK, *(int4.block for int4 in self.packed))
        if not all(weight.along_k or Int4.of(weight.terms) for weight in gemm.weights):
            share = ceil_div(block_count(gemm, 1), ceil_div(workers, k.max(batches, 1)))
            self.width = k.min(round_up(share, self.width), WIDEST_BLOCK // self.width * self.width)
        self.blocks = block_count(gemm, self.width)
        return batches * self.blocks

    def task(self, number: Val) -> None:
        k = self.k
        batch = k.index(k.index_in(self.stage.batches, number // self.blocks))
        with k.when(self.held.value.ne(batch)):
            self.copy_rows(batch)
            self.held.value = batch
        for block in column_block(k, self.stage, batch, number % self.blocks, self.width):
            self.multiply(block)

    def copy_rows(self, batch: Int, top: Int = 0) -> None:
        a = Matrix(self.k, self.stage.a.terms, batch)
        for row in self.rows:
            vectors.copy(
                self.k, a.row(self.k.index_in(self.stage.rows, top + row)).reader(), self.a[row], self.stage.k
            )
        self.int4.sum_groups()

    def multiply(self, block: ColumnBlock, top: Int = 0) -> None:
        k, weights = self.k, block.branch.weights
        for i, weight in enumerate(weights):
            if int4 := Int4.of(weight.terms):
                with k.when(self.int4.is_finite.value):
                    self.clear(block, self.sums[i])
                    self.int4.multiply(Matrix(k, weight.terms), int4, block, self.sums[i])
                with k.when(~self.int4.is_finite.value):
                    self.add_scaled_rows(weight, block, self.sums[i], 1)
            elif weight.along_k:
                self.dots(weight, block, self.sums[i])
            else:
                self.add_scaled_rows(weight, block, self.sums[i], 2 * TOGETHER)
        epilogue = EpilogueWriter(k, block.branch, block.batch)
        for row in self.rows:
            sums = [self.sums[i, row] for i in range(len(weights))]
            at = k.index_in(self.stage.rows, top + row)
            epilogue(at, block.first, block.width, sums, excess(k, self.stage, block.batch, at))

    def dots(self, factor: Factor, block: ColumnBlock, sums: Tile) -> None:
        k, gemm, source, access = self.k, self.stage, Matrix(self.k, factor.terms, block.batch), bulk(factor)
        weight = _ScaledWeight(factor, gemm.a.kind in HALVES or gemm.arithmetic is Arithmetic.BFLOAT16)
        together = min(TOGETHER, k.processor.blocking.registers // 2 // len(self.rows))
        stride = k.number(access.columns[0].stride) if access else 1
        step_bytes = stride * ITEM_BYTES[access.dtype if access else "float32"]
        span = math.gcd(weight.run, min(max(CACHE_LINE // step_bytes, k.lanes), MOST_VECTORS * k.lanes))
        whole = gemm.k // span * span
        for column in k.range(0, block.width, together):
            rows = [source.row(block.first + k.min(column + i, block.width - 1)) for i in range(together)]
            totals = [[k.variable(no_sums(k, self.word)) for _ in self.rows] for _ in rows]
            for start, stop, length in ((0, whole, span), (whole, gemm.k, gemm.k - whole)):
                for step in k.range(start, stop, span):
                    if access:  # the rows that follow are one run, as a rule
                        run = rows[0].tiles[access].strided(together)
                        following = run[k.number(access.rows[-1].stride) + step * stride]
                        following.prefetch(together * length * stride, AHEAD)
                    for row, own in zip(rows, totals, strict=True):
                        self.add_span(weight, row, step, length, own)
            for i, own in enumerate(totals):
                for j, total in enumerate(own):
                    sums[j, column + i].store(vectors.folded(k, total.value, operator.add))

    def add_span(
        self, weight: _ScaledWeight, row: FormulaRow, step: Int, length: int, totals: list[Variable]
    ) -> None:
        """`length` steps of one column of the weight, all within one run."""
        k, head = self.k, row.at(step)
        found = [total.value if weight.scale is None else k.floats(-0.0) for total in totals]
        for offset in range(0, length, k.lanes):
            ragged = length - offset if length - offset < k.lanes else None
            vector = row.at(step + offset, ragged)
            for number in (number for number, varies in enumerate(weight.varies) if not varies):
                vector.known[number] = functools.partial(head.__getitem__, number)
            values = vector[weight.inner]
            if ragged:  # a formula may make anything of the lanes past the end
                values = k.select(k.first_lanes(ragged, k.lanes), values, 0)
            factors = [self.a[i, step + offset].read(ragged) for i in self.rows]
            found = [multiply_add(k, self.word, x, values, y) for x, y in zip(factors, found, strict=True)]
        for total, part in zip(totals, found, strict=True):
            total.value = part if weight.scale is None else k.fma(part, head[weight.scale], total.value)

    def clear(self, block: ColumnBlock, sums: Tile) -> None:
        for row in self.rows:
            sums[row].fill(block.width)

    def add_scaled_rows(self, weight: Factor, block: ColumnBlock, sums: Tile, most: int) -> None:
        """For a weight whose memory runs along N. `most` of its rows are added up in registers."""
        k, source, whole = self.k, Matrix(self.k, weight.terms, block.batch), self.stage.k // most * most
        self.clear(block, sums)
        for start, stop, together in ((0, whole, most), (whole, self.stage.k, 1)):
            for step in k.range(start, stop, together):
                readers = [source.row(step + i).reader(block.first) for i in range(together)]
                factors = [[self.a[row, step + i].broadcast() for i in range(together)] for row in self.rows]
                for column, ragged in vectors.runs(k, weight.columns, block.width):
                    values = [read(column, ragged) for read in readers]
                    for row, own in enumerate(factors):
                        total = own[0] * values[0]
                        for factor, value in zip(own[1:], values[1:], strict=True):
                            total = k.fma(factor, value, total)
                        sums[row, column].add(total)


class RepeatedGemv(Writer[Gemm]):
    """Several times that many rows, of a weight that costs more to pack than to read again from the cache."""

    def set_up(self) -> None:
        few = replace(self.stage, rows=replace(self.stage.rows, count=GEMV_ROWS))
        self.few = Gemv(self.k, few, self.schedule)
        self.width = 2 * math.lcm(DOT_BLOCK, *(int4.block for int4 in self.few.packed))

    def task_count(self, workers: Val) -> Int:
        return self.k.number(self.stage.batches.count) * block_count(self.stage, self.width)

    def task(self, number: Val) -> None:
        k, blocks, rows = self.k, block_count(self.stage, self.width), self.row_count()
        batch = k.index(k.index_in(self.stage.batches, number // blocks))
        for row in k.range(0, rows, GEMV_ROWS):
            self.few.copy_rows(batch, top := k.min(row, rows - GEMV_ROWS))
            for block in column_block(k, self.stage, batch, number % blocks, self.width):
                self.few.multiply(block, top)
