"""Winograd's products. A block of the weight is transformed into the cache, unless it was prepared whole.

A task sums directly those of its results that the rounding of their tiles would swamp. Two tests find them.
The first compares a window's largest input with its tile's. The second compares a pixel's results with the
products that they come from, and so also sees a large value that the weights ignore, or an infinite weight.
Both look at one tile and one block of outputs, so the number of threads changes nothing.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.schedule import winograd_block_words
from torch_disc.kernel_ir.stages import WinogradGemm
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, Int, Val
from torch_disc.runtime.kernels.formulas import EpilogueWriter
from torch_disc.runtime.kernels.microkernel import Microkernel, heights
from torch_disc.runtime.kernels.prefetcher import Prefetcher
from torch_disc.runtime.kernels.stages.convolution import winograd
from torch_disc.runtime.kernels.stages.convolution.magnitudes import MODERATE, Magnitudes
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile, skewed
from torch_disc.runtime.kernels.windows import TapOffsets, Taps

TASKS_PER_WORKER = 4
INPUT_RANGE = 8  # how many times a tile's largest input may exceed that of a window in it
RESULT_RANGE = 64  # and the norm of its products, the results of one of its pixels


class WinogradGemmWriter(Writer[WinogradGemm]):
    """A task is `mc` tiles by `nc` outputs. A block of the weight is [point][panel][input][output]."""

    def set_up(self) -> None:
        k, d, s = self.k, self.stage, self.schedule
        assert isinstance(s.mc, int)
        self.mc, self.inputs, self.outputs, self.points = (
            s.mc,
            d.source.channels,
            d.branch.n,
            (d.tile + 2) ** 2,
        )
        self.tiles, self.blocks = k.number(d.source.tiles.count), ceil_div(self.outputs, s.nc)
        self.is_prepared, self.is_one_pass = s.workspace is not None, s.kc == self.inputs
        self.block = self.by_panels(k.scratch(winograd_block_words(d, s)))
        self.sums = k.scratch(self.points, skewed(s.mc * s.nc)).unflatten(s.mc, s.nc)
        self.ahead, self.epilogue, self.held = Prefetcher(k), EpilogueWriter(k, d.branch), k.variable(-1)
        self.is_needed = vectors.local(k, s.mc // s.mr, dtype="int64")  # for each register tile
        self.direct_rows, self.direct_count = k.scratch(s.mc * d.tile**2, dtype="int64"), k.variable(0)

    def by_panels(self, block: Tile) -> Tile:
        s = self.schedule
        return block.strided(winograd_block_words(self.stage, s) // self.points, 1).unflatten(0, s.kc, s.nr)

    def in_workspace(self, first: Any, start: Any) -> Tile:
        s = self.schedule
        assert s.workspace is not None
        shape = 0, ceil_div(self.inputs, s.kc), winograd_block_words(self.stage, s)
        return self.by_panels(
            self.k.buffer(s.workspace, "float32").unflatten(*shape)[first // s.nc, start // s.kc]
        )

    def workspace_task_count(self) -> Int:
        return self.blocks

    def workspace_task(self, number: Val) -> None:
        first = number * self.schedule.nc
        for start in self.k.range(0, self.inputs, self.schedule.kc):
            self.pack(first, start, self.in_workspace(first, start), self.transformed)

    def task_count(self, workers: Val) -> Int:
        k, mr = self.k, self.schedule.mr
        wanted = k.min(ceil_div(workers * TASKS_PER_WORKER, self.blocks), self.tiles // (self.mc // 2))
        wanted = k.max(k.max(wanted, ceil_div(self.tiles, self.mc)), 1)
        self.height = k.max(round_up(ceil_div(self.tiles, wanted), mr), mr)
        self.row_blocks = ceil_div(self.tiles, self.height)
        return self.blocks * self.row_blocks

    def task(self, number: Val) -> None:
        # A weight's block is kept if it has all the inputs. Otherwise the tiles are, and stay in the cache.
        if self.is_one_pass:
            block, top = number // self.row_blocks, number % self.row_blocks * self.height
        else:
            block, top = number % self.blocks, number // self.blocks * self.height
        self.compute_block(block, top, self.k.min(self.height, self.tiles - top))

    def compute_rows(self, top: Val, end: Val) -> None:
        for row in self.k.range(top, end, self.mc):
            for block in self.k.range(0, self.blocks):
                self.compute_block(self.k.index(block), row, self.k.min(self.mc, end - row))

    def compute_block(self, block: Val, top: Val, count: Val) -> None:
        k, s, first = self.k, self.schedule, block * self.schedule.nc
        self.find_needed(top, count)
        for start in k.range(0, self.inputs, s.kc):
            weights = self.in_workspace(first, start) if self.is_prepared else self.block
            with k.when(self.held.value.ne(block) if self.is_one_pass else True):
                if not self.is_prepared:
                    self.pack(first, start, weights, self.transformed)
                is_last = start + s.kc >= self.inputs
                self.prefetch(k.select(is_last, first + s.nc, first), k.select(is_last, 0, start + s.kc))
            self.multiply(weights, top, count, start)
        self.held.value, self.direct_count.value = block, 0
        for row in k.range(0, count):
            self.finish(top + row, self.sums[:, row], first)
        with k.when(self.direct_count.value > 0):
            self.sum_directly(first, self.direct_count.value)

    def steps(self, start: Int) -> Int:
        return self.k.min(self.schedule.kc, self.inputs - start)

    def magnitudes(self, tile: Int) -> Magnitudes:
        return Magnitudes(self.k, self.stage.source.magnitudes, tile, self.stage.tile + 2)

    def find_needed(self, top: Val, count: Val) -> None:
        """No result of a tile with a huge or NaN value comes from its products."""
        k, mr = self.k, self.schedule.mr
        for row in k.range(0, count, mr):
            moderate = k.variable(0)
            for tile in k.range(top + row, top + k.min(row + mr, count)):
                moderate.value += k.select(self.magnitudes(tile).largest() < MODERATE, 1, 0)
            self.is_needed[row // mr].store(moderate.value)

    def prefetch(self, first: Any, start: Any) -> None:
        k, d, s = self.k, self.stage, self.schedule
        if self.is_prepared:
            memory, rows, length = self.in_workspace(first, start), self.points, s.nc * s.kc
        else:  # the weight of an input's gradient lies with its outputs and inputs swapped
            axis, rows, length = (
                (d.weight.rows, s.kc, 9 * s.nc) if d.is_flipped else (d.weight.batches, s.nc, 9 * s.kc)
            )
            memory = k.tile(d.weight)[first, start].strided(k.offset(axis, 1))
        self.ahead.start(memory, k.select(first < self.outputs, rows, 0), length)

    def transformed(self, taps: Sequence[Val]) -> Iterable[Val]:
        k, matrix = self.k, winograd.matrices(self.stage.tile)[1]
        half = zip(*(winograd.times(k, matrix, taps[j::3]) for j in range(3)), strict=True)
        return (x for row in half for x in winograd.times(k, matrix, row))

    def pack(
        self, first: Val, start: Int, block: Tile, points: Callable[[Sequence[Val]], Iterable[Val]]
    ) -> None:
        """Stores the `points` that each output's and input's nine taps give."""
        k, s, weight = self.k, self.schedule, self.k.tile(self.stage.weight)
        for output in k.range(0, s.nc, k.lanes):
            outputs = [weight[k.min(first + output + i, self.outputs - 1)] for i in range(k.lanes)]
            target = block[:, output // s.nr, :, output % s.nr]
            for step in k.range(0, self.steps(start)):
                taps = []
                for tap in range(0, 9, k.lanes):
                    taps += vectors.transposed(k, [each[start + step, tap].read(9 - tap) for each in outputs])
                for point, value in enumerate(points(taps[8::-1] if self.stage.is_flipped else taps[:9])):
                    target[point, step].write(value)

    def multiply(self, weights: Tile, top: Val, count: Val, start: Int) -> None:
        k, s = self.k, self.schedule
        pace = s.nr * (2 if self.is_prepared else 0.5)  # a prepared block is larger, and few tiles pass by it
        for point in k.range(0, self.points):
            tiles = k.tile(self.stage.points)[point, :, start:]
            for row in k.range(0, count, s.mr):
                a = [tiles[top + k.min(row + i, count - 1)] for i in range(s.mr)]
                for each in a:  # the same tile at the next point
                    each[self.inputs].prefetch(s.kc)
                with k.when(self.is_needed[row // s.mr].load() > 0):
                    for height in heights(k, s.mr, count - row):
                        microkernel = Microkernel(height, s.nr, prefetched=int(pace))
                        for panel in k.range(0, s.nc // s.nr):
                            c = self.sums[point, row:, panel * s.nr :]
                            microkernel(
                                k, a, weights[point, panel], c, self.steps(start), start > 0, self.ahead
                            )

    def squares(self, rows: Iterable[Tile]) -> Val:
        """Of the block's outputs in these rows, summed into one vector."""
        k, totals = self.k, [self.k.floats(0)] * 4  # so that the additions overlap
        values = [row[output].read() for row in rows for output in range(0, self.schedule.nc, k.lanes)]
        for i, x in enumerate(values):
            totals[i % 4] = x * x if i < 4 else k.fma(x, x, totals[i % 4])
        return functools.reduce(operator.add, totals[: len(values)])

    def finish(self, tile: Val, products: Tile, first: Val) -> None:
        """Stores the results that can be trusted, and lists the rest."""
        k, d, nc, inputs = self.k, self.stage, self.schedule.nc, self.magnitudes(tile)
        results, largest = k.scratch(d.tile**2, skewed(nc)), inputs.largest()
        least = k.variable(k.constant(math.inf, FLOAT))  # that the squares of a pixel's results must reach
        with k.when(largest < MODERATE):
            total, side = k.variable(k.floats(0)), d.tile + 2
            for row in k.range(0, side):
                total.value += self.squares(products[row * side + column] for column in range(side))
            least.value = vectors.folded(k, total.value, operator.add) * (1 / (k.lanes * RESULT_RANGE**2))
            winograd.transform(k, winograd.matrices(d.tile)[2], nc, products.__getitem__, results)
        is_finite = least.value < math.inf
        rows, windows = vectors.local(k, d.tile**2, dtype="int64"), inputs.of_windows()
        for result, row in TapOffsets(k, d.targets, tile).each():
            rows[result].store(row)
        for result in k.range(0, d.tile**2):
            with k.when((row := rows[result].load()) >= 0):
                window = windows[result % d.tile, result // d.tile].load()
                # A window of zeros gives zeros, and one with a NaN gives NaN.
                is_known = window.ne(window) | (window.eq(0) & is_finite)
                is_accurate = is_finite & k.any(self.squares([results[result]]) >= least.value)
                if d.tile > 2:  # F(2x2) makes each result from its own window alone
                    is_accurate &= window * INPUT_RANGE >= largest
                with k.when(is_known):
                    for output in range(0, nc, k.lanes):
                        results[result, output].write(k.splat(window))
                with k.when(is_known | is_accurate):
                    self.epilogue(row, first, k.min(nc, self.outputs - first), [results[result]])
                with k.when(~(is_known | is_accurate)):
                    self.direct_rows[self.direct_count.value].store(row)
                    self.direct_count.value += 1

    def sum_directly(self, first: Val, count: Val) -> None:
        """The listed rows, as a product over their taps. It takes over the memory of the tiles' sums."""
        k, s, source = self.k, self.schedule, self.stage.source
        block = self.by_panels(k.scratch(winograd_block_words(self.stage, s) // self.points * 9))
        taps, table = Taps(k, source.window, self.inputs), vectors.local(k, s.mr, 9, dtype="pointer")
        sums = self.sums[0]
        for start in k.range(0, self.inputs, s.kc):
            self.pack(first, start, block, list)
            for top in k.range(0, count, s.mr):
                for i in k.range(0, s.mr):
                    row = self.direct_rows[k.min(top + i, count - 1)].load()
                    taps.fill(table[i], k.flat(source.x)[start:], row)
                for panel in k.range(0, s.nc // s.nr):
                    b, c = block[:, panel], sums[top:, panel * s.nr :]
                    Microkernel(s.mr, s.nr, taps=9)(k, table, b, c, self.steps(start), start > 0)
        for i in k.range(0, count):
            self.epilogue(self.direct_rows[i].load(), first, k.min(s.nc, self.outputs - first), [sums[i]])
