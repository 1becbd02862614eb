"""The elementwise operations that a kernel applies to its sums before it stores them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.expressions import Accumulator, Formula, Store
from torch_disc.kernel_ir.stages import Branch, Factor
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.ir.shapes import is_static
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.groups import Group, fills_padding, operand_terms
from torch_disc.lowering.kernels.terms import Sizes, is_elementwise
from torch_disc.lowering.kernels.views import Move


def follows(group: Group, op: Operation) -> bool:
    """Whether an epilogue can take `op`."""
    is_padded = not is_static(*group.seed.results[0].true_shape)
    is_next = is_elementwise(op) and any(map(group.holds, op.operands))
    return is_next and not (is_padded and fills_padding(group, op))


def grow_epilogue(block: Block, seed: Operation) -> Group:
    group = Group(block, seed)
    group.grow(lambda op: follows(group, op))
    return group


def plain_branch(n: int, weight: Factor, result: Access) -> Branch:
    """With no epilogue."""
    return Branch(n, (weight,), Formula((Accumulator(0),), (Store(0, result),)))


def keeping_bits(sources: Sequence[Factor], branch: Branch) -> tuple[Sequence[Factor], Branch]:
    """A plain copy of float16 is described as bfloat16, whose way through float32 changes no NaN's bits."""
    formula = branch.epilogue
    moved = [*(term for source in sources for term in source.terms), *(x.access for x in formula.stores)]
    if len(formula.terms) > 1 or not all(isinstance(x, Access) and x.dtype == "float16" for x in moved):
        return sources, branch

    def renamed(access: Any) -> Access:
        return replace(access, dtype="bfloat16")

    stores = tuple(replace(x, access=renamed(x.access)) for x in formula.stores)
    sources = [replace(x, terms=tuple(map(renamed, x.terms))) for x in sources]
    return sources, replace(branch, epilogue=replace(formula, stores=stores))


class Epilogue:
    """Making it describes what it reads. `moves` take a result to the stage's batches, rows and columns."""

    def __init__(
        self, group: Group, members: Sequence[Operation], sums: Sequence[Operation], sizes: Sizes,
        moves: tuple[Move, ...] = (),
    ) -> None:  # fmt: skip
        self._group, self._sizes, self._moves, terms = group, sizes, moves, group.terms()
        for op in members:
            if op in sums:
                terms.given[op.results[0]] = terms.add(Accumulator(sums.index(op)))
            else:
                terms.given[op.results[0]] = terms.apply(op, operand_terms(terms, op.operands, sizes, moves))
        self._stored = [x for x in terms.given if group.is_stored(x)]
        self._terms, self._numbers = terms.described(group.call, [terms.given[x] for x in self._stored])

    def branch(self, weights: Sequence[Factor]) -> Branch:
        stores = []
        for x, number in zip(self._stored, self._numbers, strict=True):
            if access := self._group.store(x, (self, number), self._sizes, moves=self._moves):
                stores.append(Store(number, access))
        return Branch(self._sizes[2], tuple(weights), Formula(self._terms, tuple(stores)))
