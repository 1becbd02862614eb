"""A product, the others that share its input, and the elementwise operations that follow them."""

from __future__ import annotations

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.accesses import Extent
from torch_disc.kernel_ir.stages import GEMV_ROWS, Arithmetic, Gemm
from torch_disc.lowering import hlo
from torch_disc.lowering.forms.products import LEAST_K, LEAST_OUTER_SIDE
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.ir.shapes import is_static
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.epilogues import Epilogue, follows
from torch_disc.lowering.kernels.factors import Read, Side, arithmetic_of
from torch_disc.lowering.kernels.groups import Group
from torch_disc.lowering.kernels.terms import Terms

MOST_WEIGHTS = 4
# Threads share a product by blocks of its result. One this small has too few, so its K is split.
LONGEST_SIDE, LEAST_PART, MOST_PARTS = 128, 4096, 16


class _Dot:
    def __init__(self, op: Operation) -> None:
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        a = Side(op.operands[0], numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions)
        weight = Side(op.operands[1], numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions)
        shape, first = op.results[0].true_shape, len(a.batch)
        self.batch_shape, self.row_shape = shape[:first], shape[first : first + len(a.free)]
        if weight.size(weight.free) == 1:  # a matrix times a vector lies in memory as its transposition does
            a, weight, self.row_shape = weight, a, ()
        self.op, self.weight = op, weight
        self.k, self.sizes = a.size(a.summed), (a.size(a.batch), a.size(a.free), weight.size(weight.free))
        self.work = cost.gemm(*self.sizes, self.k)
        self.is_integer = op.results[0].dtype == torch.int32 and a.has_pairs and weight.has_pairs
        self.a = self._read(a)

    def _read(self, a: Side) -> Read | str:
        """Or why it gets no kernel."""
        if self.op.results[0].dtype != torch.float32 and not self.is_integer:
            return "it is neither summed in float32, nor of int8 with an even, dense K"
        is_of_points = self.k < LEAST_K and min(self.sizes[1:]) < LEAST_OUTER_SIDE
        if self.work < max(cost.LEAST_GEMM, cost.LEAST_GEMM_PER_BATCH * self.sizes[0]) or is_of_points:
            return "it is too small to repay a kernel"
        read = self.weight.read([Terms(), Terms()]) and a.read([Terms(), Terms()])
        return read or "no vector runs through one of its factors"

    @property
    def splits_k(self) -> bool:
        batches, *sides = self.sizes
        is_small = batches == 1 and GEMV_ROWS < min(sides) <= max(sides) <= LONGEST_SIDE
        return (
            is_small
            and self.k >= 2 * LEAST_PART
            and not self.is_integer
            and is_static(*self.op.results[0].true_shape)
        )

    def shares_input(self, other: _Dot) -> bool:
        def key(dot: _Dot) -> object:
            if isinstance(a := dot.a, str) or dot.splits_k:
                return dot
            shapes = dot.batch_shape, dot.row_shape, dot.sizes[:2], dot.k
            return a.terms.drafts[a.number], a.along_k, dot.is_integer, shapes

        return key(self) == key(other)


def match_gemm(block: Block, seed: Operation) -> str | None:
    first, group = _Dot(seed), Group(block, seed)
    if isinstance(first.a, str):
        return first.a
    dots = {seed: first}

    def admits(op: Operation) -> bool:
        if op.name == "dot_general":
            is_free = len(dots) < MOST_WEIGHTS and not any(map(group.holds, op.operands))
            if is_free and (dot := _Dot(op)).shares_input(first):
                dots[op] = dot
            return op in dots
        if op.name == "convert" and op.operands[0].dtype == torch.int32:  # of an integer product's sums
            return group.holds(op.operands[0]) and op.results[0].dtype == torch.float32
        return follows(group, op)

    if not first.splits_k:
        group.grow(admits)
    call, m = group.call, first.sizes[1]
    a, batches = first.a.described(call), call.extent(first.batch_shape)
    row_shape = [size for size in (first.row_shape if a.along_k else (m,)) if size != 1]
    rows = Extent(m) if is_static(*row_shape) and m <= GEMV_ROWS else call.extent(row_shape)
    is_symbol = len(row_shape) == 1 and not is_static(*row_shape)
    call.rows_are_sequences = is_symbol and row_shape[0] in block.b.batch_sizes
    branches = []
    for members in _connected(group):
        sums = [op for op in members if op in dots]
        reads = [dots[op].weight.read([group.terms(), group.terms()]) for op in sums]
        weights = [read.described(call, has_fixed_rows=True) for read in reads if read]
        branches.append(Epilogue(group, members, sums, dots[sums[0]].sizes).branch(weights))
    arithmetic = (
        Arithmetic.INT8 if first.is_integer else arithmetic_of(*(x for op in dots for x in op.operands))
    )
    gemm, work = (
        Gemm(batches, rows, first.k, a, tuple(branches), arithmetic),
        sum(d.work for d in dots.values()),
    )
    if first.splits_k:
        call.split(first.k, LEAST_PART, MOST_PARTS)
        group.replace(gemm, work, lambda parts: {seed.results[0]: hlo.sum(parts[0], [0])})
    else:
        group.replace(gemm, work, anchors=list(dots))
    return None


def _connected(group: Group) -> list[list[Operation]]:
    """The members, in parts that read nothing of each other."""
    part: dict[Operation, int] = {}
    for number, op in enumerate(group.members):
        joined = {part[x.producer] for x in op.operands if x.producer and group.holds(x)}
        part[op] = own = min(joined, default=number)
        if len(joined) > 1:
            part = {member: own if at in joined else at for member, at in part.items()}
    return [[op for op in part if part[op] == number] for number in sorted(set(part.values()))]
