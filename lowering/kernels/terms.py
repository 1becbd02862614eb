"""Writes elementwise operations as the terms of a kernel's formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from torch_disc.kernel_ir.expressions import OPERATIONS, Apply, Constant, Term
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.calls import Call, dtype_name
from torch_disc.lowering.kernels.views import Matrices, Move, is_widening, looked_up, source_of

Sizes: TypeAlias = tuple[int, int, int]  # of the batches, rows and columns
Draft: TypeAlias = Term | Matrices

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ON_TRUTHS = ("and", "or", "not")
_KEEP_VALUES = ("abs", "maximum", "minimum", "negate", "select")
_COPIES = ("reshape", "optimization_barrier")
# ATen's cast of a float to int8 goes through an int32, which a formula holds as its bits.
_QUANTIZING: dict[str, list[tuple[torch.dtype, ...]]] = {
    "convert": [(torch.float32, torch.int32), (torch.int32, torch.int8)],
    "select": [(torch.bool, *[torch.int32] * 3)],
}


def is_elementwise(op: Operation) -> bool:
    """Whether a formula can hold it."""
    if len(op.results) != 1 or op.nested:
        return False
    dtypes = [x.dtype for x in (*op.operands, *op.results)]
    if op.name in _ON_TRUTHS:
        return dtypes[0] == torch.bool
    if tuple(dtypes) in _QUANTIZING.get(op.name, ()):
        return True
    if op.name in (*_COPIES, "convert"):
        return is_widening(op) or (dtypes[0] in (*FLOATS, torch.bool) and dtypes[1] in (*FLOATS, dtypes[0]))
    return (op.name in OPERATIONS or op.name == "compare") and dtypes[op.name == "select"] in FLOATS


def concatenated(op: Operation) -> tuple[list[Tensor], int] | None:
    """The parts of its result, and their axis. bfloat16 is concatenated as its bits."""
    joining, parts = op, op.operands
    if op.name == "bitcast_convert" and parts[0].producer:
        joining = parts[0].producer
        parts = [
            x.producer.operands[0] for x in joining.operands if x.producer and x.producer.name == op.name
        ]
    if joining.name != "concatenate" or len(parts) != len(joining.operands):
        return None
    is_alike = all(x.dtype == op.results[0].dtype for x in parts)
    return (list(parts), joining.attributes["dimension"]) if is_alike else None


def _halves_of(op: Operation) -> tuple[list[Tensor], int] | None:
    found = concatenated(op)
    return found if found and [x.shape for x in found[0]] == [found[0][0].shape] * 2 else None


def constant_of(tensor: Tensor) -> Constant | None:
    op = tensor.producer
    if op is None or op.name != "constant" or tensor.dtype not in (*FLOATS, torch.bool):
        return None
    elements = ir.DenseElementsAttr(op.attributes["value"])
    return Constant(repr(elements.get_splat_value().value)) if elements.is_splat else None


def _is_exact(number: float, dtype: torch.dtype) -> bool:
    return torch.tensor(number, dtype=dtype, device="cpu").item() == number


class Terms:
    """`inlines` says which producers are computed here. What any other made is loaded."""

    def __init__(self, inlines: Callable[[Operation], bool] = lambda _: False) -> None:
        self.drafts: list[Draft] = []
        self.given: dict[Tensor, int] = {}
        self.copies = 0  # moved tensors that XLA must store, since no vector runs through their source
        self.looks_up = False  # whether the kernel finds each row by itself, so that it can follow a gather
        self.recomputes = False  # whether it may compute a value again for each place that repeats it
        self.is_first_half: Tensor | None = None  # [True, False], with which it can join two halves
        self._inlines = inlines
        self._numbers: dict[Draft, int] = {}
        self._found: dict[object, int | None] = {}

    def add(self, draft: Draft) -> int:
        number = self._numbers.setdefault(draft, len(self.drafts))
        if number == len(self.drafts):
            self.drafts.append(draft)
        return number

    def of(self, tensor: Tensor, sizes: Sizes, moves: tuple[Move, ...] = ()) -> int | None:
        """The term for a tensor after `moves`. With no moves, there always is one."""
        # From the start of a chain of moves, so that `_find` never has to look back further than one.
        chain = [(tensor, moves)]
        while (step := chain[-1])[0] not in self.given and (step[0], sizes, step[1]) not in self._found:
            if step[0].recipe or (source := source_of(*step)) is None:
                break
            chain.append(source)
        for x, its_moves in reversed(chain):
            if x not in self.given and (key := (x, sizes, its_moves)) not in self._found:
                self._found[key] = self._find(x, sizes, its_moves)
        return self.given[tensor] if tensor in self.given else self._found[tensor, sizes, moves]

    def _find(self, tensor: Tensor, sizes: Sizes, moves: tuple[Move, ...]) -> int | None:
        if constant := constant_of(tensor):
            return self.add(constant)
        if tensor.recipe:
            return tensor.recipe(self, sizes, moves)
        op, found = tensor.producer, None
        if source := source_of(tensor, moves):
            found = self.of(source[0], sizes, source[1])
        elif op and is_elementwise(op) and self._may_compute(moves) and self._inlines(op):
            operands = [self.of(x, sizes, moves) for x in op.operands]
            found = None if None in operands else self.apply(op, [x for x in operands if x is not None])
        elif op and self.is_first_half and (halves := _halves_of(op)) and self._inlines(op):
            found = self._joined(self.is_first_half, *halves, sizes, moves)
        elif op and self.looks_up and (rows := looked_up(op, moves, sizes)):
            found = self.add(rows)
        if found is None and (memory := Matrices.of(tensor, moves, sizes)):
            self.copies += source is not None
            found = self.add(memory)
        return found

    def _may_compute(self, moves: Sequence[Move]) -> bool:
        return self.recomputes or not any(move.repeats for move in moves)

    def _joined(
        self, is_first: Tensor, halves: Sequence[Tensor], axis: int, sizes: Sizes, moves: tuple[Move, ...]
    ) -> int | None:
        """Each half is repeated over the whole, and one of the two is selected."""
        inner = math.prod(halves[0].shape[axis:])
        outer = halves[0].numel // inner
        twice = Move((outer, inner), ((0, 0, outer, 1), (None, 0, 2, 1), (1, 0, inner, 1)))
        spread = Move((2,), ((None, 0, outer, 1), (0, 0, 2, 1), (None, 0, inner, 1)))
        steps = (is_first, spread), *((x, twice) for x in halves)
        found = [self.of(x, sizes, (move, *moves)) for x, move in steps]
        return None if None in found else self.add(Apply("select", tuple(x for x in found if x is not None)))

    def apply(self, op: Operation, operands: Sequence[int]) -> int:
        dtype, name = op.results[0].dtype, op.name
        if name == "convert" and op.operands[0].dtype == torch.bool:
            return self.add(Apply("number", tuple(operands)))
        if name == "convert" and op.operands[0].dtype == torch.int32:
            return self.add(Apply("int8" if dtype == torch.int8 else "from_int32", tuple(operands)))
        if name == "convert" and dtype == torch.int32:
            return self.add(Apply("to_int32", tuple(operands)))
        if name in _COPIES or is_widening(op):
            return operands[0]
        if name == "compare":
            name = stablehlo.ComparisonDirectionAttr(op.attributes["comparison_direction"]).value
        exact = operands[0] if name == "convert" else self.add(Apply(name, tuple(operands)))
        if dtype not in FLOATS[1:] or self._holds(exact, dtype):
            return exact
        return self.add(Apply(dtype_name(dtype), (exact,)))

    def _holds(self, number: int, dtype: torch.dtype) -> bool:
        """Whether each of its values is one of that type's already, so that rounding would change none."""
        pending, seen = [number], {number}
        while pending:
            match self.drafts[pending.pop()]:
                case Apply(op, operands) if op in _KEEP_VALUES:
                    pending += (sources := set(operands[op == "select" :]) - seen)
                    seen |= sources
                case Apply(op) if op == dtype_name(dtype):
                    pass
                case Matrices(tensor) if tensor.dtype == dtype:
                    pass
                case Constant(text) if _is_exact(float(text), dtype):
                    pass
                case _:
                    return False
        return True

    def described(
        self, call: Call, wanted: Sequence[int], has_fixed_rows: bool = False
    ) -> tuple[tuple[Term, ...], list[int]]:
        """The terms that lead to `wanted`, each after its operands, and the new numbers of `wanted`."""
        terms: list[Term] = []
        numbers: dict[int, int] = {}

        def keep(old: int) -> int:
            if old not in numbers:
                draft = self.drafts[old]
                if isinstance(draft, Matrices):
                    draft = call.read(draft, has_fixed_rows)
                elif isinstance(draft, Apply):
                    draft = type(draft)(draft.op, tuple(map(keep, draft.operands)))
                numbers[old] = len(terms)
                terms.append(draft)
            return numbers[old]

        kept = list(map(keep, wanted))
        return tuple(terms), kept
