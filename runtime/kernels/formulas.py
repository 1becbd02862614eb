"""Computes a description's terms, a vector at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from torch_disc.kernel_specs import ITEM_BYTES, Access, Apply, Computed, Constant, Reduce, Store, Term
from torch_disc.runtime.kernels import elementary, vectors
from torch_disc.runtime.kernels.code import BOOL, FLOAT, WORD, Code, Int, Val
from torch_disc.runtime.kernels.int4 import Int4
from torch_disc.runtime.kernels.kernel import Kernel


def _plain(function: Callable[..., Val]) -> Callable[..., Val]:
    return lambda _, *operands: function(*operands)


def _comparison(direction: str) -> Callable[..., Val]:
    return lambda k, x, y: k.compare(direction, x, y)


def _extreme(choose: Callable[[Code, Val, Val], Val]) -> Callable[..., Val]:
    """NaN wins. Against a constant, as in a ReLU, LLVM drops the test for it."""

    def extreme(k: Code, x: Val, y: Val) -> Val:
        return k.select(y.ne(y), y, choose(k, y, x))

    return extreme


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
    "rsqrt": lambda k, x: 1 / k.intrinsic("sqrt", x),
    "exponential": elementary.exp,
    "log": elementary.log,
    "logistic": elementary.logistic,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "from_int32": lambda k, x: k.cast(k.bits(x, WORD), FLOAT),
    "number": lambda k, x: k.select(x, k.floats(1, x.lanes), 0),
    **{dtype: functools.partial(vectors.rounded, dtype=dtype) for dtype in ("bfloat16", "float16")},
    **{direction: _comparison(direction) for direction in ("EQ", "NE", "LT", "LE", "GT", "GE")},
}


class Batch:
    """Terms, with the place of one batch in each of their buffers."""

    def __init__(self, k: Kernel, terms: Sequence[Term], batch: Int, stores: Sequence[Store] = ()) -> None:
        self.k, self.terms, self.stores = k, terms, stores
        accesses = [term for term in terms if isinstance(term, Access)] + [store.access for store in stores]
        self.starts = {access: k.start_of(access, batch) for access in accesses}

    def line(self, number: Int) -> Line:
        return Line(self, {access: self.k.line_of(access, at, number) for access, at in self.starts.items()})


class Line:
    def __init__(self, batch: Batch, starts: Mapping[Access, Val]) -> None:
        self.k, self.terms, self.stores, self.starts = batch.k, batch.terms, batch.stores, starts

    def at(self, column: Int, count: Int | None = None, lanes: int | None = None) -> Vector:
        return Vector(self, column, count, lanes or self.k.lanes)

    def read(self, column: Int, count: Int | None = None) -> Val:
        """The last term."""
        return self.at(column, count)[len(self.terms) - 1]


class Vector:
    """The terms' values in some columns of a line, by number. Each is computed when it is first wanted."""

    def __init__(self, line: Line, column: Int, count: Int | None, lanes: int) -> None:
        self.k, self.line, self.column, self.count, self.lanes = line.k, line, column, count, lanes
        self.known: dict[int, Callable[[], Val]] = {}  # terms that the kernel has a better way to get
        self.computed: Sequence[Val] = ()
        self._values: dict[int, Val] = {}

    def __getitem__(self, number: int) -> Val:
        pending = [number]  # a chain may be longer than Python's stack is deep
        while pending:
            term, known = self.line.terms[pending[-1]], self.known.get(pending[-1])
            operands = term.operands if isinstance(term, Apply) and not known else ()
            if missing := [operand for operand in operands if operand not in self._values]:
                pending.append(missing[0])
            elif (ready := pending.pop()) not in self._values:
                self._values[ready] = known() if known else self._evaluate(term)
        return self._values[number]

    def _evaluate(self, term: Term) -> Val:
        k = self.k
        if isinstance(term, Constant):
            is_truth = term.text in ("True", "False")
            return (
                k.constant(term.text == "True", BOOL, self.lanes)
                if is_truth
                else k.floats(float(term.text), self.lanes)
            )
        if isinstance(term, Computed):
            return self.computed[term.index]
        if isinstance(term, Access):
            if term.columns and term.columns[-1].stride:
                return vectors.read(k, self._address(term), term.dtype, self.lanes, self.count)
            return k.splat(vectors.read(k, self._address(term), term.dtype, 0), self.lanes)
        assert not isinstance(term, Reduce), "the kernel provides its reductions"
        if term.op == "int4" and (int4 := Int4.of(self.line.terms)):
            codes, scales = self._address(int4.codes), self._address(int4.scales)
            return int4.read(k, codes, scales, self.column, self.lanes)
        return OPERATIONS[term.op](k, *(self[operand] for operand in term.operands))

    def _address(self, access: Access) -> Val:
        return (
            self.line.starts[access] + self.k.offset(access.columns, self.column) * ITEM_BYTES[access.dtype]
        )

    def store(self, stores: Sequence[Store]) -> None:
        for access, value in [(store.access, self[store.term]) for store in stores]:
            vectors.write(
                self.k, self._address(access), access.dtype, value, self.count if access.columns else 1
            )
