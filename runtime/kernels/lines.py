"""Norms, softmax, and any other chain of elementwise operations and reductions along a line.

A line is passed over once for each level of reductions, while it stays in the first-level cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch_disc.kernel_specs import REDUCTIONS, Access, Apply, Lines, Reduce, Term
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, Int, Val, ceil_div, round_up
from torch_disc.runtime.kernels.formulas import OPERATIONS, Batch, Line, Vector
from torch_disc.runtime.kernels.kernel import Kernel

RUN = 64  # vectors that are summed from zero, which bounds the error of a long line
TASK_ELEMENTS = 4096


def _operands(term: Term) -> tuple[int, ...]:
    return term.operands if isinstance(term, Apply) else ()


def write_lines(k: Kernel, description: Lines) -> None:
    count, together = k.number(description.lines.count), ceil_div(TASK_ELEMENTS, description.columns)
    formula = Batch(k, description.formula.terms, 0, description.formula.stores)
    for task in k.tasks(ceil_div(count, together)):
        for number in k.range(task * together, k.min((task + 1) * together, count)):
            _Passes(k, formula.line(k.place(description.lines, number)), description.columns).write()


class _Passes:
    def __init__(self, k: Kernel, line: Line, columns: int) -> None:
        self.k, self.line, self.columns, self.terms = k, line, columns, line.terms
        self.level: list[int] = []  # how many reductions lie on the way to each term
        self.varies: list[bool] = []  # along the line
        for term in self.terms:
            operands = _operands(term)
            self.level.append(max((self.level[i] for i in operands), default=0) + isinstance(term, Reduce))
            is_read = isinstance(term, Access) and any(digit.stride for digit in term.columns)
            self.varies.append(is_read or (type(term) is Apply and any(self.varies[i] for i in operands)))
        self.scalars: dict[int, Val] = {}  # the terms that do not vary
        self.kept: dict[int, Val] = {}  # where an earlier pass left a term that a later one needs

    def write(self) -> None:
        for level in range(max(self.level) + 1):
            once = self.vector(0, 1, 1)
            for i in (i for i, at in enumerate(self.level) if at == level and not self.varies[i]):
                self.scalars[i] = self.k.lane(once[i], 0)
            once.store([s for s in self.line.stores if not s.access.columns and self.level[s.term] == level])
            self.one_pass(level)

    def vector(self, column: Int, count: int | None, lanes: int) -> Vector:
        k, vector = self.k, self.line.at(column, count, lanes)
        vector.known.update({i: functools.partial(k.splat, x, lanes) for i, x in self.scalars.items()})
        for i, at in self.kept.items():
            vector.known[i] = functools.partial(lambda at: k.load(at + column * 4, FLOAT, lanes), at)
        return vector

    def one_pass(self, level: int) -> None:
        k, terms = self.k, self.terms
        own = [i for i, at in enumerate(self.level) if at == level and self.varies[i]]
        stores = [s for s in self.line.stores if s.access.columns and self.level[s.term] == level]
        reductions = {
            i: t for i, t in enumerate(terms) if isinstance(t, Reduce) and self.level[i] == level + 1
        }
        later = {
            i
            for j, t in enumerate(terms)
            if self.level[j] > level and j not in reductions
            for i in _operands(t)
        }
        lanes = self.lanes(len(own))
        size = 4 * round_up(self.columns, 4 * k.lanes)
        keep = {
            i: k.scratch(size) for i in own if i in later and self.is_costly(i) and size <= k.free_scratch
        }
        totals = {i: k.variable(k.floats(REDUCTIONS[term.op], lanes)) for i, term in reductions.items()}
        if not (stores or totals or keep):
            return
        is_long = self.columns > RUN * lanes
        earlier = {i: k.variable(totals[i].value) for i, t in reductions.items() if t.op == "add" and is_long}
        for column, ragged in vectors.runs(k, self.columns, self.columns, lanes):
            vector = self.vector(column, ragged, lanes)
            for i, term in reductions.items():
                value = vector[term.operands[0]]
                if ragged:
                    value = k.select(k.first_lanes(ragged, lanes), value, REDUCTIONS[term.op])
                totals[i].value = self.combination(term)(totals[i].value, value)
            for i, at in keep.items():
                k.store(at + column * 4, vector[i])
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
