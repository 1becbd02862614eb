"""Elementwise updates of the module's own inputs, as in an optimizer's step.

XLA makes one loop for each result, and from jaxlib 0.12 it cannot write to torch's memory. A kernel makes all
of a parameter's results in one pass, and writes them straight over its operands. XLA does not know that, so
it is done only where everything else that reads the old values must finish before the call.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torch_disc.kernel_specs import Formula, Store
from torch_disc.kernel_specs.training import Elementwise
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.groups import MOST_MEMBERS, MOST_OPERANDS, operand_terms
from torch_disc.lowering.kernels.lines import TERM_COST
from torch_disc.lowering.kernels.terms import FLOATS, Terms, is_elementwise
from torch_disc.lowering.kernels.views import Matrices, View


@dataclass(eq=False)
class _Update:
    targets: dict[int, Tensor]  # the input that each of its results replaces
    members: dict[Operation, None]  # an ordered set


def use_updates(block: Block, targets: Mapping[int, Tensor]) -> list[int]:
    """Of the module's results, each with the input that it replaces, those that a kernel now writes there.

    The module then returns a meaningless byte in such a result's place.
    """
    first = len(block.b.operations)
    results = {i: x for update in _updates(block, targets) for i, x in _write(block, update).items()}
    block.return_instead(block.b.operations[first:], results)
    return sorted(results)


def _updates(block: Block, targets: Mapping[int, Tensor]) -> list[_Update]:
    """Results go together if they share a step, or if one reads what another replaces."""
    owners: dict[Tensor, _Update] = {}
    inputs = set(targets.values())
    for number, target in targets.items():
        if target.dtype not in FLOATS or target.numel < 2:
            continue
        members = _chain(block.returned.operands[number])
        own = [target, *(op.results[0] for op in members)]
        own += [x for op in members for x in op.operands if x in inputs]
        update, others = (
            _Update({number: target}, members),
            dict.fromkeys(owners[x] for x in own if x in owners),
        )
        for other in others:
            update.targets.update(other.targets)
            update.members.update(other.members)
            own += [*other.targets.values(), *(op.results[0] for op in other.members)]
            own += [x for op in other.members for x in op.operands if x in inputs]
        owners.update(dict.fromkeys(own, update))
    return list(dict.fromkeys(owners.values()))


def _chain(result: Tensor) -> dict[Operation, None]:
    """The elementwise operations that lead to it."""
    found: dict[Operation, None] = {}
    pending = [result]
    while pending:
        op = pending.pop().producer
        if op and op not in found and is_elementwise(op):
            found[op] = None
            pending += op.operands
    return found


def _made_of_old_values(block: Block, update: _Update) -> set[Tensor] | None:
    """None if another of the module's results is among them: that might be computed after the call."""
    kept = {x for i, x in enumerate(block.returned.operands) if i not in update.targets}
    found, pending = set(), list(update.targets.values())
    while pending:
        if (x := pending.pop()) in kept:
            return None
        if x not in found:
            found.add(x)
            pending += [result for user in x.users for result in user.results]
    return found


def _write(block: Block, update: _Update) -> dict[int, Value]:
    """Emits the call, if it is safe, and gives what stands for each result."""
    if not 0 < len(update.members) <= MOST_MEMBERS or (old := _made_of_old_values(block, update)) is None:
        return {}
    call, terms = Call(block.b), Terms(update.members.__contains__)
    results = [block.returned.operands[i] for i in update.targets]
    count = results[0].numel
    wanted, whole = operand_terms(terms, results, (1, 1, count)), (0, (), (), View.dense(count).digits)
    reads = [draft for draft in terms.drafts if isinstance(draft, Matrices)]
    # XLA may give a tensor of the same size the same memory, if it finds that nothing was changed.
    shared = (read for read in reads if read.tensor in old and read.tensor.numel == count)
    is_wide = max(len(reads), len(results)) > MOST_OPERANDS
    if is_wide or any(read != Matrices(read.tensor, *whole) for read in shared):
        return {}
    described, numbers = terms.described(call, wanted)
    places = (call.read(Matrices(target, *whole)) for target in update.targets.values())
    description = Elementwise(call.argument(count), Formula(described, tuple(map(Store, numbers, places))))
    for _ in results:
        call.give(torch.bool, ())
    serves = list(dict.fromkeys(op.where for op in update.members))
    with next(iter(update.members)).ir.location:
        values = call.emit(description, count * len(described) * TERM_COST, serves)
    return dict(zip(update.targets, values, strict=True))
