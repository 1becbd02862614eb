"""Winograd's products. A block of the weight is transformed into the cache, and never stored whole."""

from __future__ import annotations

from typing import Any

from torch_disc.kernel_specs import ITEM_BYTES
from torch_disc.kernel_specs.convolution import TILES_PER_TASK, WinogradResults
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, POINTER, Int, Val, ceil_div, round_up
from torch_disc.runtime.kernels.convolution import winograd
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.processors import CACHE_LINE
from torch_disc.runtime.kernels.products.parts import Epilogue
from torch_disc.runtime.kernels.tiles import Prefetcher, Tile, tile_height
from torch_disc.runtime.kernels.windows import places_of

HEIGHT, OUTPUTS, INPUTS = 6, 32, 64  # of a register tile, and of a block of the weight
TASKS_PER_WORKER = 4


def write_results(k: Kernel, description: WinogradResults) -> None:
    _Results(k, description).write()


class _Results:
    def __init__(self, k: Kernel, d: WinogradResults) -> None:
        self.k, self.d, self.source = k, d, winograd.TileReader(k, d.source)
        self.inputs, self.outputs, self.points = d.source.channels, d.branch.features, (d.tile + 2) ** 2
        self.depth = ceil_div(self.inputs, ceil_div(self.inputs, INPUTS))
        is_small = self.inputs <= INPUTS and OUTPUTS < self.outputs <= 2 * OUTPUTS
        self.block = 2 * OUTPUTS if is_small else OUTPUTS  # then the tiles are read only once
        self.panel = min(self.block, tile_height(k.processor, HEIGHT) * k.lanes)
        self.point_bytes = 4 * self.block * self.depth + CACHE_LINE  # [panel][input][output]
        self.packed = k.scratch(self.points * self.point_bytes)
        self.sums_bytes = 4 * self.block * TILES_PER_TASK + CACHE_LINE  # for a point: [tile][output]
        self.sums = k.scratch(self.points * self.sums_bytes)
        self.ahead = Prefetcher(k)

    def write(self) -> None:
        k, tiles, blocks, held = (
            self.k,
            self.source.count,
            ceil_div(self.outputs, self.block),
            self.k.variable(-1),
        )
        groups = k.min(ceil_div(k.workers * TASKS_PER_WORKER, blocks), tiles // (TILES_PER_TASK // 2))
        groups = k.max(k.max(groups, ceil_div(tiles, TILES_PER_TASK)), 1)
        size = k.max(round_up(ceil_div(tiles, groups), HEIGHT), HEIGHT)
        groups = ceil_div(tiles, size)
        is_one_pass = self.depth == self.inputs
        for task in k.tasks(blocks * groups):
            # A packed weight is kept if it is whole. Otherwise the tiles are, and stay in the cache.
            block, group = (task // groups, task % groups) if is_one_pass else (task % blocks, task // blocks)
            first, top = block * self.block, group * size
            count = k.min(size, tiles - top)
            for level in k.range(0, self.inputs, self.depth):
                steps = k.min(self.depth, self.inputs - level)
                with k.when(held.value.ne(block) if is_one_pass else True):
                    self.pack(first, level, steps)
                    is_last = level + self.depth >= self.inputs
                    self.aim(
                        k.select(is_last, first + self.block, first), k.select(is_last, 0, level + self.depth)
                    )
                self.multiply(top, count, level, steps)
            held.value = block
            for row in k.range(0, count):
                self.finish(top + row, self.sums + row * (4 * self.block), first)

    def taps(self, output: Int, channel: Int) -> Val:
        return self.k.line_of(self.d.weight, self.k.start_of(self.d.weight, output), channel)

    def aim(self, output: Any, channel: Any) -> None:
        """The weight of an input's gradient lies with its outputs and inputs swapped."""
        k, weight, item = self.k, self.d.weight, ITEM_BYTES[self.d.weight.dtype]
        axis, runs, length = (
            (weight.lines, self.depth, self.block)
            if self.d.is_flipped
            else (weight.batches, self.block, self.depth)
        )
        runs = k.select(output < self.outputs, runs, 0)
        self.ahead.aim(self.taps(output, channel), runs, 9 * length * item, k.offset(axis, 1) * item)

    def pack(self, first: Val, level: Int, steps: Int) -> None:
        k, dtype = self.k, self.d.weight.dtype
        matrix = winograd.matrices(self.d.tile)[1][:, :: -1 if self.d.is_flipped else 1]
        for output in k.range(0, self.block, k.lanes):
            numbers = (k.min(first + output + i, self.outputs - 1) for i in range(k.lanes))
            starts = [k.start_of(self.d.weight, number) for number in numbers]
            column = self.packed + 4 * (output // self.panel * self.panel * self.depth + output % self.panel)
            for step in k.range(0, steps):
                offset, taps = k.offset(self.d.weight.lines, level + step), []
                for tap in range(0, 9, k.lanes):
                    places = (start + (offset + tap) * ITEM_BYTES[dtype] for start in starts)
                    square = [vectors.read(k, place, dtype, k.lanes, 9 - tap) for place in places]
                    taps += vectors.transposed(k, square)
                half = zip(*(winograd.times(k, matrix, taps[j:9:3]) for j in range(3)), strict=True)
                for point, value in enumerate(x for row in half for x in winograd.times(k, matrix, row)):
                    k.store(column + (point * self.point_bytes + step * (4 * self.panel)), value)

    def multiply(self, top: Val, count: Val, level: Int, steps: Int) -> None:
        k, points = self.k, self.d.points
        for point in k.range(0, self.points):
            start = k.start_of(points, point) + 4 * level
            for row in k.range(0, count, HEIGHT):
                lines = [k.line_of(points, start, top + k.min(row + i, count - 1)) for i in range(HEIGHT)]
                for line in lines:  # the same tiles at the next point
                    for part in range(0, 4 * self.depth, CACHE_LINE):
                        k.prefetch(line + (4 * self.inputs + part))
                sums = self.sums + (point * self.sums_bytes + row * (4 * self.block))
                for height, applies in (
                    (HEIGHT, count - row > HEIGHT // 2),
                    (HEIGHT // 2, count - row <= HEIGHT // 2),
                ):
                    tile = Tile(
                        height,
                        self.panel // k.lanes,
                        4 * self.panel,
                        4 * self.block,
                        prefetched=self.panel // 2,
                    )
                    with k.when(applies):
                        for output in k.range(0, self.block, self.panel):
                            panel = self.packed + (point * self.point_bytes + output * (4 * self.depth))
                            tile(k, lines, panel, steps, sums + 4 * output, level > 0, self.ahead)

    def finish(self, tile: Val, sums: Val, first: Val) -> None:
        k, d, count = self.k, self.d, self.k.min(self.block, self.outputs - first)
        results, epilogue = winograd.scratch_square(k, d.tile, self.block), Epilogue(k, d.branch, 0)
        winograd.transform(
            k, winograd.matrices(d.tile)[2], self.block, lambda at: sums + at * self.sums_bytes, results
        )
        is_moderate, target = (
            winograd.is_moderate(k, results, d.tile**2, self.block),
            places_of(k, d.targets, tile),
        )
        first_row = tile // k.number(d.tiles_per_image) * k.number(d.rows_per_image)
        for result in k.range(0, d.tile**2):
            with k.when((row := target(result)) >= 0):
                with k.when(~is_moderate):
                    self.sum_directly(tile, result, first, count, results(result))
                epilogue(first_row + row, first, count, [results(result)])

    def sum_directly(self, tile: Val, result: Val, first: Val, count: Val, sums: Val) -> None:
        k, d, table = self.k, self.d, self.k.stack(8 * 9)
        for tap in k.range(0, 9):
            place = winograd.under(d.tile, result, 8 - tap if d.is_flipped else tap)
            k.store(table + 8 * tap, self.source.pixels(tile)(place))
        for output in k.range(0, count):
            total = k.variable(k.constant(0, FLOAT))
            for channel in k.range(0, self.inputs):
                line, part = self.taps(first + output, channel), k.constant(0, FLOAT)
                for tap in range(9):
                    weight = vectors.read(k, line + tap * ITEM_BYTES[d.weight.dtype], d.weight.dtype, 0)
                    part = k.fma(k.load(k.load(table + 8 * tap, POINTER) + 4 * channel), weight, part)
                total.value += part
            k.store(sums + 4 * output, total.value)
