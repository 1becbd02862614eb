"""Reductions over leading axes, as for a bias's gradient. Lines are read whole, in the order of memory."""

from __future__ import annotations

from collections.abc import Iterator

from torch_disc.kernel_specs import REDUCTIONS, Reduce
from torch_disc.kernel_specs.training import Columns
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, Int, Val, ceil_div
from torch_disc.runtime.kernels.formulas import OPERATIONS, Batch
from torch_disc.runtime.kernels.kernel import Kernel

BLOCK = 512  # columns of a task, whose totals stay in the first-level cache


class _Totals:
    def __init__(self, k: Kernel, op: str) -> None:
        self.k, self.op, self.start = k, op, k.scratch(4 * BLOCK)

    def __getitem__(self, column: Int) -> Val:
        return self.k.load(self.start + 4 * column, FLOAT, self.k.lanes)

    def clear(self, column: Int) -> None:
        self.k.store(self.start + 4 * column, self.k.floats(REDUCTIONS[self.op]))

    def take(self, column: Int, x: Val) -> None:
        self.k.store(self.start + 4 * column, OPERATIONS[self.op](self.k, self[column], x))


def write_columns(k: Kernel, d: Columns) -> None:
    terms, stores = d.formula.terms, d.formula.stores
    reductions = {i: term for i, term in enumerate(terms) if isinstance(term, Reduce)}
    of_run, of_part = ({i: _Totals(k, term.op) for i, term in reductions.items()} for _ in range(2))
    lines, size, run = map(k.number, (d.lines, d.part, d.run))
    parts, blocks = ceil_div(lines, size), ceil_div(d.columns, BLOCK)

    def columns(first: Int) -> Iterator[tuple[Int, int | None]]:
        count = d.columns if blocks == 1 else k.min(BLOCK, d.columns - first)
        return vectors.runs(k, count, d.columns, k.lanes)

    for task in k.tasks(k.number(d.batches) * parts * blocks):
        first, part = task % blocks * BLOCK, task // blocks % parts
        batch, end = Batch(k, terms, task // blocks // parts, stores), k.min((part + 1) * size, lines)
        for column, _ in columns(first):
            for totals in (*of_run.values(), *of_part.values()):
                totals.clear(column)
        for top in k.range(part * size, end, run):
            for line in map(batch.line, k.range(top, k.min(top + run, end))):
                for column, ragged in columns(first):
                    vector = line.at(first + column, ragged)
                    for i, term in reductions.items():
                        of_run[i].take(column, vector[term.operands[0]])
            for column, _ in columns(first):
                for i in reductions:
                    of_part[i].take(column, of_run[i][column])
                    of_run[i].clear(column)
        for column, ragged in columns(first):
            for store in stores:
                target = batch.line(part).starts[store.access] + 4 * (first + column)
                k.store(target, of_part[store.term][column], ragged)
