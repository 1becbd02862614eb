"""The stages that mostly move memory."""

from __future__ import annotations

from torch_disc.kernel_ir.blocking import ceil_div
from torch_disc.kernel_ir.stages import Concatenation, RowSwap, Scatter, Transposition
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import OPERATIONS, EpilogueWriter, Matrix
from torch_disc.runtime.kernels.stages.writer import Writer, tasks_wanted
from torch_disc.runtime.kernels.tiles import skewed

SCATTER_TASKS_PER_WORKER = 2  # few, since each reads every position


class TranspositionWriter(Writer[Transposition]):
    """In blocks whose reads and writes both take whole cache lines."""

    def set_up(self) -> None:
        assert isinstance(self.schedule.mc, int)
        self.mc, self.nc = self.schedule.mc, self.schedule.nc
        self.down, self.across = (
            ceil_div(self.stage.source.columns, self.mc),
            ceil_div(self.stage.branch.n, self.nc),
        )
        self.block = self.k.scratch(self.mc, skewed(self.nc))

    def task_count(self, workers: Val) -> Int:
        return self.k.number(self.stage.batches) * (self.down * self.across)

    def task(self, number: Val) -> None:
        k, d, batch = self.k, self.stage, number // (self.down * self.across)
        top, first = number // self.across % self.down * self.mc, number % self.across * self.nc
        source, epilogue = Matrix(k, d.source.terms, batch), EpilogueWriter(k, d.branch, batch)
        height, width = k.min(self.mc, d.source.columns - top), k.min(self.nc, d.branch.n - first)
        for column in k.range(0, width, k.lanes):
            rows = [source.row(k.min(first + column + i, d.branch.n - 1)).reader(top) for i in range(k.lanes)]
            vectors.copy_transposed(k, rows, self.block[:, column:], d.source.columns, height)
        for row in k.range(0, height):
            epilogue(top + row, first, width, [self.block[row]])


class ConcatenationWriter(Writer[Concatenation]):
    def set_up(self) -> None:
        self.row = self.k.scratch(self.stage.branch.n + self.k.lanes)

    def compute_rows(self, top: Val, end: Val) -> None:
        k, d = self.k, self.stage
        sources, epilogue = [Matrix(k, part.terms) for part in d.parts], EpilogueWriter(k, d.branch)
        for number in k.range(top, end):
            row, first = k.index_in(d.rows, number), 0
            for part, source in zip(d.parts, sources, strict=True):  # each overwrites the last one's excess
                vectors.copy(k, source.row(row).reader(), self.row[first:], part.columns)
                first += part.columns
            epilogue(row, 0, d.branch.n, [self.row])


class ScatterWriter(Writer[Scatter]):
    """A task owns a range of the result's rows, and picks out the updates for those.

    So no two write to one row, and each row takes its updates in their own order, as in eager.
    """

    def task_count(self, workers: Val) -> Int:
        self.shares = tasks_wanted(self.k, workers, SCATTER_TASKS_PER_WORKER)
        return self.shares

    def task(self, number: Val) -> None:
        k, d, kc, count = self.k, self.stage, self.schedule.kc, self.k.number(self.stage.count)
        start, updates = Matrix(k, d.start), Matrix(k, d.updates)
        positions, result, picked = k.flat(d.positions), k.tile(d.result)[0], k.scratch(kc, dtype="int64")
        top, end = (k.number(d.length) * (number + i) // self.shares for i in (0, 1))
        for row in k.range(top, end):
            read, target = start.row(row).reader(), result[row]
            for column, ragged in vectors.runs(k, d.columns):
                target[column].write(read(column, ragged), ragged)
        for first in k.range(0, count, kc):
            found = k.variable(0)
            for update in k.range(first, k.min(first + kc, count)):  # with no branch to mispredict
                picked[found.value].store(update)
                row = positions[update].index()
                found.value += k.select((row >= top) & (row < end), 1, 0)
            for i in k.range(0, found.value):
                update = picked[i].load()
                read, target = updates.row(update).reader(), result[positions[update].index()]
                for column, ragged in vectors.runs(k, d.columns):
                    merged = OPERATIONS[d.op](k, target[column].read(ragged), read(column, ragged))
                    target[column].write(merged, ragged)


class RowSwapWriter(Writer[RowSwap]):
    def task_count(self, workers: Val) -> Int:
        return self.k.number(self.stage.planes)

    def task(self, number: Val) -> None:
        k, d = self.k, self.stage
        for rows in filter(None, (d.old, d.new)):  # every read comes first, since a position may recur
            for i in k.range(0, k.number(d.count)):
                position = k.flat(d.positions)[i].load()
                with k.when((position >= 0) & (position < k.number(d.length))):
                    inside, outside = k.tile(d.table)[number, position], k.tile(rows)[number, i]
                    target, source = (inside, outside) if rows is d.new else (outside, inside)
                    target.copy_from(source, k.number(d.row_bytes))
