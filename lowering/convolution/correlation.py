"""A convolution and its two gradients, each in the form that suits its sizes."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value
from torch_disc.lowering.convolution import direct
from torch_disc.lowering.convolution.winograd import winograd, winograd_kernel_gradient
from torch_disc.lowering.products import LANES
from torch_disc.lowering.shapes import Shape, is_static, numel
from torch_disc.lowering.windows import Window

MAX_TAPS = 64  # beyond this, an operation for each tap takes too long to compile
MANY_CHANNELS, WINOGRAD_PIXELS = 64, 144  # the fewest that repay rearranging the input


def _by_products(x: Value, kernel_shape: Shape, window: Window) -> bool:
    b = x.builder
    return (
        "convolution_by_products" in b.capabilities.traits
        and window.volume <= MAX_TAPS
        and is_static(*kernel_shape)
        and not b.is_unbounded(*x.shape)
    )


def _suits_winograd(x: Value, kernel_shape: Shape, window: Window) -> bool:
    return (
        "winograd" in x.builder.capabilities.traits
        and (window.size, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and x.dtype == torch.float32
        and min(kernel_shape[:2]) >= MANY_CHANNELS
        and x.shape[0] * numel(window.counts) >= WINOGRAD_PIXELS
    )


def correlate(x: Value, kernel: Value, window: Window, groups: int) -> Value:
    is_tiling = groups == 1 and window.volume > 1 and window.stride == window.size == window.spans
    if (
        is_tiling
        and "convolution_by_products" in x.builder.capabilities.traits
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
    if is_static(*x.shape) and x.numel < 2**30:
        if _suits_winograd(x, kernel.shape, window):
            return winograd(x, kernel, window)
        if x.shape[0] * numel(window.counts) <= kernel.shape[0] and min(kernel.shape[:2]) >= MANY_CHANNELS:
            return direct.by_patches(x, kernel, window)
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
    if by_products and groups == 1 and is_static(*x.shape) and x.numel * window.volume < 2**30:
        if _suits_winograd(x, shape, window):
            return winograd_kernel_gradient(grad, x, window)
        if shape[1] >= LANES:
            return direct.kernel_gradient_by_patches(grad, x, window)
        return direct.kernel_gradient_by_planes(grad, x, window)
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
