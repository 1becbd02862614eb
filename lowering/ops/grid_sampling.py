"""grid_sample in two and three dimensions: a weighted sum of the pixels around each point."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ops.views import select
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KEYS = -0.75  # the parameter of ATen's cubic kernel


@dataclass(frozen=True)
class _Taps:
    """Every point's neighbours along one axis of the image, which they span with an axis of their own."""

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


def _neighbours(x: Value, size: Value, mode: int, padding: int, align_corners: bool) -> list[Sequence[Value]]:
    """The place, the weight and its derivative for each neighbour of the pixel coordinates `x`."""
    if mode == _CUBIC:
        left = hlo.floor(x)
        return [
            (_confined(left + (i - 1), size, padding, align_corners)[0], weight, slope)
            for i, (weight, slope) in enumerate(_cubic_weights(x - left))
        ]
    x, slope = _confined(x, size, padding, align_corners)
    if mode == _NEAREST:
        return [(hlo.round_even(x), hlo.full_like(x, 1), hlo.full_like(x, 0))]
    left = hlo.floor(x)
    return [(left, 1 - (x - left), -slope), (left + 1, x - left, slope)]


def _taps(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> list[_Taps]:
    count, taps = x.rank - 2, []
    for axis, length in enumerate(x.shape[2:]):
        size = hlo.scalar(x.builder, length, grid.dtype)
        scale = (size - 1) / 2 if align_corners else size / 2
        # The grid lists the last axis first.
        coordinate = hlo.reshape(select(grid, -1, -1 - axis), (1,) * count + grid.shape[:-1])
        pixel = (coordinate + 1) * scale - (0 if align_corners else 0.5)
        columns = zip(*_neighbours(pixel, size, mode, padding, align_corners), strict=True)
        place, weight, slope = (hlo.concatenate(column, axis) for column in columns)
        place = hlo.where((place >= 0) & (place < size), place, -1).to(torch.int32)
        taps.append(_Taps(place, weight, slope * scale))
    return taps


def _coordinates(taps: Sequence[_Taps]) -> list[Value]:
    first = taps[0].place
    return [hlo.iota(first.builder, first.shape, len(taps), torch.int32), *(tap.place for tap in taps)]


def _product(factors: Sequence[Value]) -> Value:
    """Shaped to multiply pixels, whose last axis is the channel."""
    return hlo.unsqueeze(functools.reduce(hlo.multiply, factors), factors[0].rank)


def _pixels(image: Value, taps: Sequence[_Taps]) -> Value:
    pixels = hlo.gather(image, _coordinates(taps), range(image.rank - 1))
    return hlo.where(_product([tap.place >= 0 for tap in taps]), pixels, 0)


@lowers(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default, widen=True)
def grid_sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    channel, taps = x.rank - 1, _taps(x, grid, mode, padding, align_corners)
    terms = _pixels(hlo.moveaxis(x, 1, channel), taps) * _product([tap.weight for tap in taps])
    return hlo.moveaxis(hlo.sum(terms, range(len(taps))), channel, 1)


@lowers(aten.grid_sampler_2d_backward.default, aten.grid_sampler_3d_backward.default, widen=True)
def grid_sampler_backward(
    grad: Value, x: Value, grid: Value, mode: int, padding: int, align_corners: bool
) -> tuple[Value, Value]:
    channel, taps = x.rank - 1, _taps(x, grid, mode, padding, align_corners)
    image, grad = hlo.moveaxis(x, 1, channel), hlo.moveaxis(grad, 1, channel)
    shares = grad * _product([tap.weight for tap in taps])
    image_grad = hlo.scatter(hlo.full_like(image, 0), _coordinates(taps), range(channel), shares, hlo.add)
    pull = hlo.sum(grad * _pixels(image, taps), [len(taps) + channel], keepdim=True)
    slopes = [
        _product([tap.slope if tap is moved else tap.weight for tap in taps]) for moved in reversed(taps)
    ]
    grid_grad = hlo.concatenate([hlo.sum(pull * slope, range(len(taps))) for slope in slopes], channel)
    return hlo.moveaxis(image_grad, channel, 1), grid_grad
