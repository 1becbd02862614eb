"""The forms that copy out each window, and multiply that matrix of patches. All sizes are static."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms.convolution.direct import channels_first, channels_last
from torch_disc.lowering.forms.products import matrix_product
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.ir.shapes import Shape, numel

PIECE = 1 << 21  # elements of patches at a time, so that they are still in the cache when they are read
MAX_PIECES = 16  # each is compiled apart


def piece_count(x: Value, window: Window) -> int:
    return math.ceil(int(x.shape[0] * numel(window.counts) * window.volume * x.shape[1]) / PIECE)


def _places(b: Builder, padded: Shape, window: Window, size: tuple[int, ...]) -> Value:
    """(tap, window): where the first `size` taps of each window lie, in flattened (batch, *spatial)."""
    grid = (*size, padded[0], *window.counts)
    places = hlo.iota(b, grid, window.rank, torch.int32)
    for i, length in enumerate(padded[1:]):
        tap, number = (hlo.iota(b, grid, axis, torch.int32) for axis in (i, window.rank + 1 + i))
        places = places * length + number * window.stride[i] + tap * window.dilation[i]
    return hlo.reshape(places, (numel(size), numel(grid[window.rank :])))


def _pieces(x: Value, window: Window) -> Iterator[tuple[int, Value]]:
    """Runs of rows of the (window, tap x channel) matrix, each with the number of its first row."""
    padded, channels = hlo.materialize(channels_last(window.padded(x, 0))), int(x.shape[1])
    adjacent = window.size[-1] if window.dilation[-1] == 1 else 1  # taps that are copied as one
    size = (*window.size[:-1], window.size[-1] // adjacent)
    starts = hlo.transpose(_places(x.builder, padded.shape[:-1], window, size), (1, 0)) * channels
    starts, flat = hlo.materialize(starts), hlo.reshape(padded, (padded.numel,))
    windows = int(starts.shape[0])
    step = math.ceil(windows / min(piece_count(x, window), MAX_PIECES))
    for first in range(0, windows, step):
        runs = hlo.runs(flat, hlo.slice(starts, 0, first, min(step, windows - first)), adjacent * channels)
        yield first, hlo.reshape(hlo.barrier(runs), (runs.shape[0], window.volume * channels))


def by_rows(x: Value, kernel: Value, window: Window) -> Value:
    """A row for each window, times the kernel."""
    outputs, depth, spatial = kernel.shape[0], numel(kernel.shape[1:]), range(2, kernel.rank)
    if hlo.memory_order(kernel) == (*spatial, 1, 0):  # as `freeze` stores it
        weight = hlo.reshape(hlo.transpose(kernel, (*spatial, 1, 0)), (depth, outputs))
    else:
        weight = hlo.transpose(hlo.reshape(hlo.materialize(channels_last(kernel)), (outputs, depth)), (1, 0))
    product = hlo.concatenate([matrix_product(rows, weight) for _, rows in _pieces(x, window)], 0)
    return channels_first(hlo.reshape(product, (x.shape[0], *window.counts, outputs)))


def kernel_gradient(grad: Value, x: Value, window: Window) -> Value:
    outputs = grad.shape[1]
    pixels = hlo.reshape(hlo.materialize(channels_last(grad)), (grad.numel // outputs, outputs))
    products = [
        hlo.dot(hlo.slice(pixels, 0, first, rows.shape[0]), rows, ([0], [0]))
        for first, rows in _pieces(x, window)
    ]
    total = hlo.barrier(functools.reduce(hlo.add, products))
    return channels_first(hlo.reshape(total, (outputs, *window.size, x.shape[1])))
