"""The transforms of Winograd's F(m x m, 3x3): (m + 2)^2 multiplications for m^2 results, in place of 9 m^2.

They subtract neighbours, which would turn an infinity into NaN, or overflow. So whatever comes out as
huge or not finite is computed again from the definition.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from torch_disc.kernel_specs import Access
from torch_disc.kernel_specs.convolution import (
    Tiles,
    WinogradGradient,
    WinogradTiles,
)
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, Int, Val, ceil_div, round_up
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.windows import Taps

# Where the polynomials are evaluated, besides infinity. The usual 1 and 2 for F(4x4) would round more.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
TASK_CHANNELS = 256
MODERATE = 1e15  # beside a larger value, the rounding error would swamp ordinary ones

Lines = Callable[[Int], Val]  # from a place in a row-major square to the address of its channels


@functools.cache
def matrices(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook's, along one axis: of the input, of the weight, and of the products."""
    points = np.array(POINTS[tile], float)
    others = [np.delete(points, i) for i in range(len(points))]
    of_input = np.array([*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)])
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    of_weight = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]])
    of_products = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    return of_input, of_weight, of_products


def times(k: Kernel, matrix: np.ndarray, column: Sequence[Val]) -> list[Val]:
    def combination(row: Sequence[float]) -> Val:
        (first, x), *rest = sorted(
            ((c, x) for c, x in zip(row, column, strict=True) if c), key=lambda t: t[0] != 1
        )
        return functools.reduce(
            lambda total, term: k.fma(term[0], term[1], total), rest, x if first == 1 else x * first
        )

    return list(map(combination, matrix.tolist()))


def scratch_square(k: Kernel, side: int, channels: int) -> Lines:
    stride = 4 * round_up(channels, k.lanes) + 64  # so that the lines of a wide one fall in different sets
    memory = k.scratch(side * side * stride)
    return lambda place: memory + place * stride


def transform(k: Kernel, matrix: np.ndarray, channels: int, source: Lines, target: Lines) -> None:
    """target = matrix @ source @ matrix.T, for each channel."""
    after, before = matrix.shape
    half = scratch_square(k, max(after, before), channels)

    def along_one_axis(read: Sequence[Val], written: Sequence[Val]) -> None:
        for column, ragged in vectors.runs(k, channels, channels, k.lanes):
            values = times(k, matrix, [k.load(line + 4 * column, FLOAT, k.lanes, ragged) for line in read])
            for line, value in zip(written, values, strict=True):
                k.store(line + 4 * column, value, ragged)

    for j in k.range(0, before):
        along_one_axis(
            [source(i * before + j) for i in range(before)], [half(i * before + j) for i in range(after)]
        )
    for i in k.range(0, after):
        along_one_axis(
            [half(i * before + j) for j in range(before)], [target(i * after + j) for j in range(after)]
        )


def at_points(k: Kernel, access: Access, line: Int) -> Lines:
    return lambda point: k.line_of(access, k.start_of(access, point), line)


class TileReader:
    def __init__(self, k: Kernel, tiles: Tiles) -> None:
        self.k, self.tiles, self.taps = k, tiles, Taps(k, tiles.window, tiles.channels)
        self.count = k.number(tiles.count.count)

    def pixels(self, tile: Int) -> Lines:
        return self.taps.of(tile, self.k.line_of(self.tiles.x, self.k.start_of(self.tiles.x, 0), tile))


def _in_runs(k: Kernel, count: Int, channels: int) -> Iterator[Val]:
    together = ceil_div(TASK_CHANNELS, channels)
    for task in k.tasks(ceil_div(count, together)):
        yield from k.range(task * together, k.min((task + 1) * together, count))


def is_moderate(k: Kernel, lines: Lines, count: int, channels: int) -> Val:
    worst = k.variable(k.floats(0))
    for column, ragged in vectors.runs(k, channels, channels, k.lanes):
        values = [k.load(lines(i) + 4 * column, FLOAT, k.lanes, ragged) for i in range(count)]
        worst.value += functools.reduce(operator.add, (k.intrinsic("fabs", x) for x in values))
    return ~k.any(~(worst.value < MODERATE))


def write_tiles(k: Kernel, d: WinogradTiles) -> None:
    of_input, _, of_products = matrices(d.tile)
    source, matrix = TileReader(k, d.source), of_products.T if d.is_gradient else of_input
    for tile in _in_runs(k, source.count, d.source.channels):
        transform(k, matrix, d.source.channels, source.pixels(tile), at_points(k, d.points, tile))


def under(tile: int, result: Int, tap: Int) -> Int:
    """The place in a tile of inputs that a tap of one of its results reads."""
    return (result // tile + tap // 3) * (tile + 2) + result % tile + tap % 3


def write_gradient(k: Kernel, d: WinogradGradient) -> None:
    source, grad, inputs = TileReader(k, d.source), TileReader(k, d.grad), d.source.channels
    for output in _in_runs(k, d.grad.channels, inputs):
        taps = functools.partial(k.line_of, d.result, k.start_of(d.result, output))
        transform(k, matrices(d.tile)[1].T, inputs, at_points(k, d.points, output), taps)
        with k.when(~is_moderate(k, taps, 9, inputs)):
            for tap in k.range(0, 9):
                for column, ragged in vectors.runs(k, inputs, inputs, k.lanes):
                    k.store(taps(tap) + 4 * column, k.floats(0), ragged)
                for tile in k.range(0, source.count):
                    for result in k.range(0, d.tile**2):
                        factor, x = (
                            grad.pixels(tile)(result),
                            source.pixels(tile)(under(d.tile, result, tap)),
                        )
                        with k.when(factor.ne(grad.taps.zeros)):
                            for column, ragged in vectors.runs(k, inputs, inputs, k.lanes):
                                own, total = (
                                    k.load(at + 4 * column, FLOAT, k.lanes, ragged) for at in (x, taps(tap))
                                )
                                k.store(
                                    taps(tap) + 4 * column,
                                    k.fma(own, k.load(factor + 4 * output), total),
                                    ragged,
                                )
