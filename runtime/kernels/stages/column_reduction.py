"""Reductions over leading axes, as for a bias's gradient. Rows are read whole, in the order of memory."""

from __future__ import annotations

from collections.abc import Iterator

from torch_disc.kernel_ir.blocking import ceil_div
from torch_disc.kernel_ir.expressions import REDUCTIONS, Reduce
from torch_disc.kernel_ir.stages import ColumnReduction
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import OPERATIONS, Matrix
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile


class ColumnReductionWriter(Writer[ColumnReduction]):
    """A task has `nc` columns, whose totals stay in the first-level cache."""

    def set_up(self) -> None:
        terms, nc = self.stage.formula.terms, self.schedule.nc
        self.reductions = {i: term for i, term in enumerate(terms) if isinstance(term, Reduce)}
        self.of_run, self.of_part = ({i: self.k.scratch(nc) for i in self.reductions} for _ in range(2))
        self.blocks = ceil_div(self.stage.columns, nc)

    def task_count(self, workers: Val) -> Int:
        return self.k.number(self.stage.batches) * self.blocks

    def task(self, number: Val) -> None:
        k, d, run = self.k, self.stage, self.k.number(self.stage.run)
        matrix = Matrix(k, d.formula.terms, number // self.blocks, d.formula.stores)
        first, (start, end) = number % self.blocks * self.schedule.nc, k.part_of(k.number(d.length))
        width = d.columns if self.blocks == 1 else k.min(self.schedule.nc, d.columns - first)

        def columns() -> Iterator[tuple[Int, int | None]]:
            return vectors.runs(k, d.columns, width)

        def take(totals: Tile, term: Reduce, x: Val) -> None:
            totals.write(OPERATIONS[term.op](k, totals.read(), x))

        for i, term in self.reductions.items():
            self.of_run[i].fill(width, REDUCTIONS[term.op])
            self.of_part[i].fill(width, REDUCTIONS[term.op])
        for top in k.range(start, end, run):
            for row in map(matrix.row, k.range(top, k.min(top + run, end))):
                for column, ragged in columns():
                    vector = row.at(first + column, ragged)
                    vector.prefetch_next_row()
                    for i, term in self.reductions.items():
                        take(self.of_run[i][column], term, vector[term.operands[0]])
            for column, _ in columns():
                for i, term in self.reductions.items():
                    take(self.of_part[i][column], term, self.of_run[i][column].read())
                    self.of_run[i][column].write(k.floats(REDUCTIONS[term.op]))
        for column, ragged in columns():
            for store in d.formula.stores:
                matrix.tiles[store.access][0, first + column].write(
                    self.of_part[store.term][column].read(), ragged
                )
