"""Kernels of convolutions on channels-last images. A dense one is a Product with a Window."""

from __future__ import annotations

from dataclasses import dataclass

from torch_disc.kernel_specs import Access, Branch, Extent, Number, Window, described

TILES_PER_TASK = 60  # at most, in Winograd's products; each task transforms its part of the weight


@described
@dataclass(frozen=True)
class Depthwise:
    """Each `group` of channels by itself. The weight has a line for each tap and input of a group."""

    pixels: Extent
    group: int
    window: Window
    x: Access
    branch: Branch


@described
@dataclass(frozen=True)
class DepthwiseGradient:
    """For each of `parts` runs of `part` pixels, the sums of grad times x, in the lines of the weight."""

    pixels: Extent
    group: int
    parts: Number
    part: Number
    channels: int
    window: Window
    x: Access
    grad: Access
    sums: Access


@described
@dataclass(frozen=True)
class MaxPool:
    """The largest under each window, and its int64 number in its image: ATen's first, or its last NaN."""

    pixels: Extent
    channels: int
    window: Window
    x: Access
    values: Access
    indices: Access | None


@described
@dataclass(frozen=True)
class MaxPoolGradient:
    """The taps of a pixel are the results whose windows reach it. It sums those that have its number."""

    pixels: Extent
    per_image: Number
    channels: int
    window: Window
    grad: Access
    indices: Access
    sums: Access


@described
@dataclass(frozen=True)
class Tiles:
    """Squares of an image: a window with a tap for each of their pixels."""

    count: Extent
    channels: int
    window: Window
    x: Access


@described
@dataclass(frozen=True)
class WinogradTiles:
    """Transforms each tile of inputs, or of a result's gradient. A batch of `points` is one point."""

    tile: int  # results along a side
    is_gradient: bool
    source: Tiles
    points: Access


@described
@dataclass(frozen=True)
class WinogradResults:
    """From transformed tiles to pixels. A huge or NaN tile is summed directly instead."""

    tile: int
    is_flipped: bool  # the weight stands for its mirror image
    source: Tiles
    weight: Access  # (output, input, tap)
    points: Access  # (point, tile, input)
    targets: Window  # the row of each result within its image
    tiles_per_image: Number
    rows_per_image: Number
    branch: Branch  # with no weights: its epilogue takes the results


@described
@dataclass(frozen=True)
class WinogradGradient:
    """From the products at each point to a weight's gradient, or directly where that is huge or NaN."""

    tile: int
    source: Tiles
    grad: Tiles
    points: Access  # (point, output, input)
    result: Access  # (output, tap, input)
