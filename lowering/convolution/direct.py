"""The forms that do each multiplication of the definition."""

from __future__ import annotations

import functools

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Builder, Value
from torch_disc.lowering.products import FEW_ROWS, LANES, left_product, matrix_product
from torch_disc.lowering.shapes import Dim, Shape, inverse, is_static, numel
from torch_disc.lowering.windows import Window


def channels_last(x: Value) -> Value:
    return hlo.moveaxis(x, 1, x.rank - 1)


def channels_first(x: Value) -> Value:
    return hlo.moveaxis(x, x.rank - 1, 1)


def in_channels_last(x: Value) -> Value:
    """The same tensor, such that what is computed from it lies channels-last in memory."""
    moved = channels_last(x)
    return channels_first(hlo.materialize(moved)) if hlo.memory_order(moved) else x


def native(
    x: Value, kernel: Value, window: Window, groups: int, spread: tuple[int, ...] | None = None
) -> Value:
    """The compiler's own convolution, of an `x` whose elements stand `spread` apart."""
    lengths = [(n - 1) * s + 1 for n, s in zip(x.shape[2:], spread, strict=True)] if spread else x.shape[2:]
    geometry = window.stride, window.padding(lengths), window.dilation, spread, groups
    if "row_major_kernels" not in x.builder.capabilities.traits:
        return window.cropped(hlo.convolution(x, kernel, (range(x.rank),) * 3, *geometry))
    last = (0, x.rank - 1, *range(1, x.rank - 1))
    order = hlo.memory_order(kernel) or range(x.rank)
    axes = last, inverse(order), last
    result = hlo.convolution(channels_last(x), hlo.transpose(kernel, order), axes, *geometry)
    return window.cropped(channels_first(result))


def pointwise(x: Value, kernel: Value, window: Window) -> Value:
    """A window of one element is a linear layer."""
    [tap] = window.taps(window.padded(x, 0))
    pixels, weight = channels_last(tap), hlo.transpose(hlo.reshape(kernel, kernel.shape[:2]), (1, 0))
    if not is_static(*pixels.shape):
        return channels_first(matrix_product(pixels, weight))
    rows = hlo.reshape(pixels, (numel(pixels.shape[:-1]), pixels.shape[-1]))
    return channels_first(hlo.reshape(matrix_product(rows, weight), (*pixels.shape[:-1], weight.shape[1])))


def by_tiles(x: Value, kernel: Value, window: Window) -> Value:
    """Windows that lie side by side, as in a vision transformer, are the rows of a linear layer."""
    x, pairs = window.padded(x, 0), list(zip(window.counts, window.size, strict=True))
    for axis, (count, size) in enumerate(pairs, 2):
        x = hlo.slice(x, axis, 0, count * size)
    split = hlo.reshape(x, (*x.shape[:2], *(length for pair in pairs for length in pair)))
    tiles = hlo.transpose(split, (0, *range(2, split.rank, 2), *range(1, split.rank, 2)))
    depth, pixels = numel(kernel.shape[1:]), (x.shape[0], *window.counts)
    weight = hlo.transpose(hlo.reshape(kernel, (kernel.shape[0], depth)), (1, 0))
    product = matrix_product(hlo.reshape(tiles, (numel(pixels), depth)), weight)
    return channels_first(hlo.reshape(product, (*pixels, kernel.shape[0])))


def depthwise(x: Value, kernel: Value, window: Window) -> Value:
    """One input channel for each output: a sum of shifted copies, which fuses into a single loop."""
    outputs, padded = kernel.shape[0], window.padded(in_channels_last(repeated(x, kernel.shape[0])), 0)
    weights = hlo.materialize(hlo.transpose(hlo.reshape(kernel, (outputs, window.volume)), (1, 0)))
    # Stored, because a padding that is fused in is tested again for each tap.
    terms = [
        tap * hlo.broadcast_in_dim(hlo.squeeze(hlo.slice(weights, 0, i, 1), [0]), tap.shape, [1])
        for i, tap in enumerate(window.taps(hlo.barrier(padded)))
    ]
    return functools.reduce(hlo.add, terms)


def repeated(x: Value, channels: Dim) -> Value:
    """Repeat each channel until there are `channels`."""
    if x.shape[1] == channels:
        return x
    copies = hlo.broadcast(hlo.unsqueeze(x, 2), (*x.shape[:2], channels // x.shape[1], *x.shape[2:]))
    return hlo.reshape(copies, (x.shape[0], channels, *x.shape[2:]))


def _places(b: Builder, padded: Shape, window: Window) -> Value:
    """(tap, window): where each tap of each window lies, in flattened images of shape (batch, *spatial)."""
    grid = (*window.size, padded[0], *window.counts)
    places = hlo.iota(b, grid, window.rank, torch.int32)
    for i, length in enumerate(padded[1:]):
        tap, number = (hlo.iota(b, grid, axis, torch.int32) for axis in (i, window.rank + 1 + i))
        places = places * length + number * window.stride[i] + tap * window.dilation[i]
    return hlo.reshape(places, (window.volume, numel(grid[window.rank :])))


def kernel_gradient_by_patches(grad: Value, x: Value, window: Window) -> Value:
    padded = hlo.materialize(channels_last(window.padded(x, 0)))
    places = hlo.materialize(hlo.transpose(_places(x.builder, padded.shape[:-1], window), (1, 0)))
    patches = hlo.gather(hlo.reshape(padded, (numel(padded.shape[:-1]), x.shape[1])), [places], [0])
    rows = hlo.reshape(hlo.materialize(hlo.moveaxis(grad, 1, 0)), (grad.shape[1], places.shape[0]))
    product = hlo.dot(rows, hlo.reshape(patches, (places.shape[0], numel(patches.shape[1:]))), ([1], [0]))
    return channels_first(hlo.reshape(hlo.barrier(product), (grad.shape[1], *window.size, x.shape[1])))


def kernel_gradient_by_planes(grad: Value, x: Value, window: Window) -> Value:
    """For few input channels, where patches are cheaper to gather channels-first than `grad` to transpose."""
    (batch, channels), pixels = x.shape[:2], numel(window.counts)
    padded = hlo.materialize(window.padded(x, 0))
    places = hlo.materialize(_places(x.builder, (1, *padded.shape[2:]), window))
    patches = hlo.take(hlo.reshape(padded, (batch, channels, numel(padded.shape[2:]))), places, 2)
    rows = hlo.reshape(patches, (batch, channels * window.volume, pixels))
    columns = hlo.reshape(hlo.materialize(channels_last(grad)), (batch, pixels, grad.shape[1]))
    total = hlo.sum(hlo.barrier(hlo.dot(rows, columns, ([2], [1]), ([0], [0]))), [0])
    return hlo.reshape(hlo.transpose(total, (1, 0)), (grad.shape[1], channels, *window.size))


def native_kernel_gradient(grad: Value, x: Value, window: Window, groups: int) -> Value:
    """The batch is summed over as if it were channels, and stride and dilation trade places."""
    size = tuple(map(int, window.counts))
    swapped = Window(size, window.dilation, window.before, window.stride, window.size)
    axes = ((1, 0, *range(2, x.rank)),) * 3
    padding = swapped.padding(x.shape[2:])
    return hlo.convolution(x, grad, axes, swapped.stride, padding, swapped.dilation, batch_groups=groups)


def by_patches(x: Value, kernel: Value, window: Window) -> Value:
    """The kernel, as it lies in memory, times a matrix of patches. For few pixels and a large kernel."""
    b, (batch, channels), outputs = x.builder, x.shape[:2], kernel.shape[0]
    pixels = int(batch * numel(window.counts))
    planes = hlo.materialize(hlo.moveaxis(window.padded(x, 0), 1, 0))
    places = hlo.materialize(hlo.pad(_places(b, planes.shape[1:], window), 0, (0, 0), (0, -pixels % LANES)))
    patches = hlo.take(hlo.reshape(planes, (channels, numel(planes.shape[1:]))), places, 1)
    depth = channels * window.volume
    columns = hlo.reshape(hlo.materialize(patches, moved=True), (depth, places.shape[1]))
    product = hlo.slice(left_product(hlo.reshape(kernel, (outputs, depth)), columns), 1, 0, pixels)
    result = hlo.moveaxis(hlo.reshape(product, (outputs, batch, *window.counts)), 0, 1)
    return result if pixels <= FEW_ROWS else in_channels_last(result)
