"""Convolution of single channels or of small groups, and its weight's gradient.

Vectors run over the channels. In a group, each input is shuffled into the lanes of all its outputs.
"""

from __future__ import annotations

from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.stages import Depthwise, DepthwiseGradient
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import INDEX, Code, Int, Val
from torch_disc.runtime.kernels.formulas import EpilogueWriter, Matrix
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile
from torch_disc.runtime.kernels.windows import OUTSIDE, TABLE_LANES, TapOffsets, Taps

UNROLLED_TAPS = 9


def _input_of_group(k: Code, x: Val, group: int, number: int) -> Val:
    """The vector that has this input of each group in all the group's lanes."""
    return k.shuffle(x, x, [lane // group * group + number for lane in range(x.lanes)]) if group > 1 else x


class DepthwiseWriter(Writer[Depthwise]):
    """A register tile is `mr` neighbours along the last axis. Their windows overlap, so a pixel is loaded
    once for `kc` taps along that axis."""

    def set_up(self) -> None:
        k, d, s, last = self.k, self.stage, self.schedule, self.stage.window.axes[-1]
        assert isinstance(last.stride, int) and isinstance(last.dilation, int)
        # For each input, by its distance from the first: the results that read it, and under which tap.
        self.readers: dict[int, list[tuple[int, int]]] = {}
        for result in range(s.mr):
            for tap in range(s.kc):
                self.readers.setdefault(result * last.stride + tap * last.dilation, []).append((result, tap))
        self.readers = dict(sorted(self.readers.items()))
        self.taps, self.images = Taps(k, d.window, d.branch.n), k.flat(d.x)
        self.distances = [*self.readers, *[0] * (-len(self.readers) % TABLE_LANES)]
        self.table = k.scratch(d.window.taps // s.kc, len(self.distances), dtype="pointer")
        self.sums = k.scratch(s.mr, round_up(d.branch.n, s.nr))

    def packed(self) -> Tile | None:
        """The workspace, as [tap][input][channel]."""
        if self.schedule.workspace is None:
            return None
        channels = round_up(self.stage.branch.n, self.k.lanes)
        return self.k.buffer(self.schedule.workspace, "float32").unflatten(0, self.stage.group, channels)

    def workspace_task_count(self) -> Int:
        return ceil_div(self.stage.branch.n, self.schedule.nc)

    def workspace_task(self, number: Val) -> None:
        k, d, nc, packed = self.k, self.stage, self.schedule.nc, self.packed()
        assert packed is not None
        [weight], taps, channels = d.branch.weights, d.window.taps, round_up(d.branch.n, k.lanes)
        by_column = packed.strided(lambda at: (at % taps * d.group + at // taps) * channels, 1)
        source = Matrix(k, weight.terms)
        for first in k.range(number * nc, k.min((number + 1) * nc, d.branch.n), k.lanes):
            rows = [source.row(k.min(first + i, d.branch.n - 1)).reader() for i in range(k.lanes)]
            vectors.copy_transposed(k, rows, by_column[:, first:], weight.columns)

    def compute_rows(self, top: Val, end: Val) -> None:
        k, d, last = self.k, self.stage, self.stage.window.axes[-1]
        width = k.number(last.windows if last.true_windows is None else last.true_windows)
        epilogue, row = EpilogueWriter(k, d.branch), k.variable(top)
        with k.repeat_while(lambda: row.value < end):
            count = k.min(k.min(self.schedule.mr, width - row.value % width), end - row.value)
            offsets = TapOffsets(k, d.window, first := k.index_in(d.rows, row.value))
            self.fill_table(offsets, count)
            weight = Matrix(k, d.branch.weights[0].terms, offsets.image_number)
            for column, ragged in vectors.runs(k, d.branch.n, lanes=self.schedule.nr):
                self.multiply(weight, column, ragged)
            for i in k.range(0, count):
                epilogue(first + i, 0, d.branch.n, [self.sums[i]])
            row.value += count

    def fill_table(self, offsets: TapOffsets, count: Val) -> None:
        k, kc, last = self.k, self.schedule.kc, offsets.last_axis
        runs = last.axis.size // kc
        for run in k.range(0, runs):
            along = last.offset(run * kc, k.constant(self.distances, INDEX))
            if len(self.stage.window.axes) == 1:  # a fused producer holds only what `count` results read
                first_readers = k.constant([self.readers[at][0][0] for at in self.distances], INDEX)
                along = k.select(first_readers < count, along, OUTSIDE)
            for outer in k.range(0, self.stage.window.taps // last.axis.size):
                pixels = self.taps.pixel(self.images, offsets.before_last_axis(outer) + along)
                self.table[outer * runs + run].store(pixels.address)

    def multiply(self, weight: Matrix, column: Int, ragged: int | None) -> None:
        k, d, s = self.k, self.stage, self.schedule
        totals, runs = [k.variable(k.floats(0, s.nr)) for _ in range(s.mr)], d.window.taps // s.kc

        def read(tap: Int, number: int) -> Val:
            if packed := self.packed():
                return packed[tap, number, column].read(ragged, s.nr)
            return weight.row(tap * d.group + number).reader(lanes=s.nr)(column, ragged)

        for run in range(runs) if d.window.taps * d.group <= UNROLLED_TAPS else k.range(0, runs):
            for number in range(d.group):
                factors = [read(run * s.kc + tap, number) for tap in range(s.kc)]
                for i, readers in enumerate(self.readers.values()):
                    pixel = self.images.at(self.table[run, i].load())
                    x = _input_of_group(k, pixel[column].read(ragged, s.nr), d.group, number)
                    for result, tap in readers:
                        totals[result].value = k.fma(x, factors[tap], totals[result].value)
                k.keep_order()
        for i, total in enumerate(totals):
            self.sums[i, column].write(total.value)


class DepthwiseGradientWriter(Writer[DepthwiseGradient]):
    """`mr` pixels are summed in registers before a total in memory is touched."""

    def set_up(self) -> None:
        k, d = self.k, self.stage
        self.taps, self.images = Taps(k, d.window, d.channels), k.flat(d.x)
        self.table = k.scratch(d.window.taps, self.schedule.mr, dtype="pointer")

    def task_count(self, workers: Val) -> Int:
        return 1

    def task(self, number: Val) -> None:
        k, d, mr, lanes = self.k, self.stage, self.schedule.mr, self.schedule.nr
        sums, grad, (top, end) = k.tile(d.sums)[0], k.tile(d.grad)[0], k.part_of(k.number(d.pixels.count))
        for row in k.range(0, d.window.taps * d.group):
            for column, ragged in vectors.runs(k, d.channels, lanes=lanes):
                sums[row, column].write(k.floats(0, lanes), ragged)
        for first in k.range(top, end, mr):
            numbers = vectors.indices(k, first, mr)
            pixel = k.index_in(d.pixels, k.min(numbers, end - 1))
            for tap, offset in TapOffsets(k, d.window, pixel).each():
                inside = k.select(numbers < end, offset, OUTSIDE)
                self.table[tap].store(self.taps.pixel(self.images, inside).address)
            addresses = k.select(numbers < end, grad[pixel].address, self.taps.zeros.address)
            grads = [grad[0].at(k.lane(addresses, i)) for i in range(mr)]
            for column, ragged in vectors.runs(k, d.channels, lanes=lanes):
                factors = [row[column].read(ragged, lanes) for row in grads]
                for tap in k.range(0, d.window.taps):
                    pixels = [self.images.at(self.table[tap, i].load()) for i in range(mr)]
                    inputs = [each[column].read(ragged, lanes) for each in pixels]
                    for j in range(d.group):
                        total = sums[tap * d.group + j, column].read(ragged, lanes)
                        for x, factor in zip(inputs, factors, strict=True):
                            total = k.fma(_input_of_group(k, x, d.group, j), factor, total)
                        sums[tap * d.group + j, column].write(total, ragged)
