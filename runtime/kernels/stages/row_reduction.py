"""Norms, softmax, and any other chain of elementwise operations and reductions along a row.

A row is passed over once for each level of reductions, while it stays in the first-level cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.blocking import round_up
from torch_disc.kernel_ir.expressions import REDUCTIONS, Apply, Reduce, operands_of
from torch_disc.kernel_ir.stages import RowReduction
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import OPERATIONS, FormulaRow, Matrix, Vector
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile

RUN = 64  # vectors that are summed from zero, which bounds the error of a long row


class RowReductionWriter(Writer[RowReduction]):
    def compute_rows(self, top: Val, end: Val) -> None:
        k, d = self.k, self.stage
        formula = Matrix(k, d.formula.terms, 0, d.formula.stores)
        for number in k.range(top, end):
            _Passes(k, formula.row(k.index_in(d.rows, number)), d.columns).write()


class _Passes:
    def __init__(self, k: Kernel, row: FormulaRow, columns: int) -> None:
        self.k, self.row, self.columns, self.terms = k, row, columns, row.terms
        self.level: list[int] = []  # how many reductions lie on the way to each term
        self.varies: list[bool] = []  # along the row
        for term in self.terms:
            operands = operands_of(term)
            self.level.append(max((self.level[i] for i in operands), default=0) + isinstance(term, Reduce))
            is_read = isinstance(term, Access) and any(mode.stride for mode in term.columns)
            self.varies.append(is_read or (type(term) is Apply and any(self.varies[i] for i in operands)))
        self.scalars: dict[int, Val] = {}  # the terms that do not vary
        self.kept: dict[int, Tile] = {}  # where an earlier pass left a term that a later one needs

    def write(self) -> None:
        for level in range(max(self.level) + 1):
            once = self.vector(0, 1, 1)
            for i in (i for i, at in enumerate(self.level) if at == level and not self.varies[i]):
                self.scalars[i] = self.k.lane(once[i], 0)
            once.store([s for s in self.row.stores if not s.access.columns and self.level[s.term] == level])
            self.one_pass(level)

    def vector(self, column: Int, count: int | None, lanes: int) -> Vector:
        k, vector = self.k, self.row.at(column, count, lanes)
        vector.known.update({i: functools.partial(k.splat, x, lanes) for i, x in self.scalars.items()})
        for i, at in self.kept.items():
            vector.known[i] = functools.partial(lambda at: at[column].read(lanes=lanes), at)
        return vector

    def one_pass(self, level: int) -> None:
        k, terms = self.k, self.terms
        own = [i for i, at in enumerate(self.level) if at == level and self.varies[i]]
        stores = [s for s in self.row.stores if s.access.columns and self.level[s.term] == level]
        reductions = {
            i: t for i, t in enumerate(terms) if isinstance(t, Reduce) and self.level[i] == level + 1
        }
        later = {
            i
            for j, t in enumerate(terms)
            if self.level[j] > level and j not in reductions
            for i in operands_of(t)
        }
        lanes = self.lanes(len(own))
        size = round_up(self.columns, 4 * k.lanes)
        keep = {i: k.scratch(size) for i in own if i in later and self.is_costly(i) and k.has_scratch(size)}
        totals = {i: k.variable(k.floats(REDUCTIONS[term.op], lanes)) for i, term in reductions.items()}
        if not (stores or totals or keep):
            return
        is_long = self.columns > RUN * lanes
        earlier = {i: k.variable(totals[i].value) for i, t in reductions.items() if t.op == "add" and is_long}
        for column, ragged in vectors.runs(k, self.columns, lanes=lanes):
            vector = self.vector(column, ragged, lanes)
            if level == 1:  # the row is in the cache by now
                vector.prefetch_next_row()
            for i, term in reductions.items():
                value = vector[term.operands[0]]
                if ragged:
                    value = k.select(k.first_lanes(ragged, lanes), value, REDUCTIONS[term.op])
                totals[i].value = self.combination(term)(totals[i].value, value)
            for i, at in keep.items():
                at[column].write(vector[i])
            vector.store(stores)
            if earlier and not ragged:
                with k.when((k.index(column + lanes) % (RUN * lanes)).eq(0)):
                    for i, runs in earlier.items():
                        runs.value, totals[i].value = runs.value + totals[i].value, k.floats(0, lanes)
        for i, runs in earlier.items():
            totals[i].value += runs.value
        self.kept.update(keep)
        self.scalars.update(
            {i: vectors.folded(k, totals[i].value, self.combination(t)) for i, t in reductions.items()}
        )

    def combination(self, term: Reduce) -> Callable[[Val, Val], Val]:
        return functools.partial(OPERATIONS[term.op], self.k)

    def is_costly(self, number: int) -> bool:
        """Whether a float is better stored than computed again."""
        term = self.terms[number]
        if not isinstance(term, Apply) or term.op.isupper() or term.op in ("and", "or", "not"):
            return False
        return term.op != "select" or self.is_float(term.operands[1])

    def is_float(self, number: int) -> bool:
        term = self.terms[number]
        return self.is_costly(number) or isinstance(term, Reduce) or getattr(term, "dtype", "bool") != "bool"

    def lanes(self, work: int) -> int:
        """Several registers wide, so that a short chain does not wait for its own last result."""
        lanes = self.k.lanes * (4 if work <= 6 else 2 if work <= 24 else 1)
        runs = [
            self.k.number(t.columns[-1].size)
            for t in self.terms
            if isinstance(t, Access) and len(t.columns) > 1
        ]
        while lanes > self.k.lanes and (lanes > self.columns or any(size % lanes for size in runs)):
            lanes //= 2
        return lanes
