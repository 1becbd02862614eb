"""Winograd's F(m x m, 3x3): (m + 2)^2 multiplications for a tile of m^2 results, in place of 9 m^2.

F(2x2) rounds about as much as the direct sum does, and F(4x4) three to four times as much.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from torch_disc.lowering import hlo
from torch_disc.lowering.forms.convolution.direct import (
    channels_first,
    channels_last,
    native,
    native_kernel_gradient,
)
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import numel

# Where the polynomials are evaluated, besides infinity. The usual 1 and 2 for F(4x4) would round more.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
MODERATE = 1e30  # a sum of squares that leaves the transforms room below overflow


@functools.cache
def _transforms(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook's matrices along one axis: of the input, of the kernel, and of the products."""
    points = np.array(POINTS[tile], float)
    others = [np.delete(points, i) for i in range(len(points))]
    of_input = np.array([*(np.append(polyfromroots(rest), 0) for rest in others), polyfromroots(points)])
    scales = np.array([np.prod(point - rest) for point, rest in zip(points, others, strict=True)])
    of_kernel = np.vstack([np.vander(points, 3, increasing=True) / scales[:, None], [0, 0, 1]])
    of_products = np.vstack([np.vander(points, tile, increasing=True), np.eye(tile)[-1]]).T
    return of_input, of_kernel, of_products


def winograd(x: Value, kernel: Value, window: Window, tile: int) -> Value:
    tiles, padded, inner = _tiled(x, window, tile)
    of_input, of_kernel, of_products = _transforms(tile)
    shape = (x.shape[0], *inner.counts, kernel.shape[0])

    def fast() -> list[Value]:
        factors = _from_tiles(of_input, padded, tiles, tile), _transform_kernel(of_kernel, kernel)
        products = hlo.dot(*factors, ([2], [2]), ([0], [0]))
        products = hlo.reshape(products, (tile + 2, tile + 2, x.shape[0], *tiles, kernel.shape[0]))
        rows = hlo.materialize(_mix(of_products, _unstacked(products, 1), 4))
        return [hlo.reshape(_mix(of_products, _unstacked(rows, 0), 2), shape)]

    def exact() -> list[Value]:
        return [channels_last(native(channels_first(padded), kernel, inner, 1))]

    [result] = hlo.cond(_are_moderate(padded, kernel), fast, exact, [(x.dtype, shape)])
    return window.cropped(channels_first(result))


def winograd_kernel_gradient(grad: Value, x: Value, window: Window, tile: int) -> Value:
    """The transpose of each step that leads from the kernel to the result."""
    tiles, padded, inner = _tiled(x, window, tile)
    of_input, of_kernel, of_products = _transforms(tile)
    missing = [whole - count for whole, count in zip(inner.counts, window.counts, strict=True)]
    whole_grad = hlo.materialize(channels_last(hlo.pad(grad, 0, [0] * 4, [0, 0, *missing])))
    shape = (grad.shape[1], x.shape[1], 3, 3)

    def fast() -> list[Value]:
        factors = (
            _from_tiles(of_products.T, whole_grad, tiles, tile),
            _from_tiles(of_input, padded, tiles, tile),
        )
        sums = hlo.reshape(hlo.dot(*factors, ([1], [1]), ([0], [0])), ((tile + 2) ** 2, numel(shape[:2])))
        transform = x.builder.constant(np.kron(of_kernel, of_kernel).T, x.dtype)
        taps = hlo.barrier(hlo.dot(transform, sums, ([1], [0])))
        return [hlo.reshape(hlo.transpose(taps, (1, 0)), shape)]

    def exact() -> list[Value]:
        unpadded = channels_first(hlo.slice(hlo.slice(whole_grad, 1, 0, grad.shape[2]), 2, 0, grad.shape[3]))
        inside = dataclasses.replace(window, before=(0, 0))
        return [native_kernel_gradient(unpadded, channels_first(padded), inside, 1)]

    return hlo.cond(_are_moderate(padded, whole_grad), fast, exact, [(x.dtype, shape)])[0]


def _tiled(x: Value, window: Window, tile: int) -> tuple[tuple[int, ...], Value, Window]:
    """How many tiles there are, `x` channels-last and padded for them all, and the window over that."""
    tiles = tuple(-(-int(count) // tile) for count in window.counts)
    whole = dataclasses.replace(window, counts=tuple(tile * count for count in tiles))
    padded = hlo.materialize(channels_last(whole.padded(x, 0)))
    return tiles, padded, dataclasses.replace(whole, before=(0, 0))


def _are_moderate(x: Value, y: Value) -> Value:
    """The transforms subtract neighbours, which would turn an infinity into NaN, or overflow."""
    if order := hlo.memory_order(y):
        y = hlo.transpose(y, order)
    return hlo.sum(x * x, range(x.rank)) + hlo.sum(y * y, range(y.rank)) < MODERATE


def _transform_kernel(matrix: np.ndarray, kernel: Value) -> Value:
    """(point, output, input)."""
    transform, points = kernel.builder.constant(np.kron(matrix, matrix), kernel.dtype), len(matrix) ** 2
    if hlo.memory_order(kernel) == (2, 3, 1, 0):  # as `freeze` stores it
        taps = hlo.reshape(hlo.transpose(kernel, (2, 3, 1, 0)), (9, numel(kernel.shape[:2])))
        product = hlo.dot(transform, taps, ([1], [0]))
        return hlo.transpose(hlo.reshape(product, (points, kernel.shape[1], kernel.shape[0])), (0, 2, 1))
    order = (1, 0) if hlo.memory_order(kernel) == (1, 0, 2, 3) else (0, 1)
    kernel = hlo.transpose(kernel, (*order, 2, 3))
    product = hlo.dot(transform, hlo.reshape(kernel, (numel(kernel.shape[:2]), 9)), ([1], [1]))
    return hlo.transpose(hlo.reshape(product, (points, *kernel.shape[:2])), (0, order[0] + 1, order[1] + 1))


def _from_tiles(matrix: np.ndarray, images: Value, tiles: tuple[int, ...], tile: int) -> Value:
    """Apply a matrix along both axes of each tile of channels-last images: (point, tile, channel)."""
    places = range(matrix.shape[1])
    rows = hlo.materialize(_mix(matrix, [hlo.slice(images, 1, i, tiles[0], tile) for i in places], 0))
    both = hlo.materialize(_mix(matrix, [hlo.slice(rows, 3, i, tiles[1], tile) for i in places], 1))
    return hlo.reshape(both, (len(matrix) ** 2, images.shape[0] * numel(tiles), images.shape[3]))


def _unstacked(x: Value, axis: int) -> list[Value]:
    return [hlo.squeeze(hlo.slice(x, axis, i, 1), [axis]) for i in range(int(x.shape[axis]))]


def _mix(matrix: np.ndarray, parts: Sequence[Value], axis: int) -> Value:
    """The matrix times a column of tensors, on a new axis. That is one loop, which stacking would not be."""
    b, first = parts[0].builder, parts[0]
    shape = (*first.shape[:axis], len(matrix), *first.shape[axis:])
    others = [i for i in range(len(shape)) if i != axis]
    terms = [
        hlo.broadcast_in_dim(part, shape, others)
        * hlo.broadcast_in_dim(b.constant(np.ascontiguousarray(column), part.dtype), shape, [axis])
        for part, column in zip(parts, matrix.T, strict=True)
    ]
    return functools.reduce(hlo.add, terms)
