"""Grows the set of operations that one call of a kernel replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.stages import Stage
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.ir.shapes import Dim
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.terms import Sizes, Terms, is_elementwise
from torch_disc.lowering.kernels.views import Matrices, Move, is_widening, source_of

REACH = 96  # operations past the last member, in which another is looked for
MOST_MEMBERS, MOST_OPERANDS, MOST_RESULTS = 512, 40, 32  # a call has room for 128 buffers
LONGEST_INLINED = 48
COSTLY = {"exponential", "log", "log_plus_one", "logistic", "tanh", "erf", "divide", "sqrt", "rsqrt"}
_UNFUSED = {"custom_call", "optimization_barrier", "dot_general", "convolution", "scatter", "return"}

Finish = Callable[[Sequence[Value]], dict[Tensor, Value]]


def seed(name: str, operands: Sequence[Value], shape: Sequence[Dim], **attributes: Any) -> Value:
    """Stands for a stage's float32 result until `match`, which then knows what follows it."""
    b = operands[0].builder
    result = b.emit("custom_call", operands, torch.float32, shape)
    b.operations[-1].name = name
    b.operations[-1].attributes = attributes
    return result


class Group:
    def __init__(self, block: Block, seed: Operation) -> None:
        self.block, self.seed, self.call = block, seed, Call(block.b)
        self.members = {seed: None}  # an ordered set
        self._waiting: set[Operation] = set()  # others that read a member's result, directly or not
        self._stored: dict[object, int] = {}  # the call's result for each term
        self._results: dict[Tensor, int] = {}
        self._offered = 0  # producers that a formula was asked to take in
        self._inlined: list[Operation] = []
        self.is_full = False  # whether it stopped growing for lack of room

    def holds(self, x: Tensor) -> bool:
        return x.producer in self.members

    def grow(self, admits: Callable[[Operation], bool]) -> None:
        """Nothing is admitted that needs an outsider which itself needs a member."""
        operations = self.block.operations
        start = last = operations.index(self.seed)
        outside, stored = set(self.seed.operands), self.seed.results
        for position, op in enumerate(operations[start + 1 :], start + 1):
            if position > last + REACH:
                break
            self.is_full = (
                len(self.members) >= MOST_MEMBERS
                or len(outside) >= MOST_OPERANDS
                or len(stored) >= MOST_RESULTS
            )
            if any(x.producer in self._waiting for x in op.operands):
                self._waiting.add(op)
            elif not self.is_full and admits(op):
                self.members[op], last = None, position
                outside.update(x for x in op.operands if not self.holds(x) and not _is_constant(x))
                stored = list(filter(self.is_stored, (*stored, *op.results)))
            elif any(map(self.holds, op.operands)):
                self._waiting.add(op)
        self._trim()

    def _trim(self) -> None:
        """Leave out a last cheap step whose operands are stored anyway: its reader can take it."""
        for op in reversed(list(self.members)[1:]):
            if (
                op.name in COSTLY
                or op.name == "optimization_barrier"
                or not (is_elementwise(op) or Move.of(op))
            ):
                continue
            own = [x for x in op.operands if self.holds(x)]
            is_free = op.name in ("reshape", "broadcast_in_dim") or all(map(self.is_stored, own))
            users = op.results[0].users
            # A narrow result is less to write and to read, unless a kernel wants the wide one in memory.
            is_free |= is_widening(op) and not any(user.ir.name == "stablehlo.custom_call" for user in users)
            if is_free and not any(user in self.members for user in users):
                del self.members[op]
                self._waiting.add(op)

    def is_stored(self, x: Tensor) -> bool:
        return any(user not in self.members for user in x.users)

    def terms(self, through: Sequence[Operation] = ()) -> Terms:
        """A formula that also takes in the producers which only members read, or members `through` those."""

        @functools.cache
        def is_private(op: Operation, depth: int = 0) -> bool:
            if op in self.members:
                return True
            can_pass = depth < LONGEST_INLINED and (op in through or is_elementwise(op) or bool(Move.of(op)))
            return can_pass and all(is_private(user, depth + 1) for user in op.results[0].users)

        def inlines(op: Operation) -> bool:
            self._offered += max(len(op.operands) - 1, 1)  # a select adds two reads
            if is_taken := self._offered <= LONGEST_INLINED and is_private(op):
                self._inlined.append(op)
            return is_taken

        return Terms(inlines)

    def store(
        self, x: Tensor, key: object, sizes: Sizes, has_columns: bool = True, moves: Sequence[Move] = ()
    ) -> Access | None:
        """Where the kernel must write `x`, unless it writes the same elements under `key` already."""
        key = (key, x.dtype, x.numel)
        is_new = key not in self._stored
        self._results[x] = self._stored.setdefault(key, len(self._stored))
        memory = Matrices.of(x, moves, sizes)
        assert memory is not None
        return (
            self.call.write(x.dtype, x.true_shape, memory.batches, memory.rows, has_columns)
            if is_new
            else None
        )

    def replace(
        self, stage: Stage, work: float, finish: Finish | None = None, anchors: Sequence[Operation] = ()
    ) -> None:
        """`finish` makes the members' results out of the call's, if those were not asked for by `store`.

        `anchors` are the members that it exists for, if not the seed alone.
        """
        b = self.block.b
        count, parts = len(b.operations), list(dict.fromkeys([*anchors, *self.members]))
        with self.seed.ir.location:
            values = self.call.emit(stage, work, parts, len(anchors) or 1)
            self.call.also_serves(self._inlined)
            results = finish(values) if finish else {x: values[i] for x, i in self._results.items()}
            for x, value in results.items():
                if b.stored_shape(value.shape) != x.shape:
                    results[x] = b.emit("reshape", [value], x.dtype, x.true_shape)
        self.block.replace(list(self.members), self._waiting, b.operations[count:], results)


def _is_constant(x: Tensor) -> bool:
    while x.producer and x.producer.name in ("broadcast_in_dim", "reshape", "transpose", "convert"):
        x = x.producer.operands[0]
    return x.producer is not None and x.producer.name == "constant"


def is_in_memory(x: Tensor) -> bool:
    while source := source_of(x, ()):
        if source[0].numel < x.numel:
            return False
        x = source[0]
    return x.producer is None or is_stored_anyway(x)


def is_stored_anyway(x: Tensor) -> bool:
    return any(op and op.name in _UNFUSED for op in (x.producer, *x.users_past_reshapes()))


def fills_padding(group: Group, op: Operation) -> bool:
    """Only a choice that is made outside can give padding a value that something then counts on."""
    return op.name == "select" and not group.holds(op.operands[0])


def operand_terms(
    terms: Terms, operands: Sequence[Tensor], sizes: Sizes, moves: tuple[Move, ...] = ()
) -> Sequence[int]:
    found = [terms.of(x, sizes, moves) for x in operands]
    assert None not in found
    return [number for number in found if number is not None]
