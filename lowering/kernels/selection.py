"""From the rules' StableHLO to calls of kernels: anchors, match, fuse, schedule, emit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir

from torch_disc.lowering import anchors
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.emit import Emitted, emit
from torch_disc.lowering.kernels.frozen import Frozen
from torch_disc.lowering.kernels.fuse import fuse
from torch_disc.lowering.kernels.match import (
    attention,
    attention_prologues,
    chains,
    column_reduction,
    concatenation,
    convolution,
    convolution_forms,
    flex,
    gemm,
    grouped,
    pooling,
    recipes,
    row_reduction,
    scatter,
    transposition,
    winograd,
)
from torch_disc.lowering.kernels.schedule import schedule
from torch_disc.lowering.kernels.writes.tables import Table
from torch_disc.lowering.kernels.writes.updates import match_updates

# Each gives the anchor's results, or why it has no kernel.
ANCHORS: dict[type, Callable[[Any], list[Value] | str]] = {
    anchors.Convolve: convolution_forms.take_convolution,
    anchors.ConvolveBack: convolution_forms.take_input_gradient,
    anchors.ConvolveForKernel: convolution_forms.take_kernel_gradient,
    anchors.Pool: pooling.take_pooling,
    anchors.PoolBack: pooling.take_gradient,
    anchors.Attend: attention.take_attention,
    anchors.AttendBack: attention.take_gradients,
    anchors.AttendToBlocks: flex.take_flex_attention,
    anchors.MultiplyGroups: grouped.take_groups_of_rows,
    anchors.SumGroups: grouped.take_groups_along_k,
    anchors.UnpackedInt4: recipes.take_int4,
    anchors.Strided: recipes.take_strides,
}

# The operation that each stage grows from. A product goes first, since its epilogue costs least.
SEEDS = (
    ("implicit_gemm", convolution.match_implicit_gemm),
    ("winograd", winograd.match_winograd),
    ("dot_general", gemm.match_gemm),
    ("groups_along_k", grouped.match_groups_along_k),
    ("depthwise", convolution.match_depthwise),
    ("max_pool", pooling.match_max_pool),
    ("reduce", row_reduction.match_row_reduction),
    ("reduce", column_reduction.match_column_reduction),
    ("scatter", scatter.match_scatter),
)


def take_anchor(anchor: object) -> list[Value] | str:
    return ANCHORS[type(anchor)](anchor)


def use_kernels(
    b: Builder, targets: Mapping[int, Value], tables: Sequence[Table], frozen: Frozen
) -> tuple[list[Emitted], list[int]]:
    """`b` has just emitted the function's return. `targets` has the input that a result may be written over.

    Returns the calls, and the results that kernels write there.
    """
    with ir.InsertionPoint(b.operations[-1].ir):
        block = Block(b)
        for table in tables:
            table.prepare_reads(block)
        _match_seeds(block)
        attention_prologues.match_prologues(block)
        concatenation.match_concatenations(block)
        fuse(block, frozen)
        written = match_updates(block, {i: b.tensor(x) for i, x in targets.items()})
        transposition.match_transpositions(block)
        chains.match_chains(block)
        for table in tables:
            table.order_reads(block)
        schedule(block, frozen)
        calls = emit(block)
        block.finish()
    return calls, written


def _match_seeds(block: Block) -> None:
    for name, match in SEEDS:
        for seed in [op for op in block.operations if op.name == name]:
            block.b.pause()
            if seed not in block.removed and (reason := match(block, seed)):
                block.b.rejections.setdefault(seed.where, reason)  # an anchor's own reason says more
