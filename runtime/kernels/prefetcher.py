"""Walks over memory that will be wanted next, a little at each step of a microkernel."""

from __future__ import annotations

from torch_disc.kernel_ir.blocking import CACHE_LINE
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import Code, Int, Val
from torch_disc.runtime.kernels.tiles import Tile

_AT, _END, _IS_BUSY, _ROWS, _LENGTH, _STRIDE = _FIELDS = range(6)


class Prefetcher:
    def __init__(self, k: Code) -> None:
        self.k, self.state = k, vectors.local(k, len(_FIELDS), dtype="int64")
        self.start(self.state, 0, 0)

    def is_idle(self) -> Val:
        return self.state[_IS_BUSY].load().eq(0)

    def start(self, tile: Tile, rows: Int, columns: Int) -> None:
        """Over that many of the tile's first rows and columns."""
        k, length = self.k, self.k.index(columns * tile.item_bytes)
        is_one_run = length.eq(tile.byte_stride())  # a walk loses up to a step at the end of each row
        length, rows = k.select(is_one_run, length * rows, length), k.select(is_one_run, k.min(rows, 1), rows)
        values = tile.address, tile.address + length, k.select(rows > 0, 1, 0), rows, length
        for field, value in enumerate((*values, tile.byte_stride())):
            self.state[field].store(value)


class Walk:
    """A Prefetcher inside a microkernel, with what each step needs in registers."""

    def __init__(self, k: Code, state: Val, cache_lines: int) -> None:
        self.k, self.state, self.step_bytes = k, Tile(k, state, "int64"), cache_lines * CACHE_LINE
        self.at, self.end = (k.variable(self.state[field].as_type("pointer").load()) for field in (_AT, _END))
        self.pace = k.variable(self.state[_IS_BUSY].load() * self.step_bytes)

    def step(self) -> None:
        k, state = self.k, self.state
        Tile(k, self.at.value, "uint8").prefetch(self.step_bytes)
        self.at.value += self.pace.value
        with k.when(self.at.value > self.end.value):
            rows, length, stride = (state[field].load() for field in (_ROWS, _LENGTH, _STRIDE))
            state[_ROWS].store(rows - 1)
            state[_IS_BUSY].store(k.select(rows > 1, 1, 0))
            self.pace.value = k.select(rows > 1, self.pace.value, 0)
            self.end.value += k.select(rows > 1, stride, 0)
            self.at.value = self.end.value + -length

    def save(self) -> None:
        self.state[_AT].store(self.at.value)
        self.state[_END].store(self.end.value)
