"""A transposed convolution of few pixels: one product that reads the weight as it lies, then col2im."""

from __future__ import annotations

import functools

from torch_disc.lowering import hlo
from torch_disc.lowering.forms.convolution.direct import channels_first, channels_last
from torch_disc.lowering.forms.products import matrix_product
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Shape, is_static, numel

# In multiply-adds, for one element: of the weight, which the other forms rearrange, and of the product.
REARRANGING, ADDING = 200, 400
LEAST_WEIGHT, MOST_TERMS = 1 << 17, 16  # elements, and terms along one axis


def beats_rearranging(grad: Value, kernel: Value, window: Window, lengths: Shape) -> bool:
    if window.volume == 1 or not is_static(*grad.shape, *lengths) or kernel.numel < LEAST_WEIGHT:
        return False
    batch, channels, *counts = map(int, grad.shape)
    by_results = batch * int(numel(lengths)) / int(numel(window.stride)) + REARRANGING
    is_short = max(map(min, counts, window.size)) <= MOST_TERMS
    return is_short and 0 < batch * int(numel(counts)) * (1 + ADDING / channels) < by_results


def by_columns(grad: Value, kernel: Value, window: Window, lengths: Shape) -> Value:
    """For one group. Each pixel of `grad` gives a whole window, and windows that overlap are added."""
    pixels, (inputs, outputs, *_), rank = channels_last(grad), kernel.shape, window.rank
    rows = hlo.reshape(pixels, (numel(pixels.shape[:-1]), inputs))
    columns = matrix_product(rows, hlo.reshape(kernel, (inputs, outputs * window.volume)))
    by_tap = hlo.transpose(hlo.reshape(columns, (rows.shape[0], outputs, window.volume)), (0, 2, 1))
    x = hlo.reshape(hlo.materialize(by_tap, moved=True), (*pixels.shape[:-1], *window.size, outputs))
    for axis in range(rank):
        steps = window.stride[axis], window.dilation[axis]
        x = _overlap_add(x, (1 + axis, 1 + rank), steps, window.before[axis], int(lengths[axis]))
    return channels_first(x)


def _overlap_add(x: Value, axes: tuple[int, int], steps: tuple[int, int], before: int, length: int) -> Value:
    """Merges two axes into the first. An element lands at its indices times `steps`, less `before`."""
    if x.shape[axes[0]] < x.shape[axes[1]]:  # a term for each index of the shorter
        swaps = {axes[0]: axes[1], axes[1]: axes[0]}
        x, steps = hlo.transpose(x, [swaps.get(axis, axis) for axis in range(x.rank)]), (steps[1], steps[0])
    kept, summed = axes
    span = (int(x.shape[kept]) - 1) * steps[0] + 1

    def term(index: int) -> Value:
        start = index * steps[1] - before
        amounts = start, length - start - span, steps[0] - 1  # before, after and between
        low, high, interior = ([n * (axis == kept) for axis in range(x.rank - 1)] for n in amounts)
        return hlo.pad(hlo.squeeze(hlo.slice(x, summed, index, 1), [summed]), 0, low, high, interior)

    return hlo.barrier(functools.reduce(hlo.add, map(term, range(int(x.shape[summed])))))
