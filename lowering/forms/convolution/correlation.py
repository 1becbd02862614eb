"""A convolution and its two gradients, each in the form that suits its sizes."""

from __future__ import annotations

import math

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms.convolution import direct, patches
from torch_disc.lowering.forms.convolution.winograd import POINTS, winograd, winograd_kernel_gradient
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Shape, is_static, numel
from torch_disc.traits import Trait

MAX_TAPS = 64  # beyond this, an operation for each tap takes too long to compile
MANY_CHANNELS = 64  # the fewest that repay rearranging the input
# What an element costs, in floating-point operations of a matrix product.
TRANSFORMED, COPIED = 130, 50


def _by_products(x: Value, kernel_shape: Shape, window: Window) -> bool:
    b = x.builder
    return (
        Trait.CONVOLUTION_BY_PRODUCTS in b.capabilities.traits
        and window.volume <= MAX_TAPS
        and is_static(*kernel_shape)
        and not b.is_unbounded(*x.shape)
    )


def _winograd_tile(x: Value, kernel_shape: Shape, window: Window) -> int | None:
    """The size of tile that costs least, unless patches cost less."""
    is_possible = (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
    (outputs, inputs), batch = map(int, kernel_shape[:2]), int(x.shape[0])
    is_wanted = Trait.WINOGRAD in x.builder.capabilities.traits and min(outputs, inputs) >= MANY_CHANNELS
    if not (is_possible and is_wanted and x.dtype == torch.float32):
        return None

    def cost(tile: int | None) -> int:
        tiles = batch * math.prod(math.ceil(int(count) / (tile or 1)) for count in window.counts)
        if tile is None:
            return 9 * inputs * (2 * tiles * outputs + COPIED * (tiles + outputs))
        moved = tiles * (inputs + outputs) + inputs * outputs
        return (tile + 2) ** 2 * (2 * tiles * inputs * outputs + TRANSFORMED * moved)

    return min([None, *POINTS], key=cost)


def _can_gather(x: Value, window: Window) -> bool:
    """Whether patches have static places, which fit in an int32."""
    if not is_static(*x.shape):
        return False
    ends = zip(window.counts, window.stride, window.spans, x.shape[2:], window.before, strict=True)
    lengths = [max(count * step + span, length + before) for count, step, span, length, before in ends]
    return bool(x.numel > 0 and numel((*x.shape[:2], *lengths)) < 2**30)


def correlate(x: Value, kernel: Value, window: Window, groups: int) -> Value:
    is_tiling = groups == 1 and window.volume > 1 and window.stride == window.size == window.spans
    if (
        is_tiling
        and Trait.CONVOLUTION_BY_PRODUCTS in x.builder.capabilities.traits
        and is_static(*x.shape, *kernel.shape)
    ):
        return direct.by_tiles(x, kernel, window)
    if not _by_products(x, kernel.shape, window):
        return direct.native(x, kernel, window, groups)
    if groups > 1:
        is_depthwise = kernel.shape[1] == 1
        return (
            direct.depthwise(x, kernel, window) if is_depthwise else direct.native(x, kernel, window, groups)
        )
    if window.volume == 1:
        return direct.pointwise(x, kernel, window)
    if _can_gather(x, window):
        if tile := _winograd_tile(x, kernel.shape, window):
            return winograd(x, kernel, window, tile)
        # XLA's own kernel copies no patches, but is slow on few channels.
        if patches.piece_count(x, window) <= (1 if x.shape[1] >= 16 else patches.MAX_PIECES):
            return patches.by_rows(x, kernel, window)
    return direct.native(x, kernel, window, groups)


def input_gradient(grad: Value, kernel: Value, window: Window, groups: int, lengths: Shape) -> Value:
    """Also a transposed convolution. `window` is that of the convolution that gave `grad` its shape."""
    ones = (1,) * window.rank
    before = tuple(span - 1 - before for span, before in zip(window.spans, window.before, strict=True))
    back = Window(window.size, ones, before, window.dilation, lengths)
    kernel = _swap_channels(hlo.reverse(kernel, range(2, kernel.rank)), groups)
    if window.stride == ones:
        return correlate(grad, kernel, back, groups)
    if _by_products(grad, kernel.shape, window):
        if window.volume == 1:
            dense = correlate(
                grad, kernel, Window(ones, ones, (0,) * window.rank, ones, window.counts), groups
            )
            return back.taps(back.padded(_spread(dense, window.stride), 0))[0]
        if groups > 1 and kernel.shape[1] == 1:
            return correlate(_spread(grad, window.stride), kernel, back, groups)
    if not is_static(*lengths):
        return correlate(_spread(grad, window.stride), kernel, back, groups)
    return direct.native(grad, kernel, back, groups, window.stride)


def _spread(x: Value, stride: tuple[int, ...]) -> Value:
    none = [0] * x.rank
    return hlo.pad(x, 0, none, none, [0, 0, *(step - 1 for step in stride)])


def _swap_channels(kernel: Value, groups: int) -> Value:
    """From (groups * a, b, ...) to (groups * b, a, ...)."""
    a, b, size = kernel.shape[0] // groups, kernel.shape[1], kernel.shape[2:]
    return hlo.reshape(hlo.moveaxis(hlo.reshape(kernel, (groups, a, b, *size)), 1, 2), (groups * b, a, *size))


def kernel_gradient(grad: Value, x: Value, window: Window, groups: int) -> Value:
    shape = (grad.shape[1], x.shape[1] // groups, *window.size)
    by_products, is_depthwise = _by_products(x, shape, window), groups > 1 and shape[1] == 1
    if by_products and groups == 1 and _can_gather(x, window):
        if tile := _winograd_tile(x, shape, window):
            return winograd_kernel_gradient(grad, x, window, tile)
        return patches.kernel_gradient(grad, x, window)
    # A convolution's kernel needs static sizes, and here the kernel would be `grad`.
    is_dynamic = not is_static(*grad.shape[2:]) and window.volume <= MAX_TAPS
    if (is_depthwise and (by_products or is_dynamic)) or (groups == 1 and is_dynamic):
        summed = [0, *range(2, x.rank)]
        taps = window.taps(window.padded(direct.repeated(x, shape[0]) if is_depthwise else x, 0))
        sums = [
            hlo.sum(grad * t, summed) if is_depthwise else hlo.dot(grad, t, (summed, summed)) for t in taps
        ]
        stacked = hlo.concatenate([hlo.unsqueeze(tap, 0) for tap in sums], 0)
        return hlo.reshape(hlo.moveaxis(stacked, 0, stacked.rank - 1), shape)
    return direct.native_kernel_gradient(grad, x, window, groups)
