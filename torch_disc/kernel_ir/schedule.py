"""How a stage is computed. Sizes have BLIS's names: mr by nr in registers, and mc, nc and kc in caches."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from torch_disc.kernel_ir.accesses import ITEM_BYTES, Number
from torch_disc.kernel_ir.blocking import CACHE_LINE, ceil_div, round_up
from torch_disc.kernel_ir.stages import Attention, Gemm, WinogradGemm

MOST_KEY_PARTS = 8  # into which attention for a few queries splits its keys
PAIRED_ROWS = 8  # of a register tile, where vectors stand in for a matrix unit


class Form(enum.StrEnum):
    PLAIN = enum.auto()  # the stage has only one
    GEMV = enum.auto()  # a few rows, so the weight or the keys are read once, where they lie
    PACK_A = enum.auto()  # the rows are packed, and the weight passes by them
    PACK_B = enum.auto()  # the weight is packed, and the rows pass by it
    MATRIX_UNIT = enum.auto()  # the same, on AMX
    PAIRS = enum.auto()  # packed as for AMX, and multiplied in vectors of bfloat16 pairs


class ComputeAt(enum.StrEnum):
    """Where a stage runs, as in Halide."""

    ROOT = enum.auto()  # in tasks of its own
    TILE = enum.auto()  # inside each task of the next stage, for just the rows that the task reads
    WORKER = enum.auto()  # whole, in every thread, before the next stage's tasks


@dataclass(frozen=True)
class Split:
    """Split-K: each part reduces `length` indices into a copy of the results, `stride` after the last."""

    parts: Number
    length: Number
    stride: Number


@dataclass(frozen=True)
class Schedule:
    """No choice depends on the number of threads, and only `kc` and `split` change the order of a sum."""

    form: Form = Form.PLAIN
    mr: int = 0
    nr: int = 0
    mc: Number = 0  # the most rows of a task
    nc: int = 0
    kc: int = 0
    word: int = 1  # how many steps along K one multiplication takes from four bytes
    has_gemv_versions: bool = False  # a call with few rows takes that form
    repeated_gemv_rows: int = 0  # and one with up to this many takes it for a few rows at a time
    split: Split | None = None
    workspace: int | None = None  # the buffer that a first phase fills, such as with all the packed weights
    compute_at: ComputeAt = ComputeAt.ROOT
    # With other stages inside its tasks: the rows of a task, and those of one image, which no task crosses.
    tile: Number = 0
    period: Number = 0


def panel_words(gemm: Gemm, schedule: Schedule) -> int:
    """Of `nr` columns and `kc` steps of a packed weight, with all their taps."""
    return gemm.taps * schedule.kc // schedule.word * schedule.nr


def packed_words(gemm: Gemm, schedule: Schedule, n: int) -> int:
    """Of one batch of one weight."""
    return ceil_div(gemm.k, schedule.kc) * ceil_div(n, schedule.nr) * panel_words(gemm, schedule)


def winograd_block_words(stage: WinogradGemm, schedule: Schedule) -> int:
    """Of `nc` outputs and `kc` inputs at every point. The points are a cache line apart, to share no set."""
    return (stage.tile + 2) ** 2 * (schedule.nc * schedule.kc + CACHE_LINE // ITEM_BYTES["float32"])


def softmax_state_words(stage: Attention, lanes: int) -> int:
    """Of one query and one part of the keys: a vector for the maximum, one for the total, and the sums."""
    return 2 * lanes + round_up(stage.value_width, lanes)
