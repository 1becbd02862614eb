"""Computes a stage inside the one that reads its results, where the cost model says that this gains.

A row stage can feed another that reads it row by row, or through a window.
No sum changes its order, so fusing changes no result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.accesses import DENSE, Access, SlidingWindow
from torch_disc.kernel_ir.blocking import Blocking, ceil_div, round_up
from torch_disc.kernel_ir.calling import MOST_BUFFERS, SCRATCH_BUFFER_BYTES, SCRATCH_BUFFERS
from torch_disc.kernel_ir.graph import Buffer, Memory, parts_of
from torch_disc.kernel_ir.schedule import ComputeAt
from torch_disc.kernel_ir.stages import Arithmetic, Gemm, RowStage, WinogradGemm, window_of
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call, PendingKernel
from torch_disc.lowering.kernels.frozen import Frozen

LEAST_TILES = 8  # with fewer, threads would wait for each other
RESTARTS = 3  # tiles that follow none of their thread's own, and so compute their halo again
TILE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)  # in slices of an image, or register tiles


@dataclass(eq=False)
class _Link:
    """One stage of a chain, and what it reads of the stage before."""

    op: Operation
    call: Call
    reads: dict[int, int]  # from each such buffer, to the number of that result
    is_by_rows: bool = False  # whether a run of its rows needs just a run of the other's

    @property
    def stage(self) -> Any:
        return self.call.stage

    @property
    def rows(self) -> int:
        return self.call.bound(self.stage.rows.count)

    @property
    def row_bytes(self) -> list[int]:
        return [x.numel // self.rows * x.dtype.itemsize for x in self.op.results]


@dataclass(frozen=True)
class _Plan:
    compute_at: ComputeAt
    saving: float
    tile: int = 0
    period: int = 0


def fuse(block: Block, frozen: Frozen) -> None:
    for chain in _chains(block):
        block.b.pause()
        # For the first n stages: the best saving, and the runs of them that are fused for it.
        best: list[tuple[float, list[tuple[list[_Link], _Plan]]]] = [(0, []), (0, [])]
        for end in range(2, len(chain) + 1):
            choices = [best[-1]]
            for start in range(max(end - SCRATCH_BUFFERS - 1, 0), end - 1):
                (saving, runs), run = best[start], chain[start:end]
                choices += [
                    (saving + p.saving, [*runs, (run, p)]) for p in _plans(run, block.b.blocking, frozen)
                ]
            best.append(max(choices, key=lambda choice: choice[0]))
        for run, plan in best[-1][1]:
            _merge(block, run, plan)


# Which stages can feed which


def _chains(block: Block) -> list[list[_Link]]:
    """In each, a stage is the only reader of the one before it."""
    chains: dict[Operation, list[_Link]] = {}  # by their last stage
    for op, kernel in block.kernels():
        [call] = kernel.calls
        producers = (chains[x.producer][-1] for x in map(_source, op.operands) if x.producer in chains)
        links = {x: _link(op, call, x) for x in producers if _computes_rows(x) and _is_private(x, op)}
        if before := max(links, key=lambda x: (links[x].is_by_rows, x.rows * sum(x.row_bytes)), default=None):
            chains[op] = [*chains.pop(before.op), links[before]]
        else:
            chains[op] = [_Link(op, call, {})]
    return [chain for chain in chains.values() if len(chain) > 1]


def _link(op: Operation, call: Call, before: _Link) -> _Link:
    buffers = ((i, buffer) for i, buffer in enumerate(call.buffers) if buffer.memory is Memory.OPERAND)
    sources = ((i, _source(op.operands[buffer.index - 1])) for i, buffer in buffers)
    link = _Link(op, call, {i: before.op.results.index(x) for i, x in sources if x.producer is before.op})
    link.is_by_rows = _computes_rows(link) and _reads_by_rows(link, before)
    return link


def _source(x: Tensor) -> Tensor:
    while x.producer and x.producer.name == "reshape":
        x = x.producer.operands[0]
    return x


def _computes_rows(link: _Link) -> bool:
    """Whether it can compute any run of its rows."""
    stage, call = link.stage, link.call
    if not isinstance(stage, RowStage) or stage.rows.indices != DENSE or call.schedule.split:
        return False
    if isinstance(stage, Gemm) and (isinstance(stage.rows.count, int) or not stage.a.along_k):
        return False
    return not call.rows_are_sequences and link.rows > 0


def _is_private(producer: _Link, reader: Operation) -> bool:
    """Whether only `reader` reads its results, and each of its rows is one run of each result."""
    results = producer.op.results
    readers = {op for x in results for op in x.users_past_reshapes() if op.name != "reshape"}
    writes = ((i, results[b.index]) for i, b in enumerate(producer.call.buffers) if b.memory is Memory.RESULT)
    return readers == {reader} and all(
        _stays_in_row(producer.call, *write, producer.rows) for write in writes
    )


def _stays_in_row(call: Call, buffer: int, x: Tensor, rows: int, through_window: bool = False) -> bool:
    """Whether each row of an access lies in one of the rows of `x`: its own, or a pixel under its window."""
    if (layout := call.layouts.get(buffer)) is None or x.numel % rows:
        return False
    reach = layout.start + sum((size - 1) * stride for size, stride in (*layout.batches, *layout.columns))
    wanted = () if through_window or rows == 1 else ((rows, x.numel // rows),)
    return reach < x.numel // rows and layout.rows == wanted


def _reads_by_rows(link: _Link, before: _Link) -> bool:
    call, window = link.call, window_of(link.stage)
    reads = {buffer: before.op.results[number] for buffer, number in link.reads.items()}
    if isinstance(link.stage, Gemm) and any(x.buffer in reads for x in parts_of(link.stage.weights, Access)):
        return False
    if window is None:
        return link.rows == before.rows and all(
            _stays_in_row(call, *read, link.rows) for read in reads.items()
        )
    if list(reads) != [call.pixels] or any(axis.spread > 1 or axis.true_windows for axis in window.axes):
        return False
    [(buffer, x)] = reads.items()
    is_pixels = call.bound(window.axes[-1].step) * before.rows == x.numel
    return is_pixels and _stays_in_row(call, buffer, x, before.rows, through_window=True)


# What that gains


def _plans(run: Sequence[_Link], blocking: Blocking, frozen: Frozen) -> Iterator[_Plan]:
    *producers, last = run
    buffers = sum(len(link.op.operands) + 3 for link in run) + len(last.op.results)
    if sum(len(link.op.results) for link in producers) > SCRATCH_BUFFERS or buffers > MOST_BUFFERS:
        return
    first, sizes = producers[0], (x.numel * x.dtype.itemsize for x in producers[0].op.results)
    is_small = max(sizes) <= SCRATCH_BUFFER_BYTES and not isinstance(first.stage, Gemm)
    if len(producers) == 1 and is_small and isinstance(last.stage, Gemm):
        yield _Plan(ComputeAt.WORKER, cost.CALL - first.call.work)
    if not all(link.is_by_rows for link in run[1:]):
        return
    windowed = [(link, window) for link in run[1:] if (window := window_of(link.stage))]
    images, *others = {_images(*pair) for pair in windowed} or {1}
    if others or last.rows % images:
        return
    period, weights = last.rows // images, sum(map(_weight_bytes, run))
    unit = _slice(*windowed[-1])[0] if windowed else 2 * blocking.mr
    for tile in (unit * size for size in TILE_SIZES):
        tiles = images * ceil_div(period, tile)
        if tiles >= LEAST_TILES and (saving := _saving(run, tile, tiles, blocking)) is not None:
            saving -= cost.whole_weights(weights, tiles, blocking.cache_bytes, frozen.directory is not None)
            yield _Plan(ComputeAt.TILE, saving, tile, period if windowed else 0)


def _slice(link: _Link, window: SlidingWindow) -> tuple[int, int]:
    """One step along an image's first axis: its results, and its input's pixels."""
    bound = link.call.bound
    results = math.prod(bound(axis.windows) for axis in window.axes[1:])
    return results, bound(window.axes[0].step) // bound(window.axes[-1].step)


def _images(link: _Link, window: SlidingWindow) -> int:
    return link.rows // _slice(link, window)[0] // link.call.bound(window.axes[0].windows)


def _weight_bytes(link: _Link) -> int:
    if isinstance(stage := link.stage, WinogradGemm):  # half count, since its own tasks read them again too
        return 2 * (stage.tile + 2) ** 2 * stage.source.channels * stage.branch.n
    if not isinstance(gemm := link.stage, Gemm):
        return 0
    columns = sum(branch.n * len(branch.weights) for branch in gemm.branches)
    return 4 * link.call.bound(gemm.batches.count) * columns * gemm.k * gemm.taps


def _saving(run: Sequence[_Link], tile: int, tiles: int, blocking: Blocking) -> float | None:
    """With tiles of so many rows of the last stage. None if what they read does not stay in the cache."""
    held = fresh = unit = tile  # the rows that a stage holds, that it adds for a tile, and a divisor of both
    held_bytes = 0
    saving = -cost.tiling(sum(link.call.work for link in run), tiles, len(run))
    saving -= _ragged_work(run[-1], fresh, blocking)
    for link, producer in zip(run[:0:-1], run[-2::-1], strict=True):
        if window := window_of(link.stage):
            (results, pixels), axis = _slice(link, window), window.axes[0]
            stride, reach = link.call.bound(axis.stride), (axis.size - 1) * link.call.bound(axis.dilation)
            slices = ceil_div(held, results) + bool(unit % results)
            held, unit = ((slices - 1) * stride + reach + 1) * pixels, pixels
            fresh = ceil_div(fresh, results) * stride * pixels
        held_bytes += held * sum(producer.row_bytes)
        saving += cost.round_trip(producer.rows * sum(producer.row_bytes), blocking.cache_bytes)
        saving -= RESTARTS * max(held - fresh, 0) * producer.call.work / producer.rows
        saving -= _ragged_work(producer, fresh, blocking)
    return saving if held_bytes <= min(blocking.cache_bytes // 2, SCRATCH_BUFFER_BYTES) else None


def _ragged_work(link: _Link, rows: int, blocking: Blocking) -> float:
    """What a product wastes when each of its runs of that many rows ends within a register tile."""
    if not isinstance(link.stage, Gemm):
        return 0
    is_on_unit = blocking.has_matrix_unit and link.stage.arithmetic is not Arithmetic.FLOAT32
    return link.call.work * (round_up(rows, 32 if is_on_unit else blocking.mr // 2) / rows - 1)


def _merge(block: Block, run: Sequence[_Link], plan: _Plan) -> None:
    """One placeholder takes the place of them all."""
    b, last, operands, scratch = block.b, run[-1], list[Tensor](), list[Buffer]()
    count = 0
    for link in run:
        earlier = scratch
        sizes = [] if link is last else link.row_bytes
        scratch = [Buffer(Memory.SCRATCH, count + i, size) for i, size in enumerate(sizes)]
        count += len(scratch)
        for number, buffer in enumerate(link.call.buffers):
            if earlier and number in link.reads:
                link.call.buffers[number] = earlier[link.reads[number]]
            elif buffer.memory is Memory.OPERAND:
                operands.append(link.op.operands[buffer.index - 1])
                link.call.buffers[number] = Buffer(Memory.OPERAND, len(operands))
            elif scratch:
                link.call.buffers[number] = scratch[buffer.index]
        if scratch:
            link.call.schedule = replace(link.call.schedule, compute_at=plan.compute_at)
    if plan.compute_at is ComputeAt.TILE:
        period = last.call.argument(plan.period) if plan.period else last.stage.rows.count
        last.call.schedule = replace(last.call.schedule, tile=last.call.argument(plan.tile), period=period)
    types = [(x.dtype, x.true_shape) for x in last.op.results]
    results = b.emit_many("custom_call", list(map(b.value, operands)), types)
    b.kernel_calls[b.operations[-1]] = PendingKernel([link.call for link in run], len(operands), [])
    block.replace([last.op], (), b.operations[-1:], dict(zip(last.op.results, results, strict=True)))
