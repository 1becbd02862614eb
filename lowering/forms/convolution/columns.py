"""A transposed convolution as one product that reads the weight as it lies, then col2im."""

from __future__ import annotations

import functools
import math

from torch_disc.kernel_ir import cost
from torch_disc.lowering import hlo
from torch_disc.lowering.forms.convolution.direct import channels_first, channels_last
from torch_disc.lowering.forms.products import stacked_product
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Shape, is_static, numel
from torch_disc.traits import Trait

# In multiply-adds, for one element: of the weight, which the other forms rearrange, and of the product.
REARRANGING, ADDING = 200, 400
LANES = 16  # outputs that fill a vector
LEAST_WORK, MOST_COLUMNS = 1 << 15, 1 << 26  # multiply-adds, and elements of the product
LEAST_WEIGHT, MOST_TERMS = 1 << 17, 16  # elements, and terms along one axis


def is_cheapest(grad: Value, kernel: Value, window: Window, groups: int, lengths: Shape) -> bool:
    """The other forms rearrange the weight, and multiply all its taps for each result, even over padding."""
    if Trait.CONVOLUTION_BY_PRODUCTS not in grad.builder.capabilities.traits:
        return False
    if window.volume == 1 or not is_static(*grad.shape, *kernel.shape, *lengths):
        return False
    (batch, channels, *counts), outputs = map(int, grad.shape), int(kernel.shape[1])
    pixels, inputs, phases = batch * math.prod(counts), channels // groups, math.prod(window.stride)
    by_results = batch * int(numel(lengths)) / phases
    may_be_winograd = window.size == (3, 3) and phases == 1  # which reads the weight as it lies
    if groups > 1:
        by_results *= cost.TAP if inputs == 1 else max(LANES / (outputs * phases), 1)
    elif kernel.numel >= LEAST_WEIGHT and not may_be_winograd:
        by_results += REARRANGING
    columns, terms = pixels * groups * outputs * window.volume, max(map(min, counts, window.size))
    fits = columns * inputs >= LEAST_WORK and columns <= MOST_COLUMNS and terms <= MOST_TERMS
    return fits and pixels * (1 + ADDING / inputs) < by_results


def by_columns(grad: Value, kernel: Value, window: Window, groups: int, lengths: Shape) -> Value:
    """Each pixel of `grad` gives a whole window, and windows that overlap are added."""
    pixels, rank = channels_last(grad), window.rank
    count, inputs, outputs = numel(pixels.shape[:-1]), kernel.shape[0] // groups, kernel.shape[1]
    rows = hlo.transpose(hlo.reshape(pixels, (count, groups, inputs)), (1, 0, 2))
    columns = stacked_product(rows, hlo.reshape(kernel, (groups, inputs, outputs * window.volume)))
    by_tap = hlo.transpose(hlo.reshape(columns, (groups, count, outputs, window.volume)), (1, 3, 0, 2))
    shape = (*pixels.shape[:-1], *window.size, groups * outputs)
    x = hlo.reshape(hlo.materialize(by_tap, moved=True), shape)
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
