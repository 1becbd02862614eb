"""Gives each stage its schedule, from the processor's `Blocking` and the stage's largest sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torch_disc.kernel_ir import stages
from torch_disc.kernel_ir.accesses import COLUMN_RUN, ITEM_BYTES, Access, Argument
from torch_disc.kernel_ir.blocking import Blocking, ceil_div, round_up
from torch_disc.kernel_ir.calling import STAGE_SCRATCH_BYTES
from torch_disc.kernel_ir.expressions import Term
from torch_disc.kernel_ir.graph import Buffer, Memory, parts_of
from torch_disc.kernel_ir.schedule import (
    MOST_KEY_PARTS,
    PAIRED_ROWS,
    ComputeAt,
    Form,
    Schedule,
    packed_words,
    softmax_state_words,
    winograd_block_words,
)
from torch_disc.kernel_ir.stages import GEMV_ROWS, MOST_NARROW_TAPS, Arithmetic, Factor, Gemm
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.ir.shapes import is_static
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call, Layout, PendingKernel
from torch_disc.lowering.kernels.frozen import Frozen, digest

DEEPEST_GEMV = 1 << 16
LARGEST_PACKING = STAGE_SCRATCH_BYTES // 2  # of one panel with all its taps, or of all the rows of A
# On a matrix unit: the side of its square of sums, and its steps along K in a block and in one pass.
UNIT_SIDE, UNIT_BLOCK_STEPS, UNIT_MOST_STEPS = 32, 32, 144


def schedule(block: Block, frozen: Frozen) -> None:
    blocking = block.b.blocking
    for op, kernel in block.kernels():
        is_tiled = kernel.calls[0].schedule.compute_at is ComputeAt.TILE
        for call in kernel.calls:
            key = _contents(op, call, frozen)
            if isinstance(call.stage, Gemm):
                call.schedule = _gemm(call, call.stage, blocking, packs_whole=is_tiled or key is not None)
            else:
                call.schedule = replace(call.schedule, **_SIZES[type(call.stage)](call, call.stage, blocking))
            if key or is_tiled or not isinstance(call.stage, Gemm | stages.WinogradGemm):
                _add_workspace(block, op, kernel, call, key, frozen)


# Workspaces


def _contents(op: Operation, call: Call, frozen: Frozen) -> str | None:
    """A name for the stage's weights, if they are frozen and packing them once would pay."""
    stage = call.stage
    if frozen.directory is None or call.schedule.split or call.rows_are_sequences:
        return None
    if isinstance(stage, stages.WinogradGemm):
        terms, shape = list[Term]([stage.weight]), list[Any]((stage.tile, stage.is_flipped))
    elif isinstance(stage, stages.Depthwise) and (weight := stage.branch.weights[0]).along_k:
        terms, shape = list(weight.terms), [stage.branch.n, stage.group, weight.columns]
    elif isinstance(stage, Gemm) and isinstance(stage.rows.count, Argument) and stage.a.along_k:
        # A packed copy of four times the size would take longer to read than the weight takes to pack.
        if stage.arithmetic is not Arithmetic.INT8 and any(map(_is_narrow, stage.weights)):
            return None
        if not _has_a_weight_for_each_batch(call, stage):
            return None
        terms = [term for weight in stage.weights for term in weight.terms]
        shape = [stage.k, stage.taps, stage.taps_last, call.bound(stage.batches.count)]
        shape += [(branch.n, len(x.terms), x.along_k) for branch in stage.branches for x in branch.weights]
    else:
        return None

    def source(access: Access) -> tuple[str, Layout] | None:
        buffer = call.buffers[access.buffer]
        name = buffer.memory is Memory.OPERAND and frozen.name(op.operands[buffer.index - 1])
        return (name, call.layouts[access.buffer]) if name else None

    named = [source(term) if isinstance(term, Access) else term for term in terms]
    return None if None in named else digest(named, shape)


def _has_a_weight_for_each_batch(call: Call, gemm: Gemm) -> bool:
    """A call packs only its own batches, so their number must be fixed. A shared weight would be repeated."""
    if isinstance(count := gemm.batches.count, Argument) and not is_static(*call.arguments[count.index]):
        return False

    def is_distinct(access: Access) -> bool:
        layout = call.layouts.get(access.buffer)
        modes = layout.batches if layout else ()
        return math.prod(size for size, stride in modes if stride != 0) == call.bound(count)

    return all(any(map(is_distinct, parts_of(weight, Access))) for weight in gemm.weights)


def _is_narrow(weight: Factor) -> bool:
    return any(ITEM_BYTES[access.dtype] == 1 for access in parts_of(weight, Access))


def _workspace_words(call: Call, lanes: int) -> int:
    stage, s = call.stage, call.schedule
    if isinstance(stage, Gemm):
        each = sum(len(branch.weights) * packed_words(stage, s, branch.n) for branch in stage.branches)
        return call.bound(stage.batches.count) * each
    if isinstance(stage, stages.WinogradGemm):
        blocks = ceil_div(stage.branch.n, s.nc) * ceil_div(stage.source.channels, s.kc)
        return blocks * winograd_block_words(stage, s)
    if isinstance(stage, stages.Depthwise) and (weight := stage.branch.weights[0]).along_k:
        return weight.columns * round_up(stage.branch.n, lanes)
    if isinstance(stage, stages.Attention) and s.form is Form.GEMV and call.bound(stage.keys) > s.kc:
        rows = call.bound(stage.batches.count) * call.bound(stage.queries)
        return rows * MOST_KEY_PARTS * softmax_state_words(stage, lanes)
    return 0


def _add_workspace(
    block: Block, op: Operation, kernel: PendingKernel, call: Call, contents: str | None, frozen: Frozen
) -> None:
    s, words = call.schedule, _workspace_words(call, block.b.blocking.lanes)
    if not words:
        return
    if contents and frozen.directory:
        if frozen.directory not in op.operands:
            block.add_operand(op, kernel.operands, frozen.directory)
            kernel.operands += 1
        key = call.argument(
            int(digest(contents, s.form, s.nr, s.nc * (s.form is Form.PLAIN), s.kc, s.word)[:15], 16)
        )
        call.argument(words * torch.float32.itemsize)
        buffer = Buffer(Memory.PREPARED, 1 + op.operands.index(frozen.directory), key=key.index)
    else:
        buffer = Buffer(Memory.RESULT, len(op.results) + len(kernel.workspaces))
        kernel.workspaces.append((torch.float32, (words,)))
    call.schedule = replace(s, workspace=call.add_buffer(buffer))


# Products


def _gemm(call: Call, gemm: Gemm, blocking: Blocking, packs_whole: bool = False) -> Schedule:
    is_thin, is_int8 = isinstance(gemm.rows.count, int), gemm.arithmetic is Arithmetic.INT8
    may_be_gemv = gemm.a.along_k and gemm.k <= DEEPEST_GEMV
    if is_thin and may_be_gemv:
        return replace(call.schedule, form=Form.GEMV, word=blocking.int8_word(gemm.k) if is_int8 else 1)
    s = replace(call.schedule, has_gemv_versions=call.rows_are_sequences and may_be_gemv)
    if may_be_gemv and not (packs_whole or s.split) and all(x.kind == "int4" for x in gemm.weights):
        s = replace(s, repeated_gemv_rows=blocking.int4_gemv_rows)
    k = min(gemm.k, call.bound(s.split.length)) if s.split else gemm.k
    is_narrow = gemm.arithmetic is not Arithmetic.FLOAT32
    may_be_squares = is_narrow and not is_thin and gemm.taps <= MOST_NARROW_TAPS
    if blocking.has_matrix_unit and may_be_squares:
        return _on_matrix_unit(s, gemm, k, blocking)
    is_gathered = gemm.window or not all(factor.along_k for factor in (gemm.a, *gemm.weights))
    # A convolution has chosen already, by the type that it gives its images.
    packs_pairs = gemm.a.kind == "bfloat16" if gemm.gathers_a else blocking.packs_pairs(gemm.k)
    if is_gathered and may_be_squares and packs_pairs:
        return replace(_on_matrix_unit(s, gemm, k, blocking), form=Form.PAIRS, mr=PAIRED_ROWS)
    is_paired = blocking.multiplies_bfloat16 and is_narrow and not (is_thin or is_gathered)
    word = blocking.int8_word(gemm.k) if is_int8 else 1 + (is_paired and gemm.k % 2 == 0)
    # Any number of rows gets the same blocks along K, and so the same sums.
    deepest = max((blocking.kc if gemm.a.along_k else blocking.transposed_kc) // gemm.taps, 1)
    steps = round_up(ceil_div(k // word, ceil_div(k // word, deepest)), COLUMN_RUN)
    s = replace(s, kc=steps * word, word=word)
    return (not packs_whole and _pack_a(s, call, gemm, blocking)) or _pack_b(s, gemm, blocking)


def _pack_a(s: Schedule, call: Call, gemm: Gemm, blocking: Blocking) -> Schedule | None:
    rows, mr = call.bound(gemm.rows.count), max(blocking.tile_rows(2), 12)
    mc = round_up(rows, 32)

    def is_by_rows(weight: Factor) -> bool:
        large = (
            x for x in parts_of(weight, Access) if x.rows and len(x.columns) == 1 and x.varies_along_columns
        )
        first = next(large, None)
        return weight.along_k and first is not None and [type(mode.stride) for mode in first.rows] == [int]

    fits = rows <= blocking.small_m and 4 * mc * gemm.k // s.word <= LARGEST_PACKING
    if not (fits and gemm.a.along_k and all(map(is_by_rows, gemm.weights))) or gemm.window or s.split:
        return None
    if min(branch.n for branch in gemm.branches) < mr:
        return None
    return replace(s, form=Form.PACK_A, mr=mr, mc=mc, nc=math.lcm(mr, blocking.lanes))


def _pack_b(s: Schedule, gemm: Gemm, blocking: Blocking) -> Schedule:
    def work(tile: tuple[int, int]) -> float:
        """A narrow panel wastes less at the edge, but loads more for each multiplication."""
        (mr, vectors), lanes = tile, blocking.lanes
        columns = sum(round_up(branch.n, vectors * lanes) for branch in gemm.branches)
        loads = 1.75 if vectors == 1 else 1 + 0.25 / vectors**2
        return columns * loads * (1 if mr == blocking.mr else 1.15)

    column_bytes = 4 * s.kc // s.word * gemm.taps
    most = LARGEST_PACKING // (blocking.lanes * column_bytes)
    tiles = [(blocking.mr, vectors) for vectors in range(1, blocking.tile_rows(blocking.mr) + 1)]
    tiles.append((4, blocking.tile_rows(4)))
    mr, vectors = min((tile for tile in tiles if tile[1] <= most), key=work)
    nr = vectors * blocking.lanes
    nc = max(min(blocking.block_bytes // column_bytes, blocking.nc) // nr, 1) * nr
    return replace(s, form=Form.PACK_B, mr=mr, nr=nr, mc=blocking.mc, nc=nc)


def _on_matrix_unit(s: Schedule, gemm: Gemm, k: int, blocking: Blocking) -> Schedule:
    word, weights = 4 // ITEM_BYTES[gemm.arithmetic], max(len(branch.weights) for branch in gemm.branches)
    run = word * UNIT_SIDE // 2
    steps, widest = ceil_div(k, run), 2 * blocking.nc
    if steps * gemm.taps > UNIT_MOST_STEPS:
        steps = ceil_div(steps, ceil_div(steps, max(UNIT_BLOCK_STEPS // gemm.taps, 1)))
    if steps * run < gemm.k:  # the sums of a whole task are then kept
        widest //= 2 * weights
    panel_bytes = 4 * UNIT_SIDE * steps * gemm.taps * UNIT_SIDE // 2
    block_bytes = blocking.block_bytes * (3 if blocking.has_matrix_unit else 1)  # which prefetches nothing
    panels = max(min(block_bytes // (weights * panel_bytes), widest // UNIT_SIDE), 1)
    sizes = {"mr": UNIT_SIDE, "nr": UNIT_SIDE, "mc": blocking.mc, "nc": panels * UNIT_SIDE, "kc": steps * run}
    return replace(s, form=Form.MATRIX_UNIT, word=word, **sizes)


# The other stages. Each function gives the fields of its schedule.

Sizes = dict[str, Any]


def _grouped(call: Call, stage: stages.GroupedGemm, blocking: Blocking) -> Sizes:
    return vars(_gemm(call, stage.gemm, replace(blocking, multiplies_bfloat16=False), packs_whole=True))


def _rows_per_task(call: Call, elements: int, blocking: Blocking, unit: int = 1) -> Argument:
    return call.argument(round_up(ceil_div(blocking.task_elements, elements), unit))


def _depthwise(call: Call, stage: stages.Depthwise, blocking: Blocking) -> Sizes:
    last = stage.window.axes[-1]
    width, nr = call.bound(last.windows), max(blocking.lanes, stage.group)
    mr = min(range(8, 3, -1), key=lambda rows: ceil_div(width, rows) * (rows + 1))
    # The weights of `kc` taps stay in registers, beside the sums and one input.
    most = blocking.registers * blocking.lanes // (last.size + mr + 1)
    fits = nr <= most and last.size * stage.group <= 24
    if stage.group == 1 and 2 * nr <= most and stage.branch.n % (2 * nr) == 0:
        nr *= 2  # two vectors then share a look-up
    unit = width if width * stage.branch.n <= 4 * blocking.task_elements else mr
    return {
        "mr": mr,
        "nr": nr,
        "nc": blocking.nc,
        "kc": last.size if fits else 1,
        "mc": _rows_per_task(call, stage.branch.n, blocking, unit),
    }


def _depthwise_gradient(call: Call, stage: stages.DepthwiseGradient, blocking: Blocking) -> Sizes:
    is_wide = stage.group == 1 and stage.channels >= 2 * blocking.lanes  # two vectors then share a look-up
    return {"mr": 4, "nr": 2 * blocking.lanes if is_wide else max(blocking.lanes, stage.group)}


def _pooling(call: Call, stage: stages.MaxPool | stages.MaxPoolGradient, blocking: Blocking) -> Sizes:
    vectors = 2 if stage.channels >= 2 * blocking.lanes else 1  # two chains of comparisons overlap
    return {"nr": vectors * blocking.lanes, "mc": _rows_per_task(call, stage.channels, blocking)}


def _winograd_transform(call: Call, stage: stages.WinogradTransform, blocking: Blocking) -> Sizes:
    return {"mc": _rows_per_task(call, 32 * stage.channels, blocking)}


def _winograd_gemm(call: Call, stage: stages.WinogradGemm, blocking: Blocking) -> Sizes:
    inputs, (kc, nc) = stage.source.channels, (blocking.winograd_kc, blocking.winograd_nc)
    if inputs <= kc and nc < stage.branch.n <= 2 * nc:  # the tiles are then read only once
        nc *= 2
    nr, kc = min(nc, blocking.tile_rows(blocking.mr) * blocking.lanes), ceil_div(inputs, ceil_div(inputs, kc))
    return {"mr": blocking.mr, "nr": nr, "mc": blocking.winograd_mc, "nc": nc, "kc": kc}


def _winograd_gradient(call: Call, stage: stages.WinogradGradient, blocking: Blocking) -> Sizes:
    inputs = stage.source.channels
    nr = min(blocking.tile_rows(blocking.mr), ceil_div(inputs, blocking.lanes)) * blocking.lanes
    return {"mr": blocking.mr, "nr": nr, "kc": 128, "mc": _rows_per_task(call, 32 * inputs, blocking)}


def _attention_tiles(call: Call, stage: object, blocking: Blocking) -> Sizes:
    sizes = {"mc": blocking.attention_queries, "kc": blocking.attention_keys}
    return {"mr": blocking.tile_rows(2), "nr": 2 * blocking.lanes, **sizes}


def _attention(call: Call, stage: stages.Attention, blocking: Blocking) -> Sizes:
    if call.bound(stage.queries) <= GEMV_ROWS:
        return {"form": Form.GEMV, "kc": blocking.decoding_keys}
    form = Form.PLAIN
    if stage.arithmetic is Arithmetic.BFLOAT16 and blocking.packs_pairs(stage.key_width):
        form = Form.MATRIX_UNIT if blocking.has_matrix_unit else Form.PAIRS
    return {"form": form, **_attention_tiles(call, stage, blocking)}


def _transposition(call: Call, stage: stages.Transposition, blocking: Blocking) -> Sizes:
    rows, lanes, elements, side = stage.source.columns, blocking.lanes, 2 * blocking.task_elements, 128
    nc = min(round_up(stage.branch.n, lanes), max(side, elements // rows // side * side))
    return {"mc": min(round_up(rows, lanes), max(elements // nc // lanes, 1) * lanes), "nc": nc}


_SIZES: dict[type, Callable[[Call, Any, Blocking], Sizes]] = {
    stages.GroupedGemm: _grouped,
    stages.Depthwise: _depthwise,
    stages.DepthwiseGradient: _depthwise_gradient,
    stages.MaxPool: _pooling,
    stages.MaxPoolGradient: _pooling,
    stages.WinogradTransform: _winograd_transform,
    stages.WinogradGemm: _winograd_gemm,
    stages.WinogradGradient: _winograd_gradient,
    stages.Attention: _attention,
    stages.FlexAttention: lambda call, stage, blocking: _attention(call, stage.attention, blocking),
    stages.AttentionGradients: _attention_tiles,
    stages.Elementwise: lambda _, __, b: {"nr": min(2 * b.lanes, COLUMN_RUN), "mc": b.task_elements},
    stages.RowReduction: lambda call, stage, b: {"mc": _rows_per_task(call, 2 * stage.columns, b)},
    stages.ColumnReduction: lambda *_: {"nc": 1024},
    stages.Scatter: lambda *_: {"kc": 1024},
    stages.Transposition: _transposition,
    stages.Concatenation: lambda call, stage, b: {"mc": _rows_per_task(call, stage.branch.n, b)},
    stages.RowSwap: lambda *_: {},
}
