"""Attention for many queries. A task is `mc` of them, in panels of `nr`, and a block is `kc` keys."""

from __future__ import annotations

import contextlib
import math

from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.schedule import Form
from torch_disc.runtime.kernels import amx, elementary, vectors
from torch_disc.runtime.kernels.code import WORD, Int, Val
from torch_disc.runtime.kernels.stages.attention.heads import FLOOR, Forward, Head, write_rounded
from torch_disc.runtime.kernels.stages.attention.products import PRODUCTS
from torch_disc.runtime.kernels.tiles import Tile

TASKS_PER_WORKER = 4


class Tiled(Forward):
    def set_up(self) -> None:
        super().set_up()
        k, s = self.k, self.schedule
        assert isinstance(s.mc, int)
        self.products = PRODUCTS[s.form](k, self.stage, s, self.scale)
        self.scores, self.vectors = self.products.scores, range(0, s.nr, k.lanes)
        self.packed = k.scratch(s.mc // s.nr, self.products.key_words, s.nr)
        self.sums = k.scratch(s.mc // s.nr, self.products.value_width, s.nr)
        self.tops, self.totals = k.scratch(s.mc), k.scratch(s.mc)

    def running(self) -> contextlib.AbstractContextManager[None]:
        return amx.configured(self.k) if self.schedule.form is Form.MATRIX_UNIT else super().running()

    def task_count(self, workers: Val) -> Int:
        k, rows = self.k, ceil_div(self.queries, self.row_length)
        wanted = ceil_div(workers * TASKS_PER_WORKER, k.max(self.batches * rows, 1))
        wanted = k.max(wanted, ceil_div(self.row_length, self.schedule.mc))
        self.height = round_up(ceil_div(self.row_length, wanted), self.schedule.nr)
        self.per_row = ceil_div(self.row_length, self.height)
        self.per_head = rows * self.per_row
        return self.batches * self.per_head

    def task(self, number: Val) -> None:
        k, head = self.k, self.head(number // self.per_head)
        number = self.per_head - 1 - number % self.per_head  # with a diagonal, the longest comes first
        row_start = number // self.per_row * self.row_length
        first = row_start + number % self.per_row * self.height
        count = k.min(self.height, k.min(row_start + self.row_length, self.queries) - first)
        with k.when(count > 0):  # the last row may be short
            self.start(head, first, count)
            for start, stop in self.spans(head, first, count):
                self.attend_to_span(head, first, count, start, stop)
            self.finish(head, first, count)

    def attend_to_span(self, head: Head, first: Val, count: Val, start: Int, stop: Val) -> None:
        k, s = self.k, self.schedule
        for key in k.range(start, stop, s.kc):
            self.copy_block(head, key, k.min(s.kc, stop - key))
            for query in k.range(0, count, s.nr):
                keys = k.min(s.kc, k.min(stop, self.keys_before(first + query + s.nr)) - key)
                with k.when(keys > 0):
                    self.attend(head, first + query, query, key, keys)

    def lanes_of(self, panels: Tile, query: Val) -> Tile:
        return panels[query // self.schedule.nr, :, query % self.schedule.nr :]

    def start(self, head: Head, first: Val, count: Val) -> None:
        k, padded = self.k, round_up(count, self.schedule.nr)
        for query in k.range(0, padded, k.lanes):
            rows = [head.row(self.stage.query, first + k.min(query + i, count - 1)) for i in range(k.lanes)]
            self.products.pack_queries(rows, self.lanes_of(self.packed, query))
        self.tops.fill(padded, FLOOR)
        self.totals.fill(padded)
        self.sums.strided(1).fill(padded * self.products.value_width)

    def copy_block(self, head: Head, first: Val, count: Val) -> None:
        self.products.copy_block(head, first, count)

    def attend(self, head: Head, position: Val, query: Val, first_key: Val, keys: Val) -> None:
        """One block of keys, for the panel of queries at `position`, which is the task's `query`."""
        k, sums = self.k, self.lanes_of(self.sums, query)
        self.products.score(self.lanes_of(self.packed, query), keys)
        self.add_mask(head, position, first_key, keys)
        self.hide_future(position, first_key, keys)

        old = [self.tops[query + lane].read() for lane in self.vectors]
        tops, totals = list(map(k.variable, old)), [k.variable(k.floats(0)) for _ in old]
        for key in k.range(0, keys):
            for lane, top in zip(self.vectors, tops, strict=True):  # a NaN is skipped, and returns below
                top.value = k.max(self.scores[key, lane].read(), top.value)

        def weigh(key: Val) -> list[Val]:
            pairs = zip(self.vectors, tops, strict=True)
            weights = [elementary.decay(k, self.scores[key, lane].read() - top.value) for lane, top in pairs]
            for total, weight in zip(totals, weights, strict=True):
                total.value += weight
            return weights

        # The weights of far keys pass through the subnormals, and each takes part in many products.
        with k.flushing():
            self.products.store_weights(keys, weigh)
            for lane, before, top, total in zip(self.vectors, old, tops, totals, strict=True):
                shrink = elementary.decay(k, before - top.value)
                self.tops[query + lane].write(top.value)
                self.totals[query + lane].write(k.fma(self.totals[query + lane].read(), shrink, total.value))
                with k.when(self.may_have_sums(first_key)):
                    for feature in k.range(0, self.stage.value_width):
                        sums[feature, lane].write(sums[feature, lane].read() * shrink)
            self.products.add_values(keys, sums)

    def may_have_sums(self, first_key: Val) -> Val | bool:
        return first_key > 0

    def add_mask(self, head: Head, position: Val, first_key: Val, keys: Val) -> None:
        k, access = self.k, self.stage.mask
        if access and access.rows:
            for lane in k.range(0, self.schedule.nr, k.lanes):
                rows = [head[access][k.min(position + lane + i, self.queries - 1)] for i in range(k.lanes)]
                for key in k.range(0, keys, k.lanes):
                    square = [row[first_key + key].read(keys - key) for row in rows]
                    for i, column in enumerate(vectors.transposed(k, square)):
                        self.scores[key + i, lane].add(column)
        elif access:
            for key in k.range(0, keys):
                for lane in self.vectors:
                    self.scores[key, lane].add(head[access][0, first_key + key].broadcast())

    def hide_future(self, position: Val, first_key: Val, keys: Val) -> None:
        k = self.k
        if self.stage.diagonal is None:
            return
        last = position + k.number(self.stage.diagonal) - first_key  # that the panel's first query sees
        for key in k.range(k.max(last + 1, 0), keys):
            for lane in self.vectors:
                sees = k.constant(range(lane, lane + k.lanes), WORD) >= k.cast(key - last, WORD)
                self.scores[key, lane].write(k.select(sees, self.scores[key, lane].read(), -math.inf))

    def finish(self, head: Head, first: Val, count: Val) -> None:
        k, a = self.k, self.stage
        for query in k.range(0, count, k.lanes):
            top, total = self.tops[query].read(), self.totals[query].read()
            sums, factor = self.lanes_of(self.sums, query), 1 / k.max(1.0, total)
            for feature, ragged in vectors.runs(k, a.value_width):
                square = [sums[feature + i].read() * factor for i in range(k.lanes)]
                for i, row in enumerate(vectors.transposed(k, square)):
                    with k.when(query + i < count):
                        write_rounded(head[a.result][first + query + i, feature], row, ragged)
            head[a.logsumexp][0, first + query].write(self.logsumexp(top, total), count - query)
