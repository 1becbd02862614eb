"""Typed memory. Stages index it by element, and no other file turns an index into bytes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from torch_disc.kernel_ir.accesses import BFLOAT16_PAIR, BIASED_QUAD, INT8_PAIR, INT8_QUAD, ITEM_BYTES
from torch_disc.kernel_ir.blocking import CACHE_LINE, ceil_div
from torch_disc.runtime.kernels.code import BYTE, FLOAT, HALF, INDEX, POINTER, SHORT, WORD, Code, Int, Val

Stride: TypeAlias = "Int | Callable[[Any], Int]"  # in elements, or a function from an index to its offset

ELEMENTS = {
    "bool": BYTE, "int8": BYTE, "uint8": BYTE, "int16": SHORT, "int32": WORD, "int64": INDEX,
    "pointer": POINTER, "bfloat16": SHORT, "float16": HALF, "float32": FLOAT, BFLOAT16_PAIR: FLOAT,
    INT8_QUAD: FLOAT, BIASED_QUAD: WORD,
}  # fmt: skip
QUAD_BIAS = -0x7F7F7F80  # 128 in each byte


@dataclass(frozen=True, eq=False)
class Tile:
    """`tile[i]` drops the first axis, and `tile[i:]` keeps it. Loads and stores use the first element."""

    k: Code
    address: Val
    dtype: str
    strides: tuple[Stride, ...] = (1,)

    @classmethod
    def dense(cls, k: Code, address: Val, dtype: str, shape: Sequence[Int]) -> Tile:
        strides = itertools.accumulate(reversed(shape[1:]), operator.mul, initial=1)
        return cls(k, address, dtype, tuple(strides)[::-1])

    def __getitem__(self, index: Any) -> Tile:
        indices = index if isinstance(index, tuple) else (index,)
        address, kept = self.address, []
        for at, stride in zip(indices, self.strides[: len(indices)], strict=True):
            if isinstance(at, slice):
                kept.append(stride)
                at = 0 if at.start is None else at.start
            if not _is_zero(at) and not _is_zero(stride):
                address += (stride(at) if callable(stride) else at * stride) * self.item_bytes
        return Tile(self.k, address, self.dtype, (*kept, *self.strides[len(indices) :]))

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def T(self) -> Tile:
        return self.strided(*self.strides[::-1])

    def strided(self, *strides: Stride) -> Tile:
        return replace(self, strides=strides)

    def unflatten(self, *sizes: Int) -> Tile:
        """Splits the last axis, which is dense."""
        return self.strided(*self.strides[:-1], *Tile.dense(self.k, self.address, self.dtype, sizes).strides)

    def at(self, address: Val) -> Tile:
        """The same type and layout, somewhere else."""
        return replace(self, address=address)

    def as_type(self, dtype: str) -> Tile:
        return replace(self, dtype=dtype)

    def byte_stride(self, axis: int = 0) -> Any:
        stride = self.strides[axis]
        assert not callable(stride)
        return stride * self.item_bytes

    def load(self, lanes: int = 0, count: Int | None = None) -> Val:
        """As it is stored. With a `count`, the lanes past that are zero, and their memory is not touched."""
        return self.k.load(self.address, ELEMENTS[self.dtype], lanes, count)

    def gather(self, offsets: Val) -> Val:
        """The element at each of a vector of offsets, as it is stored."""
        return self.k.gather(self.address, offsets * self.item_bytes, ELEMENTS[self.dtype])

    def store(self, value: Int, count: Int | None = None) -> None:
        self.k.store(self.address, value, count)

    def read(self, count: Int | None = None, lanes: int | None = None) -> Val:
        """A vector of float32, or of truth values. An int32 or a narrow word travels as a float32's bits."""
        k, lanes = self.k, self.k.lanes if lanes is None else lanes
        if self.dtype == INT8_PAIR:
            return k.bits(k.cast(k.load(self.address, BYTE, 2 * lanes, count and 2 * count), SHORT), FLOAT)
        x = self.load(lanes, count)
        if self.dtype == "int32":
            return k.bits(x, FLOAT)
        if self.dtype == BIASED_QUAD:
            return k.bits(x ^ QUAD_BIAS, FLOAT)
        if self.dtype == "bool":
            return x.ne(0)
        if self.dtype == "bfloat16":
            return k.bits(k.cast(x, WORD, signed=False) << 16, FLOAT)
        return k.cast(k.cast(x, WORD, self.dtype == "int8") if x.element == BYTE else x, FLOAT)

    def write(self, x: Val, count: Int | None = None) -> None:
        """`x` holds values of this type already, or for int32 their bits."""
        k = self.k
        if self.dtype == "bfloat16":
            x = k.bits(x, WORD) >> 16
        elif self.dtype in ("int8", "uint8"):
            x = k.cast(x, WORD)
        self.store(x if self.dtype == "int32" else k.cast(x, ELEMENTS[self.dtype], signed=False), count)

    def add(self, x: Val, count: Int | None = None) -> None:
        self.write(self.read(count, x.lanes) + x, count)

    def broadcast(self, lanes: int | None = None) -> Val:
        return self.k.splat(self.read(lanes=0), lanes)

    def index(self) -> Val:
        """A signed integer, as int64."""
        return self.k.cast(self.load(), INDEX)

    def fill(self, count: Int, number: float = 0.0) -> None:
        """Of float32, in whole vectors."""
        for column in self.k.range(0, count, self.k.lanes):
            self[column].write(self.k.floats(number))

    def copy_from(self, source: Tile, count: Int) -> None:
        """The two may overlap."""
        self.k.call("memmove", [self.address, source.address, count * self.item_bytes], POINTER)

    def prefetch(self, count: int, ahead_bytes: Int = 0, level: int = 2) -> None:
        for offset in range(0, count * self.item_bytes, CACHE_LINE):
            self.k.prefetch(self.address + (ahead_bytes + offset), level)


def skewed(words: int) -> int:
    """At least so many, in an odd number of cache lines, so that rows do not compete for one cache set."""
    per_line = CACHE_LINE // ITEM_BYTES["float32"]
    return (ceil_div(words, per_line) | 1) * per_line


def _is_zero(number: object) -> bool:
    return isinstance(number, int) and number == 0
