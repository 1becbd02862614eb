"""A product, the others that share its input, and the elementwise operations that follow them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc import kernel_specs as specs
from torch_disc.kernel_specs import Branch, Computed, Digit, Extent, Factor, Formula, Height, Product, Store
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.ir.shapes import Shape, is_static
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.groups import Group, fills_padding, operand_terms
from torch_disc.lowering.kernels.terms import Terms, is_elementwise
from torch_disc.lowering.kernels.views import Move

# Below these, in multiply-adds, a kernel would not repay the time that it takes to build.
LEAST_WORK, LEAST_WORK_PER_BATCH, LEAST_DEPTH = 1 << 17, 1 << 9, 4
MOST_WEIGHTS = 4
READING_COST = 8  # of a weight's element, in multiply-adds


@dataclass(frozen=True)
class _Side:
    """An operand of a product, with its axes by role."""

    tensor: Tensor
    batch: Sequence[int]
    summed: Sequence[int]

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(len(self.tensor.shape)) if axis not in (*self.batch, *self.summed)]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.tensor.shape[axis] for axis in axes)

    def read(self, terms: Sequence[Terms]) -> _Read | None:
        """Along the summed axis or along the free one, whichever its memory allows."""
        found = []
        for own, along_depth in zip(terms, (True, False), strict=True):
            roles = (
                (self.batch, self.free, self.summed) if along_depth else (self.batch, self.summed, self.free)
            )
            batches, lines, columns = map(self.size, roles)
            move = Move.transposition(self.tensor.shape, [axis for role in roles for axis in role])
            if (number := own.of(self.tensor, (batches, lines, columns), (move,))) is not None:
                found.append(_Read(own, number, along_depth, columns))
        return min(found, key=lambda read: (read.terms.copies, read.columns == 1), default=None)


@dataclass(frozen=True)
class _Read:
    terms: Terms
    number: int
    along_depth: bool
    columns: int

    def described(self, call: Call, has_fixed_lines: bool = False) -> Factor:
        return Factor(
            self.terms.described(call, [self.number], has_fixed_lines)[0], self.along_depth, self.columns
        )


class _Dot:
    def __init__(self, op: Operation) -> None:
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        x = _Side(op.operands[0], numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions)
        weight = _Side(op.operands[1], numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions)
        shape, first = op.results[0].true_shape, len(x.batch)
        self.batch_shape, self.row_shape = shape[:first], shape[first : first + len(x.free)]
        if weight.size(weight.free) == 1:  # a matrix times a vector lies in memory as its transposition does
            x, weight, self.row_shape = weight, x, ()
        self.op, self.x, self.weight = op, x, weight
        self.depth, self.sizes = x.size(x.summed), (x.size(x.batch), x.size(x.free), weight.size(weight.free))
        self.work = self.sizes[0] * max(self.sizes[1], READING_COST) * self.sizes[2] * self.depth
        is_worthwhile = (
            op.results[0].dtype == torch.float32
            and self.work >= max(LEAST_WORK, LEAST_WORK_PER_BATCH * self.sizes[0])
            and self.depth >= LEAST_DEPTH
            and self.weight.read([Terms(), Terms()])
        )
        self.input = x.read([Terms(), Terms()]) if is_worthwhile else None

    def shares_input(self, other: _Dot) -> bool:
        def key(dot: _Dot) -> object:
            read = dot.input
            return read and (read.terms.drafts[read.number], read.along_depth, dot.batch_shape, dot.row_shape)

        return key(self) == key(other) and (self.depth, self.sizes[:2]) == (other.depth, other.sizes[:2])


def use_product(block: Block, seed: Operation) -> None:
    first, group = _Dot(seed), Group(block, seed)
    if first.input is None:
        return
    dots, is_padded = {seed: first}, not is_static(*first.batch_shape, *first.row_shape)

    def admits(op: Operation) -> bool:
        if op.name == "dot_general":
            is_free = len(dots) < MOST_WEIGHTS and not any(map(group.holds, op.operands))
            if is_free and (dot := _Dot(op)).shares_input(first):
                dots[op] = dot
            return op in dots
        is_next = is_elementwise(op) and any(map(group.holds, op.operands))
        return is_next and not (is_padded and fills_padding(group, op))

    group.grow(admits)
    call, stored_rows = group.call, first.sizes[1]
    x, batches = first.input.described(call), call.extent(first.batch_shape)
    row_shape: Shape = first.row_shape if x.along_depth else (stored_rows,)
    if is_static(*row_shape) and stored_rows <= specs.THIN_ROWS:
        height, rows = Height.THIN, Extent(stored_rows, (Digit(0, 1),))
    else:
        height, rows = (
            Height.SHORT if stored_rows <= specs.SHORT_ROWS else Height.TALL,
            call.extent(row_shape),
        )
    branches = [_Branch(group, members, dots) for members in _connected(group)]
    product = Product(batches, rows, height, first.depth, x, tuple(branch.described() for branch in branches))
    group.replace(product, sum(dot.work for dot in dots.values()))


def _connected(group: Group) -> list[list[Operation]]:
    """The members, in parts that read nothing of each other."""
    part: dict[Operation, int] = {}
    for number, op in enumerate(group.members):
        joined = {part[x.producer] for x in op.operands if x.producer and group.holds(x)}
        part[op] = own = min(joined, default=number)
        if len(joined) > 1:
            part = {member: own if at in joined else at for member, at in part.items()}
    return [[op for op in part if part[op] == number] for number in sorted(set(part.values()))]


class _Branch:
    def __init__(self, group: Group, members: list[Operation], dots: dict[Operation, _Dot]) -> None:
        self.group, self.sizes = group, dots[members[0]].sizes
        self.weights: list[Factor] = []
        terms = group.terms()
        for op in members:
            if op in dots:
                weight = dots[op].weight.read([group.terms(), group.terms()])
                assert weight is not None
                terms.given[op.results[0]] = terms.add(Computed(len(self.weights)))
                self.weights.append(weight.described(group.call, has_fixed_lines=True))
            else:
                terms.given[op.results[0]] = terms.apply(op, operand_terms(terms, op.operands, self.sizes))
        self.stored = [x for x in terms.given if group.is_stored(x)]
        self.terms, self.numbers = terms.described(group.call, [terms.given[x] for x in self.stored])

    def described(self) -> Branch:
        places = [
            (n, self.group.store(x, (self, n), self.sizes))
            for x, n in zip(self.stored, self.numbers, strict=True)
        ]
        stores = tuple(Store(number, access) for number, access in places if access)
        return Branch(self.sizes[2], tuple(self.weights), Formula(self.terms, stores))
