"""Computes a formula's terms, a vector at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from torch_disc.kernel_ir.accesses import BFLOAT16_PAIR, DENSE, Access
from torch_disc.kernel_ir.expressions import HALVES, Accumulator, Constant, Reduce, Store, Term, operands_of
from torch_disc.kernel_ir.stages import Branch, Factor
from torch_disc.runtime.kernels import amx, elementary, vectors
from torch_disc.runtime.kernels.code import BOOL, BYTE, FLOAT, WORD, Code, Int, Val
from torch_disc.runtime.kernels.int4 import Int4
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.tiles import Tile

UNROLLED_TERMS = 64  # of an epilogue's loop. A short one would spend half its instructions on counting.


def _plain(function: Callable[..., Val]) -> Callable[..., Val]:
    return lambda _, *operands: function(*operands)


def _comparison(direction: str) -> Callable[..., Val]:
    return lambda k, x, y: k.compare(direction, x, y)


def _extreme(choose: Callable[[Code, Val, Val], Val]) -> Callable[..., Val]:
    """NaN wins. Against a constant, as in a ReLU, LLVM drops the test for it."""

    def extreme(k: Code, x: Val, y: Val) -> Val:
        return k.select(y.ne(y), y, choose(k, y, x))

    return extreme


def _to_int32(k: Code, x: Val) -> Val:
    """XLA saturates, and takes NaN to 0. LLVM's cast is undefined for both."""
    whole = k.select(x <= -(2.0**31), -(2**31), k.select(x.eq(x), k.cast(x, WORD), 0))
    return k.bits(k.select(x >= 2.0**31, 2**31 - 1, whole), FLOAT)


OPERATIONS: dict[str, Callable[..., Val]] = {
    "add": _plain(operator.add),
    "subtract": _plain(operator.sub),
    "multiply": _plain(operator.mul),
    "divide": _plain(operator.truediv),
    "negate": _plain(operator.neg),
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "not": _plain(operator.invert),
    "select": Code.select,
    "maximum": _extreme(Code.max),
    "minimum": _extreme(Code.min),
    "abs": lambda k, x: k.intrinsic("fabs", x),
    "sqrt": lambda k, x: k.intrinsic("sqrt", x),
    "ceil": lambda k, x: k.intrinsic("ceil", x),
    "floor": lambda k, x: k.intrinsic("floor", x),
    "round_nearest_even": lambda k, x: k.intrinsic("roundeven", x),
    "rsqrt": lambda k, x: 1 / k.intrinsic("sqrt", x),
    "exponential": elementary.exp,
    "log": elementary.log,
    "log_plus_one": elementary.log1p,
    "logistic": elementary.logistic,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "from_int32": lambda k, x: k.cast(k.bits(x, WORD), FLOAT),
    "to_int32": _to_int32,
    "int8": lambda k, x: k.cast(k.cast(k.cast(k.bits(x, WORD), BYTE), WORD), FLOAT),
    "number": lambda k, x: k.select(x, k.floats(1, x.lanes), 0),
    **{dtype: functools.partial(vectors.rounded, dtype=dtype) for dtype in HALVES},
    **{direction: _comparison(direction) for direction in ("EQ", "NE", "LT", "LE", "GT", "GE")},
}


def constant(k: Code, term: Constant, lanes: int) -> Val:
    if term.text in ("True", "False"):
        return k.constant(term.text == "True", BOOL, lanes)
    return k.floats(float(term.text), lanes)


class Matrix:
    """Terms, with one batch of each of their buffers."""

    def __init__(
        self, k: Kernel, terms: Sequence[Term], batch: Int = 0, stores: Sequence[Store] = ()
    ) -> None:
        self.k, self.terms, self.stores = k, terms, stores
        accesses = [term for term in terms if isinstance(term, Access)] + [store.access for store in stores]
        self.tiles = {access: k.tile(access)[batch] for access in accesses}

    def row(self, index: Int) -> FormulaRow:
        return FormulaRow(self, {access: tile[index] for access, tile in self.tiles.items()})


class FormulaRow:
    def __init__(self, matrix: Matrix, tiles: Mapping[Access, Tile]) -> None:
        self.k, self.terms, self.stores, self.tiles = matrix.k, matrix.terms, matrix.stores, tiles

    def at(self, column: Int, count: Int | None = None, lanes: int | None = None) -> Vector:
        return Vector(self, column, count, lanes or self.k.lanes)

    def reader(self, first: Int = 0, lanes: int | None = None) -> vectors.Read:
        """Of the last term, from that column on."""
        return lambda column, ragged: self.at(first + column, ragged, lanes)[len(self.terms) - 1]

    def words(self, factor: Factor, column: Int, ragged: int | None, dtype: str = "bfloat16") -> Val:
        """One step of a matrix unit, from a row of that factor."""
        if access := factor.stored_as(dtype):
            return amx.stored_words(self.tiles[access][column], ragged)
        return amx.computed_words(self.k, self.reader(), column, ragged)


class Vector:
    """The terms' values in some columns of a row, by number. Each is computed when it is first wanted."""

    def __init__(self, row: FormulaRow, column: Int, count: Int | None, lanes: int) -> None:
        self.k, self.row, self.column, self.count, self.lanes = row.k, row, column, count, lanes
        self.known: dict[int, Callable[[], Val]] = {}  # terms that the stage has a better way to get
        self.accumulators: Sequence[Val] = ()
        self._values: dict[int, Val] = {}

    def __getitem__(self, number: int) -> Val:
        pending = [number]  # a chain may be longer than Python's stack is deep
        while pending:
            term, known = self.row.terms[pending[-1]], self.known.get(pending[-1])
            operands = () if known else operands_of(term)
            if missing := [operand for operand in operands if operand not in self._values]:
                pending.append(missing[0])
            elif (ready := pending.pop()) not in self._values:
                self._values[ready] = known() if known else self._evaluate(term)
        return self._values[number]

    def _evaluate(self, term: Term) -> Val:
        k, tiles = self.k, self.row.tiles
        if isinstance(term, Constant):
            return constant(k, term, self.lanes)
        if isinstance(term, Accumulator):
            return self.accumulators[term.index]
        if isinstance(term, Access):
            first = tiles[term][self.column]
            return (
                first.read(self.count, self.lanes)
                if term.varies_along_columns
                else first.broadcast(self.lanes)
            )
        assert not isinstance(term, Reduce), "the stage provides its reductions"
        if term.op == BFLOAT16_PAIR:  # of the term before it. A column is then a word.
            count = self.count if self.count is None else 2 * self.count
            assert not isinstance(count, Val)
            before = len(self.row.terms) - 2
            return amx.computed_words(k, lambda *at: self.row.at(*at)[before], 2 * self.column, count)
        if term.op == "int4" and (int4 := Int4.of(self.row.terms)):
            return int4.read(k, tiles[int4.codes], tiles[int4.scales], self.column, self.lanes)
        return OPERATIONS[term.op](k, *(self[operand] for operand in term.operands))

    def prefetch_next_row(self) -> None:
        """These columns of it. The processor's own prefetcher stops at each page, and between two passes."""
        for access, tile in self.row.tiles.items():
            is_plain = len(access.rows) == 1 and access.columns == DENSE and not access.gather
            if is_plain and not self.k.is_in_cache(access):
                row_bytes = self.k.number(access.rows[0].stride) * tile.item_bytes
                tile[self.column].prefetch(self.lanes, row_bytes)

    def store(self, stores: Sequence[Store]) -> None:
        for access, value in [(store.access, self[store.term]) for store in stores]:
            self.row.tiles[access][self.column].write(value, self.count if access.columns else 1)


class EpilogueWriter:
    def __init__(self, k: Kernel, branch: Branch, batch: Int = 0) -> None:
        self.k, self.n = k, branch.n
        self.formula = Matrix(k, branch.epilogue.terms, batch, branch.epilogue.stores)
        whole = branch.n // k.lanes
        fitting = range(1, max(min(4, whole, UNROLLED_TERMS // len(branch.epilogue.terms)), 1) + 1)
        self.unroll = min(fitting, key=lambda unroll: whole // unroll + whole % unroll)

    def streams(self, row: Int) -> list[Tile]:
        """Where it will read or write a row's own elements, outside the cache."""
        tiles = self.formula.row(row).tiles
        return [tiles[x] for x in tiles if x.rows and x.columns == DENSE and not self.k.is_in_cache(x)]

    def __call__(
        self, row: Int, first: Int, count: Int, sums: Sequence[Tile], excess: Val | None = None
    ) -> None:
        """Finish `count` columns of a row from `first`, given each weight's sums and their excess."""
        k, own = self.k, self.formula.row(row)
        for column, ragged in vectors.runs(k, self.n, count, unroll=self.unroll):
            vector = own.at(first + column, ragged)
            vector.accumulators = [each[column].read() for each in sums]
            if excess is not None:
                vector.accumulators = [k.bits(k.bits(x, WORD) - excess, FLOAT) for x in vector.accumulators]
            vector.store(own.stores)
