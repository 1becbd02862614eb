"""Winograd's F(2x2, 3x3): 16 multiplications for each tile of four results, in place of 36.

Its coefficients are 1 and 1/2, so it rounds about as much as the direct sum does.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value
from torch_disc.lowering.convolution.direct import (
    channels_first,
    channels_last,
    native,
    native_kernel_gradient,
)
from torch_disc.lowering.shapes import numel
from torch_disc.lowering.windows import Window

_KERNEL_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
_OUTPUT_TRANSFORM = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
# Row i of the input's transform is d[FIRST[i]] + SIGN[i] * d[SECOND[i]].
_FIRST, _SIGN, _SECOND = [0, 1, 2, 1], [-1, 1, -1, -1], [2, 2, 1, 3]


def winograd(x: Value, kernel: Value, window: Window) -> Value:
    tiles, padded, inner = _tiled(x, window)
    shape = (4, 4, x.shape[0], *tiles, kernel.shape[0])

    def fast() -> list[Value]:
        products = hlo.dot(_transform_input(padded, tiles), _transform_kernel(kernel), ([2], [2]), ([0], [0]))
        return [hlo.reshape(products, shape)]

    def exact() -> list[Value]:
        return [_as_products(channels_last(native(channels_first(padded), kernel, inner, 1)), tiles)]

    [products] = hlo.cond(_are_moderate(padded, kernel), fast, exact, [(x.dtype, shape)])
    return window.cropped(channels_first(_transform_output(products)))


def winograd_kernel_gradient(grad: Value, x: Value, window: Window) -> Value:
    """The transpose of each step that leads from the kernel to the result."""
    b, (batch, outputs) = x.builder, grad.shape[:2]
    tiles, padded, inner = _tiled(x, window)
    shape = (outputs, x.shape[1], 3, 3)

    def fast() -> list[Value]:
        odd = [whole - count for whole, count in zip(inner.counts, window.counts, strict=True)]
        split = hlo.reshape(
            hlo.pad(grad, 0, [0] * 4, [0, 0, *odd]), (batch, outputs, tiles[0], 2, tiles[1], 2)
        )
        corners = hlo.materialize(hlo.transpose(split, (3, 5, 1, 0, 2, 4)))
        corners = hlo.reshape(corners, (4, outputs, batch * numel(tiles)))
        weights = np.kron(_OUTPUT_TRANSFORM, _OUTPUT_TRANSFORM).reshape(4, 16, 1, 1)
        terms = [hlo.slice(corners, 0, i, 1) * b.constant(weights[i], x.dtype) for i in range(4)]
        of_products = hlo.barrier(functools.reduce(hlo.add, terms))
        sums = hlo.dot(of_products, _transform_input(padded, tiles), ([2], [1]), ([0], [0]))
        transform = b.constant(np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM).T, x.dtype)
        taps = hlo.barrier(hlo.dot(transform, hlo.reshape(sums, (16, numel(shape[:2]))), ([1], [0])))
        return [hlo.reshape(hlo.transpose(taps, (1, 0)), shape)]

    def exact() -> list[Value]:
        return [
            native_kernel_gradient(
                grad, channels_first(padded), dataclasses.replace(window, before=(0, 0)), 1
            )
        ]

    return hlo.cond(_are_moderate(padded, grad), fast, exact, [(x.dtype, shape)])[0]


def _tiled(x: Value, window: Window) -> tuple[tuple[int, ...], Value, Window]:
    """How many tiles there are, `x` channels-last and padded for them all, and the window over that."""
    tiles = tuple((int(count) + 1) // 2 for count in window.counts)
    whole = dataclasses.replace(window, counts=tuple(2 * count for count in tiles))
    return (
        tiles,
        hlo.materialize(channels_last(whole.padded(x, 0))),
        dataclasses.replace(whole, before=(0, 0)),
    )


def _are_moderate(x: Value, y: Value) -> Value:
    """The transforms subtract neighbours, which would turn an infinity into NaN, or overflow."""
    return hlo.sum(x * x, range(x.rank)) + hlo.sum(y * y, range(y.rank)) < np.inf


def _transform_kernel(kernel: Value) -> Value:
    """(16, output, input)."""
    transform = kernel.builder.constant(np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM), kernel.dtype)
    if hlo.memory_order(kernel) == (2, 3, 1, 0):  # as `freeze` stores it
        taps = hlo.reshape(hlo.transpose(kernel, (2, 3, 1, 0)), (9, numel(kernel.shape[:2])))
        product = hlo.dot(transform, taps, ([1], [0]))
        return hlo.transpose(hlo.reshape(product, (16, kernel.shape[1], kernel.shape[0])), (0, 2, 1))
    order = (1, 0) if hlo.memory_order(kernel) == (1, 0, 2, 3) else (0, 1)
    kernel = hlo.transpose(kernel, (*order, 2, 3))
    product = hlo.dot(transform, hlo.reshape(kernel, (numel(kernel.shape[:2]), 9)), ([1], [1]))
    return hlo.transpose(hlo.reshape(product, (16, *kernel.shape[:2])), (0, order[0] + 1, order[1] + 1))


def _transform_input(padded: Value, tiles: tuple[int, ...]) -> Value:
    """(16, tile, channel). Gathering rows of channels makes one loop of it; stacking slices is 3x slower."""
    b, (batch, height, width, channels) = padded.builder, padded.shape
    grid = (batch, *tiles)
    image, row, column = (hlo.iota(b, grid, axis, torch.int32) for axis in range(3))
    corners = hlo.reshape((image * height + row * 2) * width + column * 2, (1, numel(grid)))
    pixels = hlo.reshape(padded, (batch * height * width, channels))

    def read(rows: list[int], columns: list[int]) -> Value:
        offsets = np.add.outer(np.multiply(rows, int(width)), columns).reshape(16, 1)
        return hlo.gather(pixels, [hlo.barrier(corners + b.constant(offsets, torch.int32))], [0])

    row_sign, column_sign = (
        b.constant(spread(_SIGN, 4).reshape(16, 1, 1), padded.dtype) for spread in (np.repeat, np.tile)
    )
    first, second = (read(rows, _FIRST) + column_sign * read(rows, _SECOND) for rows in (_FIRST, _SECOND))
    return hlo.barrier(first + row_sign * second)


def _transform_output(products: Value) -> Value:
    """From (4, 4, batch, *tiles, channel) to (batch, height, width, channel)."""

    def halve(x: Value) -> list[Value]:
        m = [hlo.squeeze(hlo.slice(x, 0, i, 1), [0]) for i in range(4)]
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]

    def stack(parts: list[Value], axis: int) -> Value:
        return hlo.concatenate([hlo.unsqueeze(part, axis) for part in parts], axis)

    batch, rows, columns, channels = products.shape[2:]
    tiles = stack([stack(halve(row), 3) for row in halve(products)], 2)
    return hlo.reshape(tiles, (batch, 2 * rows, 2 * columns, channels))


def _as_products(result: Value, tiles: tuple[int, ...]) -> Value:
    """What `_transform_output` turns into `result`: each corner of the 4x4 reaches one result alone."""
    split = hlo.reshape(result, (result.shape[0], tiles[0], 2, tiles[1], 2, result.shape[3]))
    signs = result.builder.constant(np.reshape([1, -1, -1, 1], (2, 2, 1, 1, 1, 1)), result.dtype)
    corners = hlo.transpose(split, (2, 4, 0, 1, 3, 5)) * signs
    return hlo.pad(corners, 0, [0] * 6, [0] * 6, [2, 2, 0, 0, 0, 0])
