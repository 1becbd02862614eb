"""A large concatenation of short runs, such as of channels, which XLA would copy on one thread."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.calling import MOST_BUFFERS
from torch_disc.kernel_ir.stages import Concatenation, Factor
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.ir.shapes import is_static
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.epilogues import Epilogue, grow_epilogue, keeping_bits
from torch_disc.lowering.kernels.groups import Group, is_in_memory, is_stored_anyway, operand_terms
from torch_disc.lowering.kernels.terms import FLOATS, Terms, concatenated
from torch_disc.lowering.kernels.views import Matrices

LEAST_ELEMENTS, MOST_PARTS = 1 << 16, 48
LEAST_MEAN_WIDTH, WIDEST_ROW = 16, 1 << 13
LEAST_UNFUSED_WIDTH = 128  # XLA fuses nothing with so wide a concatenation of the last axis


def match_concatenations(block: Block) -> None:
    for op in list(block.operations):
        if op not in block.removed and (found := concatenated(op)) and op.results[0].dtype in FLOATS:
            block.b.pause()
            _match_concatenation(block, op, *found)


def _match_concatenation(block: Block, seed: Operation, parts: list[Tensor], axis: int) -> None:
    [result] = seed.results
    columns = math.prod(result.shape[axis:])
    fits = len(parts) <= MOST_PARTS and LEAST_MEAN_WIDTH * len(parts) <= columns <= WIDEST_ROW
    if not (fits and result.numel >= LEAST_ELEMENTS and all(is_static(*x.true_shape[axis:]) for x in parts)):
        return
    group, rows = grow_epilogue(block, seed), result.numel // columns
    # Between bfloat16 parts and the seed lie the casts to their bits, and the join of those.
    joining = [x.producer for x in seed.operands if x not in parts and x.producer]
    joining += [x.producer for op in joining for x in op.operands if x.producer]
    from_memory = [_needs_no_store(Group(block, seed).terms(joining), x, rows, columns) for x in parts]
    stored = [op.results[0] for op in group.members if group.is_stored(op.results[0])]
    is_unfused = axis == len(result.shape) - 1 > 0 and columns >= LEAST_UNFUSED_WIDTH
    if not (is_unfused or (all(from_memory) and all(map(is_stored_anyway, stored)))):
        return  # XLA can fuse it with what comes before or after

    def factor(x: Tensor, is_computed_here: bool) -> Factor:
        terms = group.terms(joining) if is_computed_here else Terms()
        number = operand_terms(terms, [x], (1, rows, x.numel // rows))
        return Factor(terms.described(group.call, number)[0], True, x.numel // rows)

    factors: Sequence[Factor] = list(map(factor, parts, from_memory))
    branch = Epilogue(group, list(group.members), [seed], (1, rows, columns)).branch([])
    if len(group.call.buffers) + 2 > MOST_BUFFERS:  # with those of the arguments and the schedule
        return
    factors, branch = keeping_bits(factors, branch)
    work = result.numel * (len(branch.epilogue.terms) * cost.TERM + cost.READ)
    group.replace(Concatenation(group.call.extent(result.true_shape[:axis]), tuple(factors), branch), work)


def _needs_no_store(terms: Terms, part: Tensor, rows: int, columns: int) -> bool:
    """Whether its formula reads only what is small or in memory. If not, XLA had better store the part."""
    operand_terms(terms, [part], (1, rows, part.numel // rows))
    reads = (draft.tensor for draft in terms.drafts if isinstance(draft, Matrices))
    return all(x.numel <= columns or is_in_memory(x) for x in reads)
