"""One head of attention: its tensors, and its two products for a block of keys and a panel of queries.

Scores are [key][query] and sums are [feature][query], so no sum of the softmax crosses lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch_disc.kernel_specs import ITEM_BYTES, Access, Attention
from torch_disc.runtime.kernels import amx, vectors
from torch_disc.runtime.kernels.code import FLOAT, SHORT, WORD, Int, Val, ceil_div, round_up
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.processors import CACHE_LINE, line_stride
from torch_disc.runtime.kernels.tiles import Tile, tile_height

KEYS = 96  # of a block: whole tiles and whole vectors

Weigh = Callable[[Val], list[Val]]  # from a key to its weights, in two vectors


class Head:
    """The tensors of one batch."""

    def __init__(self, k: Kernel, accesses: Sequence[Access | None], batch: Int) -> None:
        self.k, self.starts = k, {access: k.start_of(access, batch) for access in accesses if access}

    def address(self, access: Access, line: Int, column: Any = 0) -> Val:
        return self.k.line_of(access, self.starts[access], line) + column * ITEM_BYTES[access.dtype]

    def read(self, access: Access, line: Int, column: Int, count: Int | None) -> Val:
        return vectors.read(self.k, self.address(access, line, column), access.dtype, self.k.lanes, count)

    def write(self, access: Access, line: Int, column: Int, x: Val, count: Int | None) -> None:
        x = x if access.dtype == "float32" else vectors.rounded(self.k, x, access.dtype)
        vectors.write(self.k, self.address(access, line, column), access.dtype, x, count)


def products_for(k: Kernel, a: Attention, scale: Val) -> InVectors | OnAmx:
    is_bfloat16 = a.query.dtype == a.key.dtype == a.value.dtype == a.result.dtype == "bfloat16"
    return (OnAmx if k.processor.has_amx and is_bfloat16 else InVectors)(k, a, scale)


class InVectors:
    def __init__(self, k: Kernel, a: Attention, scale: Val) -> None:
        self.k, self.a, self.scale = k, a, scale
        self.height, self.stride = tile_height(k.processor, 2), 8 * k.lanes
        self.depth, self.width = round_up(a.depth, k.lanes), round_up(a.width, k.lanes)
        self.key_block, self.value_block = (k.scratch(4 * KEYS * n) for n in (self.depth, self.width))
        self.scores = k.scratch(KEYS * self.stride)

    def pack_queries(self, head: Head, lines: Sequence[Val], target: Val) -> None:
        k, a = self.k, self.a
        vectors.transpose_lines(
            k,
            lambda i, column, ragged: head.read(a.query, lines[i], column, ragged) * self.scale,
            vectors.runs(k, a.depth, a.depth, k.lanes),
            target,
            self.stride,
        )

    def stage(self, head: Head, first: Val, count: Val) -> None:
        """As float32, and side by side: their own stride may leave them few places in the cache."""
        k, a = self.k, self.a
        for key in k.range(0, count):
            for access, length, block in (
                (a.key, a.depth, self.key_block),
                (a.value, a.width, self.value_block),
            ):
                target = block + key * (4 * round_up(length, k.lanes))
                for column, ragged in vectors.runs(k, length, length, k.lanes):
                    k.store(target + column * 4, head.read(access, first + key, column, ragged))

    def score(self, queries: Val, keys: Val) -> None:
        k, tile = self.k, Tile(self.height, 2, self.stride, self.stride, 4 * self.depth)
        for key in k.range(0, keys, self.height):
            lines = [self.key_block + key * (4 * self.depth)]
            tile(k, lines, queries, self.a.depth, self.scores + key * self.stride)

    def store_weights(self, keys: Val, weigh: Weigh) -> None:
        for key in self.k.range(0, keys):
            for i, weights in enumerate(weigh(key)):
                self.k.store(self.scores + (key * self.stride + i * 4 * self.k.lanes), weights)

    def add_values(self, keys: Val, sums: Val) -> None:
        k, width = self.k, self.a.width
        whole = width // self.height * self.height
        for start, stop, height in ((0, whole, self.height), (whole, width, width - whole or 1)):
            tile = Tile(height, 2, self.stride, self.stride, 4, 4 * self.width)
            for column in k.range(start, stop, height):
                tile(k, [self.value_block + 4 * column], self.scores, keys, sums + column * self.stride, True)


class OnAmx:
    """The weights are rounded to bfloat16, as in eager. `depth` counts words."""

    def __init__(self, k: Kernel, a: Attention, scale: Val) -> None:
        self.k, self.a, self.scale, self.square = k, a, scale, amx.Square(amx.PANEL_STRIDE)
        self.steps = ceil_div(a.depth, amx.PAIRED)
        self.depth, self.width = self.steps * amx.HALF, round_up(a.width, amx.SIDE)
        self.key_stride, self.value_stride = map(line_stride, (self.steps, KEYS // amx.PAIRED))
        self.key_block = k.scratch(KEYS * self.key_stride)
        self.value_block = k.scratch(self.width * self.value_stride)
        self.scores, self.panel = (k.scratch(n * amx.PANEL_STRIDE) for n in (KEYS, KEYS // 2))

    def words(self, address: Val, ragged: int | None) -> Val:
        return self.k.bits(self.k.load(address, SHORT, amx.PAIRED, ragged), FLOAT)

    def pack_queries(self, head: Head, lines: Sequence[Val], target: Val) -> None:
        k, a = self.k, self.a
        for column, ragged in vectors.runs(k, a.depth, a.depth, amx.PAIRED):
            square = [self.words(head.address(a.query, line, column), ragged) for line in lines]
            amx.store_turned(k, square, target + column // amx.PAIRED * amx.STEP_BYTES, amx.PANEL_STRIDE)

    def stage(self, head: Head, first: Val, count: Val) -> None:
        k, a = self.k, self.a
        for key in k.range(0, count):
            for column, ragged in vectors.runs(k, a.depth, a.depth, amx.PAIRED):
                words = self.words(head.address(a.key, first + key, column), ragged)
                k.store(self.key_block + (key * self.key_stride + 2 * column), words)
        for start in k.range(0, a.width, amx.SIDE):

            def value(key: Val) -> amx.Read:
                return lambda column, ragged: head.read(a.value, first + key, start + column, ragged)  # noqa: B023

            columns, target = k.min(amx.SIDE, a.width - start), self.value_block + start * self.value_stride
            amx.pack_lines_across(k, value, count, columns, a.width, self.panel, target, self.value_stride)

    def score(self, queries: Val, keys: Val) -> None:
        k = self.k
        for key in k.range(0, keys, amx.SIDE):
            lines, scores = self.key_block + key * self.key_stride, self.scores + key * amx.PANEL_STRIDE
            self.square(k, lines, self.key_stride, queries, self.steps, scores)
        for key in k.range(0, keys):
            for at in (self.scores + (key * amx.PANEL_STRIDE + half) for half in (0, CACHE_LINE)):
                k.store(at, k.load(at, FLOAT, k.lanes) * self.scale)

    def store_weights(self, keys: Val, weigh: Weigh) -> None:
        k = self.k
        for key in k.range(keys, round_up(keys, amx.PAIRED)):
            k.store(self.scores + key * amx.PANEL_STRIDE, k.floats(-math.inf, amx.SIDE))
        for word in k.range(0, ceil_div(keys, amx.PAIRED) * amx.HALF):
            for i, pair in enumerate(zip(weigh(2 * word), weigh(2 * word + 1), strict=True)):
                # Half a last place is added, and the rest cut off. A NaN shows in the weights' total anyway.
                even, odd = (k.bits(k.bits(x, WORD) + 0x8000, FLOAT) for x in pair)
                k.store(self.panel + (word * amx.PANEL_STRIDE + i * CACHE_LINE), amx.joined(k, even, odd))

    def add_values(self, keys: Val, sums: Val) -> None:
        k, steps = self.k, ceil_div(keys, amx.PAIRED)
        for column in k.range(0, self.width, amx.SIDE):
            lines, own = self.value_block + column * self.value_stride, sums + column * amx.PANEL_STRIDE
            self.square(k, lines, self.value_stride, self.panel, steps, own, True)
