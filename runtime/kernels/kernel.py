"""What a stage's code is given: its buffers as tiles, its arguments, and scratch memory."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch_disc.errors import KernelError
from torch_disc.kernel_ir.accesses import ITEM_BYTES, Access, Argument, Axis, Extent, Number
from torch_disc.kernel_ir.blocking import CACHE_LINE, round_up
from torch_disc.kernel_ir.calling import SCRATCH_BUFFER_BYTES, STAGE_SCRATCH_BYTES
from torch_disc.kernel_ir.graph import Buffer, KernelGraph, Memory
from torch_disc.runtime.kernels.code import POINTER, VOID, Code, Int, Module, Val
from torch_disc.runtime.kernels.tiles import Stride, Tile


class Memories:
    """One call's table of buffers and one thread's scratch memory, inside some function."""

    def __init__(self, k: Code, graph: KernelGraph, table: Val, scratch: Val) -> None:
        self.k, self.graph, self._scratch = k, graph, scratch
        self.table = Tile(
            k, table, "pointer"
        )  # the operands, the results, then each stage's prepared weights
        self.first_rows = Tile(k, scratch, "int64")  # the row that each scratch buffer now starts with

    def number(self, stage: int, number: Number) -> Any:
        if not isinstance(number, Argument):
            return number
        return self.argument(self.graph.stages[stage].first_argument + number.index)

    def argument(self, index: int) -> Val:
        k = self.k
        return k.once(("argument", index), lambda: Tile(k, self.table[0].load(), "int64")[index].load())

    def slot(self, stage: int, buffer: Buffer) -> Tile:
        """Where the table has its address."""
        if buffer.memory is Memory.PREPARED:
            return self.table[self.graph.operands + self.graph.results + stage]
        return self.table[buffer.index + (self.graph.operands if buffer.memory is Memory.RESULT else 0)]

    def held_rows(self, buffer: Buffer) -> Tile:
        """A scratch buffer, as [row][byte]."""
        start = CACHE_LINE + STAGE_SCRATCH_BYTES + buffer.index * SCRATCH_BUFFER_BYTES
        return Tile(self.k, self._scratch + start, "uint8", (buffer.row_bytes, 1))

    def address(self, stage: int, buffer: Buffer) -> Val:
        """For a scratch buffer, where the whole tensor would start. So a stage need not know which it has."""
        if buffer.memory is Memory.SCRATCH:
            return self.held_rows(buffer)[-self.first_rows[buffer.index].load()].address
        return self.slot(stage, buffer).load()

    def stage_scratch(self, start: int) -> Val:
        return self._scratch + (CACHE_LINE + start)


class Kernel(Code):
    """A function of one stage. It takes the table and the scratch memory, and then its `extra` parameters."""

    def __init__(
        self, module: Module, name: str, graph: KernelGraph, stage: int, extra: Sequence[str]
    ) -> None:
        super().__init__(module, f"{name}.{stage}", VOID, [POINTER, POINTER, *extra], public=False)
        module.add(self)
        table, scratch, *self.extra = self.parameters
        self.memories = Memories(self, graph, table, scratch)
        self.part: Int = 0  # of a split reduction, which the driver sets for each task
        self._stage, self._scheduled, self._used = stage, graph.stages[stage], 0

    def number(self, number: Number) -> Any:
        return self.memories.number(self._stage, number)

    def offset(self, axis: Axis, index: Int) -> Any:
        """In elements."""
        total: Any = 0
        for mode in reversed(axis[1:]):
            index, within = self.divmod(index, self.number(mode.size))
            total += within * self.number(mode.stride)
        return total + index * self.number(axis[0].stride) if axis else 0

    def index_in(self, extent: Extent, number: Int) -> Any:
        return self.offset(extent.indices, number)

    def part_of(self, length: Int) -> tuple[Any, Any]:
        """The start and the end of what this task reduces, out of so many indices."""
        if (split := self._scheduled.schedule.split) is None:
            return 0, length
        start = self.min(self.part * self.number(split.length), length)
        return start, self.min(start + self.number(split.length), length)

    def buffer(self, number: int, dtype: str) -> Tile:
        buffer, split = self._scheduled.buffers[number], self._scheduled.schedule.split
        whole = Tile(self, self.once(buffer, lambda: self.memories.address(self._stage, buffer)), dtype)
        if split and buffer.memory is Memory.RESULT:
            return whole[self.part * self.number(split.stride) :]
        return whole

    def is_in_cache(self, access: Access) -> bool:
        """Whether it lies between two fused stages."""
        return self._scheduled.buffers[access.buffer].memory is Memory.SCRATCH

    def tile(self, access: Access) -> Tile:
        """As [batch][row][column]."""
        rows = functools.partial(self._gathered, access) if access.gather else self._stride(access.rows)
        start = self.buffer(access.buffer, access.dtype)[self.number(access.start)]
        return start.strided(self._stride(access.batches), rows, self._stride(access.columns))

    def flat(self, access: Access) -> Tile:
        """Its elements in the order of memory."""
        return self.tile(access).strided(1)

    def _stride(self, axis: Axis) -> Stride:
        if len(axis) > 1:
            return functools.partial(self.offset, axis)
        return self.number(axis[0].stride) if axis else 0

    def _gathered(self, access: Access, row: Int) -> Int:
        assert access.gather
        index = self.tile(access.gather.indices)[0, row].index()
        return self.offset(access.rows, self.min(self.max(index, 0), self.number(access.gather.last)))

    def has_scratch(self, *shape: int) -> bool:
        return math.prod(shape) * ITEM_BYTES["float32"] <= STAGE_SCRATCH_BYTES - self._used

    def scratch(self, *shape: int, dtype: str = "float32") -> Tile:
        """Memory of this thread's own, which holds anything at first."""
        start = self._used
        self._used += round_up(math.prod(shape) * ITEM_BYTES[dtype], CACHE_LINE)
        if self._used > STAGE_SCRATCH_BYTES:
            raise KernelError(f"A stage needs more than {STAGE_SCRATCH_BYTES} bytes of scratch memory.")
        return Tile.dense(self, self.once(object(), lambda: self.memories.stage_scratch(start)), dtype, shape)

    @contextlib.contextmanager
    def instead(self, condition: Val) -> Iterator[None]:
        """The code inside replaces all that follows when `condition` holds, so the two share scratch."""
        used = self._used
        with self.when(condition):
            yield
            self.finish()
        self._used = used
