"""A large transposition that must be stored, as to channels-last. XLA moves its elements one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.stages import Factor, Transposition
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.epilogues import Epilogue, grow_epilogue, keeping_bits
from torch_disc.lowering.kernels.terms import FLOATS
from torch_disc.lowering.kernels.views import Move

LEAST_ELEMENTS, LEAST_SIDE = 1 << 16, 8


def match_transpositions(block: Block) -> None:
    """From the last to the first, since each that is taken makes its operand a stored one."""
    for op in reversed([op for op in block.operations if op.name == "transpose"]):
        block.b.pause()
        [result] = op.results
        if op not in block.removed and result.dtype in FLOATS and result.numel >= LEAST_ELEMENTS:
            _match_transposition(block, op)


def _needs_row_major(x: Tensor) -> bool:
    """For any other reader, XLA may choose a layout in which nothing moves."""
    return any(op.name in ("custom_call", "return") for op in x.users_past_reshapes())


def _shared_run(order: Sequence[int], other: Sequence[int]) -> Sequence[int]:
    """The last axes of `order` that stand together in `other` too."""
    end = other.index(order[-1]) + 1
    return order[-max(n for n in range(1, end + 1) if order[-n:] == other[end - n : end]) :]


def _match_transposition(block: Block, seed: Operation) -> None:
    [x], [result], permutation = seed.operands, seed.results, list(seed.attributes["permutation"])
    after = [axis for axis in permutation if x.shape[axis] > 1]
    rows, columns = _shared_run(sorted(after), after), _shared_run(after, sorted(after))
    batches = [axis for axis in permutation if axis not in (*rows, *columns)]
    count, height, width = (math.prod(x.shape[axis] for axis in axes) for axes in (batches, rows, columns))
    if rows == columns or min(height, width) < LEAST_SIDE:
        return
    group = grow_epilogue(block, seed)
    if not any(_needs_row_major(op.results[0]) for op in group.members):
        return
    terms = group.terms()
    number = terms.of(x, (count, width, height), (Move.transposition(x.shape, [*batches, *columns, *rows]),))
    assert number is not None
    source = Factor(terms.described(group.call, [number])[0], False, height)
    stored = Move.transposition(result.shape, list(map(permutation.index, (*batches, *rows, *columns))))
    epilogue = Epilogue(group, list(group.members), [seed], (count, height, width), (stored,))
    [source], branch = keeping_bits([source], epilogue.branch([]))
    group.replace(Transposition(group.call.argument(count), source, branch), x.numel * cost.MOVE)
