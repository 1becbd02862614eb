"""Whether a write in place could change elements that its own update has yet to read."""

from __future__ import annotations

from collections.abc import Iterator

from jaxlib.mlir import ir

from torch_disc.lowering.hlo.builder import Broadcast, Value
from torch_disc.traits import Defect


def may_overlap(target: Value, update: Value) -> bool:
    """False only where that is certain. The compiler merges equal values, so two computed ones may be one."""
    if Defect.UPDATES_WHILE_READING not in target.builder.capabilities.defects:
        return False
    if _is_uniform(target) or _is_uniform(update):
        return False
    if isinstance(target.ir, ir.BlockArgument):
        return target.ir in _ancestors(update.ir)
    return True


def _is_uniform(x: Value) -> bool:
    return isinstance(x.origin, Broadcast) and x.origin.source.rank == 0


def _ancestors(value: ir.Value) -> Iterator[ir.Value]:
    seen, pending = {value}, [value]
    while pending:
        yield (value := pending.pop())
        if isinstance(value, ir.OpResult):
            new = set(_read_by(value.owner.operation)) - seen
            seen |= new
            pending += new


def _read_by(operation: ir.Operation) -> Iterator[ir.Value]:
    """A branch or a loop also reads what its body names."""
    yield from operation.operands
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _read_by(inner.operation)
