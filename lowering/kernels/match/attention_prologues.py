"""Has attention compute its queries and keys as it reads them, as after a rotary embedding."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import torch

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.accesses import COLUMN_RUN, Access
from torch_disc.kernel_ir.blocking import ceil_div
from torch_disc.kernel_ir.stages import Attention, Factor
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import PendingKernel
from torch_disc.lowering.kernels.groups import COSTLY, LONGEST_INLINED, MOST_OPERANDS, is_in_memory
from torch_disc.lowering.kernels.terms import Terms, is_elementwise
from torch_disc.lowering.kernels.views import Matrices, Move

_JOINING = ("concatenate", "bitcast_convert")


def match_prologues(block: Block) -> None:
    """After the products have taken their epilogues, which cost less."""
    for op, kernel in block.kernels():
        call = kernel.calls[0]
        # With ragged vectors, a formula could turn the zeros past a head's end into NaN.
        if isinstance(stage := call.stage, Attention) and stage.key_width % COLUMN_RUN == 0:
            block.b.pause()
            tasks = ceil_div(call.bound(stage.queries), block.b.blocking.attention_queries)
            query = _computed(block, op, kernel, stage.query, 1)
            call.stage = replace(stage, query=query, key=_computed(block, op, kernel, stage.key, tasks))


def _computed(block: Block, op: Operation, kernel: PendingKernel, stored: Factor, passes: int) -> Factor:
    """The factor that takes the place of `stored`, each of whose rows is read so many times."""
    b, call, [access] = block.b, kernel.calls[0], stored.terms
    assert isinstance(access, Access)
    x, layout = op.operands[call.buffers[access.buffer].index - 1], call.layouts.get(access.buffer)
    if layout is None or x.users != [op]:
        return stored
    axes = layout.batches, layout.rows, layout.columns
    if (move := Move.onto(x.numel, [mode for axis in axes for mode in axis])) is None:
        return stored
    inlined: list[Operation] = []

    @functools.cache
    def is_private(producer: Operation, depth: int = 0) -> bool:
        can_pass = is_elementwise(producer) or Move.of(producer) or producer.name in _JOINING
        if not can_pass or depth > LONGEST_INLINED:
            return False
        return producer is x.producer or all(
            is_private(user, depth + 1) for user in producer.results[0].users
        )

    def inlines(producer: Operation) -> bool:
        """What is broadcast, such as a table of cosines, is computed once and stored."""
        is_cheap = producer.name not in COSTLY and 2 * producer.results[0].numel >= x.numel
        if is_taken := is_cheap and len(inlined) < LONGEST_INLINED and is_private(producer):
            inlined.append(producer)
        return is_taken

    terms = Terms(inlines)
    terms.recomputes = True
    terms.is_first_half = b.tensor(b.once("halves", lambda: b.constant([True, False], torch.bool)))
    batches, rows, columns = (math.prod(size for size, _ in axis) for axis in axes)
    number = terms.of(x, (batches, rows, columns), (move,))
    reads = [draft.tensor for draft in terms.drafts if isinstance(draft, Matrices)]
    if number is None or terms.copies or len(reads) > MOST_OPERANDS:
        return stored
    # If XLA must still store a step on the way, nothing is saved.
    if not all(is_in_memory(read) for read in reads if 2 * read.numel >= x.numel):
        return stored
    recomputed = (passes * batches * rows * columns - x.numel) * len(terms.drafts) * cost.TERM
    if not inlined or recomputed >= cost.round_trip(x.numel * x.dtype.itemsize, b.blocking.cache_bytes):
        return stored

    factor = replace(stored, terms=terms.described(call, [number])[0])
    for operand in call.operands[kernel.operands :]:
        block.add_operand(op, kernel.operands, operand)
        kernel.operands += 1
    block.read_instead(op, x, call.operands[-1])  # its place stays, so that no buffer's number changes
    call.also_serves(inlined)
    return factor
