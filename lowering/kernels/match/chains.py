"""Large chains of elementwise operations that run from memory to memory, such as a batch norm's last step.

XLA would make a loop for each result, and hand each to its threads afresh. A chain that XLA can fuse with
something else, such as a gather or a concatenation, is left to it.
"""

from __future__ import annotations

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.expressions import Formula, Store
from torch_disc.kernel_ir.stages import Elementwise
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.groups import Group, is_in_memory, is_stored_anyway, operand_terms
from torch_disc.lowering.kernels.terms import is_elementwise
from torch_disc.lowering.kernels.views import Matrices

LEAST_ELEMENTS = 1 << 17
LONGEST_RETRIED = 24  # trying a longer chain again from each of its steps would take quadratic time


def match_chains(block: Block) -> None:
    refused: set[Operation] = set()
    for seed in [op for op in block.operations if op.results and op.results[0].numel >= LEAST_ELEMENTS]:
        block.b.pause()
        if seed in block.removed or seed in refused:
            continue
        if _is_step(seed) and any(map(is_in_memory, seed.operands)):
            group = Group(block, seed)
            if not _match_chain(group) and len(group.members) > LONGEST_RETRIED:
                refused.update(group.members)


def _is_step(op: Operation) -> bool:
    return is_elementwise(op) and op.name not in ("reshape", "optimization_barrier")


def _match_chain(group: Group) -> bool:
    count = group.seed.results[0].numel
    group.grow(lambda op: is_elementwise(op) and any(map(group.holds, op.operands)))
    terms, sizes = group.terms(), (1, 1, count)
    for op in group.members:
        terms.given[op.results[0]] = terms.apply(op, operand_terms(terms, op.operands, sizes))
    stored = [x for x in terms.given if group.is_stored(x)]
    large = [
        read.tensor for read in terms.drafts if isinstance(read, Matrices) and read.tensor.numel >= count
    ]
    # A chain that one kernel has no room for goes on in the next.
    ends_in_memory = group.is_full or all(map(is_stored_anyway, stored))
    if not stored or terms.copies or not ends_in_memory or not all(map(is_in_memory, large)):
        return False
    described, numbers = terms.described(group.call, [terms.given[x] for x in stored])
    places = [(number, group.store(x, number, sizes)) for x, number in zip(stored, numbers, strict=True)]
    formula = Formula(described, tuple(Store(number, access) for number, access in places if access))
    group.replace(Elementwise(group.call.argument(count), formula), count * len(described) * cost.TERM)
    return True
