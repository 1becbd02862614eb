"""Reductions over leading axes. Those of related tensors share one pass."""

from __future__ import annotations

import math

import torch

from torch_disc.kernel_specs import REDUCTIONS, Formula, Reduce, Store
from torch_disc.kernel_specs.training import Columns
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.elementwise import elementwise
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.hlo.reduction import SHORT, reduces_columns
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.groups import Group, operand_terms
from torch_disc.lowering.kernels.lines import TERM_COST, ancestors
from torch_disc.lowering.kernels.terms import Sizes

# The shape alone decides how lines are split into parts, so any number of threads gives the same sums.
MOST_PARTS, LEAST_PART, LEAST_PART_ELEMENTS = SHORT, 32, 1 << 14


def combiner(op: Operation) -> str | None:
    """Which of REDUCTIONS its body applies."""
    is_plain = len(op.nested) == 2 and len(op.results) == 1 and op.nested[0].name in REDUCTIONS
    return op.nested[0].name if is_plain else None


def _sizes(op: Operation) -> Sizes | None:
    if op.name != "reduce" or not combiner(op):
        return None
    x, axes = op.operands[0], op.attributes["dimensions"]
    if not reduces_columns(x.dtype, x.shape, axes):
        return None
    first, end = axes[0], axes[-1] + 1
    return math.prod(x.shape[:first]), math.prod(x.shape[first:end]), math.prod(x.shape[end:])


def use_columns(block: Block, seed: Operation) -> None:
    if (sizes := _sizes(seed)) is None:
        return
    group, (batches, lines, columns), kin = Group(block, seed), sizes, ancestors(seed.operands[0])

    def admits(op: Operation) -> bool:
        is_alike = _sizes(op) == sizes and not any(map(group.holds, op.operands))
        return is_alike and not kin.isdisjoint(ancestors(op.operands[0]))

    group.grow(admits)
    call, terms, members = group.call, group.terms(), list(group.members)
    totals = [
        terms.add(Reduce(op.nested[0].name, tuple(operand_terms(terms, op.operands[:1], sizes))))
        for op in members
    ]
    described, numbers = terms.described(call, totals)
    part = max(math.ceil(lines / MOST_PARTS), LEAST_PART, LEAST_PART_ELEMENTS // columns)
    parts = math.ceil(lines / part)
    places = ((batches, parts * columns),), ((parts, columns),)
    stores = tuple(
        Store(n, call.write(torch.float32, (batches, parts, columns), places, True)) for n in numbers
    )
    counts = (
        call.argument(batches),
        call.argument(lines),
        call.argument(part),
        call.argument(math.isqrt(part)),
    )
    description = Columns(*counts, columns, Formula(described, stores))
    group.replace(
        description,
        math.prod(sizes) * len(described) * TERM_COST,
        lambda values: {op.results[0]: _of_parts(op, x) for op, x in zip(members, values, strict=True)},
    )


def _of_parts(op: Operation, totals: Value) -> Value:
    """The last stage, which is short enough for XLA to fuse into its reader."""
    b, start, (batches, _, columns) = totals.builder, op.operands[1], totals.shape
    body = b.body(lambda x, y: elementwise(op.nested[0].name, x, y), [(totals.dtype, ())] * 2)
    operands = [totals, Value(b, start.ir, start.dtype, ())]
    whole = b.emit("reduce", operands, totals.dtype, (batches, columns), bodies=[body], dimensions=[1])
    return b.emit("reshape", [whole], whole.dtype, op.results[0].true_shape)
