"""Attention's two products, for a block of keys and a panel of queries.

Scores are [key][query] and sums are [feature][query], so no sum of the softmax crosses lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from torch_disc.kernel_ir.accesses import BFLOAT16_PAIR
from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.schedule import PAIRED_ROWS, Form, Schedule
from torch_disc.kernel_ir.stages import Attention
from torch_disc.runtime.kernels import amx, vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import FormulaRow
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.microkernel import Microkernel
from torch_disc.runtime.kernels.stages.attention.heads import Head
from torch_disc.runtime.kernels.tiles import Tile, skewed

Weigh = Callable[[Val], list[Val]]  # from a key to its weights for the panel, in vectors


class VectorProducts:
    def __init__(self, k: Kernel, a: Attention, schedule: Schedule, scale: Val) -> None:
        self.k, self.a, self.schedule, self.scale = k, a, schedule, scale
        self.key_words, self.value_width = round_up(a.key_width, k.lanes), round_up(a.value_width, k.lanes)
        self.keys, self.values = (k.scratch(schedule.kc, n) for n in (self.key_words, self.value_width))
        self.scores = k.scratch(schedule.kc, schedule.nr)

    def pack_queries(self, rows: Sequence[FormulaRow], panel: Tile) -> None:
        def scaled(row: FormulaRow) -> vectors.Read:
            return lambda column, ragged: row.reader()(column, ragged) * self.scale

        vectors.copy_transposed(self.k, list(map(scaled, rows)), panel, self.a.key_width)

    def copy_block(self, head: Head, first: Val, count: Val) -> None:
        """As float32, and side by side: their own stride may leave them few places in the cache."""
        k, a = self.k, self.a
        for key in k.range(0, count):
            vectors.copy(k, head.row(a.key, first + key).reader(), self.keys[key], a.key_width)
            vectors.copy(k, vectors.reader(head[a.value][first + key]), self.values[key], a.value_width)

    def score(self, queries: Tile, keys: Val) -> None:
        k, s = self.k, self.schedule
        for key in k.range(0, keys, s.mr):
            Microkernel(s.mr, s.nr)(k, self.keys[key:], queries, self.scores[key:], self.a.key_width)

    def store_weights(self, keys: Val, weigh: Weigh) -> None:
        for key in self.k.range(0, keys):
            for i, weights in enumerate(weigh(key)):
                self.scores[key, i * self.k.lanes].write(weights)

    def add_values(self, keys: Val, sums: Tile) -> None:
        k, s, width = self.k, self.schedule, self.a.value_width
        whole = width // s.mr * s.mr
        for start, stop, height in ((0, whole, s.mr), (whole, width, width - whole or 1)):
            for feature in k.range(start, stop, height):
                Microkernel(height, s.nr)(k, self.values.T[feature:], self.scores, sums[feature:], keys, True)


class MatrixUnitProducts:
    """The weights are rounded to bfloat16, as in eager."""

    def __init__(self, k: Kernel, a: Attention, schedule: Schedule, scale: Val) -> None:
        self.k, self.a, self.scale, self.steps = k, a, scale, ceil_div(a.key_width, amx.PAIRED)
        self.key_words, self.value_width = self.steps * amx.HALF, round_up(a.value_width, amx.SIDE)
        self.keys = k.scratch(schedule.kc, skewed(self.key_words))
        self.values = k.scratch(self.value_width, skewed(schedule.kc // 2))  # [feature][word]
        self.scores, self.panel = (k.scratch(n, amx.SIDE) for n in (schedule.kc, schedule.kc // 2))

    def pack_queries(self, rows: Sequence[FormulaRow], panel: Tile) -> None:
        for column, ragged in vectors.runs(self.k, self.a.key_width, lanes=amx.PAIRED):
            square = [row.words(self.a.query, column, ragged) for row in rows]
            vectors.store_transposed(self.k, square, panel, column // 2)

    def copy_block(self, head: Head, first: Val, count: Val) -> None:
        k, a = self.k, self.a
        for key in k.range(0, count):
            row = head.row(a.key, first + key)
            for column, ragged in vectors.runs(k, a.key_width, lanes=amx.PAIRED):
                self.keys[key, column // 2].store(row.words(a.key, column, ragged))
        for start in k.range(0, a.value_width, amx.SIDE):
            part, width = head[a.value][:, start:], k.min(amx.SIDE, a.value_width - start)

            def value(key: Val, part: Tile = part) -> vectors.Read:
                return vectors.reader(part[first + key])

            amx.pack_a_across(k, value, count, self.panel, self.values[start:], a.value_width, width)

    def score(self, queries: Tile, keys: Val) -> None:
        k = self.k
        for key in k.range(0, keys, amx.SIDE):
            self.multiply(self.keys[key:], queries, self.scores[key:], self.steps)
        for key in k.range(0, keys):
            for half in (self.scores[key, 0], self.scores[key, amx.HALF]):
                half.write(half.read() * self.scale)

    def store_weights(self, keys: Val, weigh: Weigh) -> None:
        k = self.k
        for key in k.range(keys, round_up(keys, amx.PAIRED)):
            self.scores[key].write(k.floats(-math.inf, amx.SIDE))
        for word in k.range(0, ceil_div(keys, amx.PAIRED) * amx.HALF):
            for i, pair in enumerate(zip(weigh(2 * word), weigh(2 * word + 1), strict=True)):
                # Whatever this makes of a NaN, that shows in the weights' total.
                even, odd = (amx.before_truncation(k, x) for x in pair)
                self.panel[word, i * amx.HALF].store(amx.joined(k, even, odd))

    def add_values(self, keys: Val, sums: Tile) -> None:
        for feature in self.k.range(0, self.value_width, amx.SIDE):
            steps = ceil_div(keys, amx.PAIRED)
            self.multiply(self.values[feature:], self.panel, sums[feature:], steps, True)

    def multiply(self, a: Tile, b: Tile, c: Tile, steps: Int, adds: bool = False) -> None:
        amx.multiply(self.k, a, b, c, steps, adds)


class PairProducts(MatrixUnitProducts):
    """The same packing, for vectors that multiply pairs of bfloat16."""

    def multiply(self, a: Tile, b: Tile, c: Tile, steps: Int, adds: bool = False) -> None:
        microkernel = Microkernel(PAIRED_ROWS, amx.SIDE, BFLOAT16_PAIR)
        for row in self.k.range(0, amx.SIDE, PAIRED_ROWS):
            microkernel(self.k, a[row:], b, c[row:], steps * amx.HALF, adds)


PRODUCTS: dict[Form, type[VectorProducts | MatrixUnitProducts]] = {
    Form.PLAIN: VectorProducts,
    Form.MATRIX_UNIT: MatrixUnitProducts,
    Form.PAIRS: PairProducts,
}
