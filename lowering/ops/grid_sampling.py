"""grid_sample in two and three dimensions: a weighted sum of the pixels around each point."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Operand, Value
from torch_disc.lowering.ops.views import select
from torch_disc.lowering.registry import lowers
from torch_disc.lowering.shapes import Dim

aten = torch.ops.aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KEYS = -0.75  # the parameter of ATen's cubic kernel


@dataclass(frozen=True)
class _Tap:
    """One neighbour of every point, along one axis."""

    place: Value  # -1 outside the image
    weight: Value
    slope: Value  # the weight's derivative by the grid's coordinate


def _confined(x: Value, size: Value, padding: int, align_corners: bool) -> tuple[Value, Value]:
    """Bring pixel coordinates into the image as the padding mode says. Also gives the derivative."""
    slope = hlo.full_like(x, 1)
    if padding == _ZEROS:
        return x, slope
    if padding == _REFLECTION:
        edge, span = (0, size - 1) if align_corners else (-0.5, size)
        phase = hlo.remainder(hlo.abs(x - edge), 2 * span)
        returning = phase >= span
        slope = hlo.where(returning ^ (x < edge), -slope, slope)
        x = hlo.where(span > 0, hlo.where(returning, 2 * span - phase, phase) + edge, 0)
    inside = (x > 0) & (x < size - 1)
    return hlo.where(x > 0, hlo.minimum(x, size - 1), 0), hlo.where(inside, slope, 0)


def _cubic_weights(t: Value) -> list[tuple[Value, Value]]:
    """The weights of four neighbours and their derivatives, for a point `t` past the second."""

    def near(d: Value, sign: int) -> tuple[Value, Value]:
        a = _KEYS
        return ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d * sign

    def far(d: Value, sign: int) -> tuple[Value, Value]:
        a = _KEYS
        return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, ((3 * a * d - 10 * a) * d + 8 * a) * sign

    return [far(t + 1, 1), near(t, 1), near(1 - t, -1), far(2 - t, -1)]


def _axis_taps(coordinate: Value, length: Dim, mode: int, padding: int, align_corners: bool) -> list[_Tap]:
    size = hlo.scalar(coordinate.builder, length, coordinate.dtype)
    scale = (size - 1) / 2 if align_corners else size / 2
    x = (coordinate + 1) * scale if align_corners else (coordinate + 1) * scale - 0.5

    def tap(place: Value, weight: Value, slope: Operand) -> _Tap:
        inside = (place >= 0) & (place < size)
        return _Tap(hlo.where(inside, place, -1).to(torch.int32), weight, scale * slope)

    if mode == _CUBIC:
        left = hlo.floor(x)
        return [
            tap(_confined(left + (i - 1), size, padding, align_corners)[0], weight, slope)
            for i, (weight, slope) in enumerate(_cubic_weights(x - left))
        ]
    x, slope = _confined(x, size, padding, align_corners)
    if mode == _NEAREST:
        return [tap(hlo.round_even(x), hlo.full_like(x, 1), 0)]
    left = hlo.floor(x)
    return [tap(left, 1 - (x - left), -slope), tap(left + 1, x - left, slope)]


def _corners(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Iterator[Sequence[_Tap]]:
    # The grid lists the last axis first.
    return itertools.product(
        *(
            _axis_taps(select(grid, -1, -1 - i), length, mode, padding, align_corners)
            for i, length in enumerate(x.shape[2:])
        )
    )


def _coordinates(corner: Sequence[_Tap]) -> list[Value]:
    first = corner[0].place
    return [hlo.iota(first.builder, first.shape, 0, torch.int32), *(tap.place for tap in corner)]


def _product(factors: Sequence[Value]) -> Value:
    """Shaped to multiply pixels, whose last axis is the channel."""
    return hlo.unsqueeze(functools.reduce(hlo.multiply, factors), factors[0].rank)


def _pixels(image: Value, corner: Sequence[_Tap]) -> Value:
    pixels = hlo.gather(image, _coordinates(corner), range(image.rank - 1))
    return hlo.where(_product([tap.place >= 0 for tap in corner]), pixels, 0)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, widen=True)
def grid_sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    image = hlo.moveaxis(x, 1, x.rank - 1)
    terms = [
        _pixels(image, corner) * _product([tap.weight for tap in corner])
        for corner in _corners(x, grid, mode, padding, align_corners)
    ]
    return hlo.moveaxis(functools.reduce(hlo.add, terms), x.rank - 1, 1)


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default, widen=True)
def grid_sampler_backward(
    grad: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> tuple[Value, Value]:
    channel = x.rank - 1
    image, grad = hlo.moveaxis(x, 1, channel), hlo.moveaxis(grad, 1, channel)
    image_grad = hlo.full_like(image, 0)
    axis_grads = [hlo.full(x.builder, (*grid.shape[:-1], 1), 0, x.dtype)] * (x.rank - 2)
    for corner in _corners(x, grid, mode, padding, align_corners):
        share = grad * _product([tap.weight for tap in corner])
        image_grad = hlo.scatter(image_grad, _coordinates(corner), range(channel), share, hlo.add)
        pull = hlo.sum(grad * _pixels(image, corner), [channel], keepdim=True)
        for i, moved in enumerate(corner):
            axis_grads[i] += pull * _product([tap.slope if tap is moved else tap.weight for tap in corner])
    return hlo.moveaxis(image_grad, channel, 1), hlo.concatenate(axis_grads[::-1], channel)
