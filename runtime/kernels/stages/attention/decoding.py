"""Attention for a few queries. Vectors run over features, and keys and values are read where they lie.

With a workspace, blocks of `kc` keys are dealt out in turn to a few parts, as in flash decoding. A task takes
one part for all the heads that share those keys, and a second phase merges the parts. Dealing in turn shares
the work even where a cache is mostly masked, and makes the sums independent of its length.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.schedule import MOST_KEY_PARTS, softmax_state_words
from torch_disc.kernel_ir.stages import GEMV_ROWS
from torch_disc.runtime.kernels import elementary, vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.stages.attention.heads import FLOOR, Forward, Head, write_rounded
from torch_disc.runtime.kernels.tiles import Tile


class _Softmax(NamedTuple):
    """One query's, over some of the keys. Each lane of `total` has the weights of its own keys."""

    top: Tile
    total: Tile
    sums: Tile


class Query(NamedTuple):
    head: Head
    position: Val
    scaled: Tile
    mask: Tile | None


class Decoding(Forward):
    def set_up(self) -> None:
        super().set_up()
        k, a, s = self.k, self.stage, self.schedule
        words = softmax_state_words(a, k.lanes)
        self.scaled = k.scratch(a.group * GEMV_ROWS, round_up(a.key_width, k.lanes))
        self.masks = k.scratch(a.group * GEMV_ROWS, dtype="pointer")
        if s.workspace is None:
            self.parts: Int = 1
            self.states = k.scratch(words).strided(0, 0, 1)
        else:
            self.parts = k.max(k.min(ceil_div(self.keys, s.kc), MOST_KEY_PARTS), 1)
            self.states = k.buffer(s.workspace, "float32").unflatten(0, self.parts, words)

    def softmax(self, row: Int, part: Int) -> _Softmax:
        """A row is one query of one head."""
        return _Softmax(*(self.states[row, part, i * self.k.lanes :] for i in range(3)))

    def task_count(self, workers: Val) -> Int:
        return self.batches * self.queries

    def task(self, number: Val) -> None:
        head, position = self.head(number // self.queries), number % self.queries
        if self.schedule.workspace is None:
            softmax = self.softmax(number, 0)
            query = self.start(head, position, self.scaled[0], softmax)
            for start, stop in self.spans(head, position, 1):
                self.attend(query, softmax, start, stop)
        self.finish(head, position, number)

    def workspace_task_count(self) -> Int:
        return self.batches // self.stage.group * self.parts

    def workspace_task(self, number: Val) -> None:
        k, a, kc = self.k, self.stage, self.schedule.kc
        first, part = number // self.parts * a.group, number % self.parts

        def members() -> Iterator[tuple[Int, Val, Val]]:
            for member in k.range(0, a.group):
                for position in k.range(0, self.queries):
                    yield member, position, member * self.queries + position

        for member, position, i in members():
            softmax = self.softmax(first * self.queries + i, part)
            if mask := self.start(self.head(first + member), position, self.scaled[i], softmax).mask:
                self.masks[i].store(mask.address)
        shared = self.head(first)
        for start in k.range(part * kc, self.keys, self.parts * kc):
            for _, position, i in members():
                mask = shared[a.mask][0].at(self.masks[i].load()) if a.mask else None
                stop = k.min(start + kc, self.keys_before(position + 1))
                softmax = self.softmax(first * self.queries + i, part)
                self.attend(Query(shared, position, self.scaled[i], mask), softmax, start, stop)

    def start(self, head: Head, position: Val, scaled: Tile, softmax: _Softmax) -> Query:
        k, a, read = self.k, self.stage, head.row(self.stage.query, position).reader()
        vectors.copy(k, lambda column, ragged: read(column, ragged) * self.scale, scaled, a.key_width)
        softmax.top.write(k.floats(FLOOR))
        softmax.total.write(k.floats(0))
        softmax.sums.fill(a.value_width)
        return Query(head, position, scaled, head[a.mask][position] if a.mask else None)

    def bias(self, query: Query, first: Val, keys: Val) -> Val:
        if query.mask is None:
            return self.k.floats(0)
        bias = self.k.variable(self.k.floats(0))
        for count, applies in ((None, keys.eq(self.k.lanes)), (keys, keys < self.k.lanes)):
            with self.k.when(applies):  # a masked load is slow on some processors
                bias.value = query.mask[first].read(count)
        return bias.value

    def masked(self, query: Query, first: Val, products: Val, bias: Val) -> Val:
        return products + bias

    def features(self, width: int) -> list[tuple[int, int]]:
        return [(feature, width - feature) for feature in range(0, width, self.k.lanes)]

    def products(self, query: Query, first: Val, keys: Val) -> Val:
        """With a vector's worth of keys."""
        k, a, dots = self.k, self.stage, vectors.local(self.k, self.k.lanes, self.k.lanes)
        scaled = [query.scaled[feature].read() for feature, _ in self.features(a.key_width)]
        for i in k.range(0, keys):
            dot, key = k.floats(0), query.head.row(a.key, first + i).reader()
            for part, (feature, count) in zip(scaled, self.features(a.key_width), strict=True):
                dot = k.fma(part, key(feature, count), dot)
            dots[i].write(dot)
        return functools.reduce(operator.add, vectors.transposed(k, [dots[i].read() for i in range(k.lanes)]))

    def attend(self, query: Query, softmax: _Softmax, start: Int, stop: Val) -> None:
        k, a, weights = self.k, self.stage, vectors.local(self.k, self.k.lanes)
        for first in k.range(start, stop, k.lanes):
            keys = k.min(k.lanes, stop - first)
            bias, is_key = self.bias(query, first, keys), k.first_lanes(keys, k.lanes)
            with k.when(k.any(is_key & bias.ne(-math.inf))):  # the unused part of a cache is not read
                scores = self.masked(query, first, self.products(query, first, keys), bias)
                scores, before = k.select(is_key, scores, -math.inf), softmax.top.read()
                softmax.top.write(top := k.splat(vectors.folded(k, k.max(scores, before), k.max)))
                shrink, weight = (elementary.decay(k, x - top) for x in (before, scores))
                softmax.total.write(k.fma(softmax.total.read(), shrink, weight))
                weights.write(weight)
                sums = {
                    at: k.variable(softmax.sums[at[0]].read() * shrink) for at in self.features(a.value_width)
                }
                for i in k.range(0, keys):
                    factor, value = weights[i].broadcast(), query.head[a.value][first + i]
                    for (feature, count), own in sums.items():
                        own.value = k.fma(factor, value[feature].read(count), own.value)
                for (feature, _), own in sums.items():
                    softmax.sums[feature].write(own.value)

    def finish(self, head: Head, position: Val, row: Val) -> None:
        k, a = self.k, self.stage
        top, total = k.variable(k.floats(FLOOR)), k.variable(k.floats(0))
        sums = {at: k.variable(k.floats(0)) for at in self.features(a.value_width)}
        for part in k.range(0, self.parts):
            top.value = k.max(self.softmax(row, part).top.read(), top.value)
        for part in k.range(0, self.parts):
            softmax = self.softmax(row, part)
            share = elementary.decay(k, softmax.top.read() - top.value)
            total.value = k.fma(softmax.total.read(), share, total.value)
            for (feature, _), own in sums.items():
                own.value = k.fma(softmax.sums[feature].read(), share, own.value)
        whole = k.splat(vectors.folded(k, total.value, operator.add))
        for (feature, count), own in sums.items():
            write_rounded(head[a.result][position, feature], own.value / k.max(1.0, whole), count)
        head[a.logsumexp][0, position].write(self.logsumexp(top.value, whole), 1)
