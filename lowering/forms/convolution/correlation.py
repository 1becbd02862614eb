"""A convolution and its two gradients, each in the form that suits its sizes."""

from __future__ import annotations

import dataclasses
import math
import operator

from torch_disc.lowering import anchors, hlo
from torch_disc.lowering.forms.convolution import columns, direct, patches
from torch_disc.lowering.forms.convolution.phases import by_phases
from torch_disc.lowering.forms.products import as_factor
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.shapes import Shape, is_static, numel
from torch_disc.traits import Trait

MAX_TAPS = 64  # beyond this, an operation for each tap takes too long to compile
MOST_OVERLAP = 8  # XLA's transposed convolution stores a copy of the result for each window that reaches it


def _by_products(x: Value, kernel_shape: Shape, window: Window) -> bool:
    b = x.builder
    return (
        Trait.CONVOLUTION_BY_PRODUCTS in b.capabilities.traits
        and window.volume <= MAX_TAPS
        and is_static(*kernel_shape)
        and not b.is_unbounded(*x.shape)
    )


def _is_linear(window: Window, groups: int) -> bool:
    """Whether each pixel is a row of a plain product."""
    return groups == window.volume == math.prod(window.stride) == 1 and not any(window.before)


def _can_gather(x: Value, window: Window) -> bool:
    """Whether patches have static places, which fit in an int32."""
    if not is_static(*x.shape):
        return False
    ends = zip(window.counts, window.stride, window.spans, x.shape[2:], window.before, strict=True)
    lengths = [max(count * step + span, length + before) for count, step, span, length, before in ends]
    return bool(x.numel > 0 and numel((*x.shape[:2], *lengths)) < 2**30)


def _without_border(x: Value, window: Window) -> tuple[Value, Window]:
    """Zeros that the model puts around an image, as for TensorFlow's "same", can be the window's own."""
    source, before = x.builder.zero_bordered.get(x, (x, ()))
    if source is x or source.shape[:2] != x.shape[:2] or not is_static(*x.shape[2:]) or 0 in source.shape:
        return x, window
    return source, dataclasses.replace(window, before=tuple(map(operator.add, window.before, before[2:])))


def correlate(x: Value, kernel: Value, window: Window, groups: int) -> Value:
    is_tiling = groups == 1 and window.volume > 1 and window.stride == window.size == window.spans
    by_tiles = is_tiling and Trait.CONVOLUTION_BY_PRODUCTS in x.builder.capabilities.traits
    by_tiles = by_tiles and is_static(*x.shape, *kernel.shape)
    # The tiles of a channels-last image would first be copied, where a kernel reads them as they lie.
    is_plain = _is_linear(window, groups) or (by_tiles and hlo.memory_order(x) != (0, *range(2, x.rank), 1))
    images, wider = _without_border(x, window)
    if not is_plain and (made := x.builder.offer(anchors.Convolve(images, kernel, wider, groups))):
        return made[0]
    if by_tiles:
        return direct.by_tiles(x, kernel, window)
    by_products = _by_products(x, kernel.shape, window)
    if by_products and groups == window.volume == 1:
        return direct.pointwise(x, kernel, window)
    x, kernel = as_factor(x), as_factor(kernel)
    if not by_products:
        return direct.native(x, kernel, window, groups)
    if groups > 1:
        is_depthwise = kernel.shape[1] == 1
        return (
            direct.depthwise(x, kernel, window) if is_depthwise else direct.native(x, kernel, window, groups)
        )
    # XLA's own kernel copies no patches, but is slow on few channels.
    most_pieces = patches.MAX_PIECES if x.shape[1] < direct.FEW_CHANNELS else 1
    if _can_gather(x, window) and patches.piece_count(x, window) <= most_pieces:
        return patches.by_rows(x, kernel, window)
    return direct.native(x, kernel, window, groups)


def input_gradient(grad: Value, kernel: Value, window: Window, groups: int, lengths: Shape) -> Value:
    """Also a transposed convolution. `window` is that of the convolution that gave `grad` its shape."""
    if columns.is_cheapest(grad, kernel, window, groups, lengths):
        return columns.by_columns(grad, kernel, window, groups, lengths)
    ones = (1,) * window.rank
    before = tuple(span - 1 - before for span, before in zip(window.spans, window.before, strict=True))
    back = Window(window.size, ones, before, window.dilation, lengths)
    anchor = anchors.ConvolveBack(grad, kernel, window, back, groups)
    if not _is_linear(window, groups) and (made := grad.builder.offer(anchor)):
        return made[0]
    is_standard = groups == 1 and window.dilation == ones and min(before + window.before) >= 0
    if Trait.CUDNN_CONVOLUTIONS in grad.builder.capabilities.traits and is_standard and is_static(*lengths):
        return direct.native_input_gradient(as_factor(grad), as_factor(kernel), back, window.stride)
    is_long = window.stride != ones and window.volume > MOST_OVERLAP * math.prod(window.stride)
    if is_long and window.dilation == ones and is_static(*lengths, *kernel.shape):
        return by_phases(correlate, grad, direct.swap_channels(kernel, groups), window, groups, lengths)
    kernel = direct.swap_channels(hlo.reverse(kernel, range(2, kernel.rank)), groups)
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
    if is_long or not is_static(*lengths):
        # Padded here: `Window.padding` does not allow for last rows that no window reached.
        whole = back.padded(_spread(grad, window.stride), 0)
        return correlate(whole, kernel, dataclasses.replace(back, before=(0,) * window.rank), groups)
    return direct.native(as_factor(grad), as_factor(kernel), back, groups, window.stride)


def _spread(x: Value, stride: tuple[int, ...]) -> Value:
    none = [0] * x.rank
    return hlo.pad(x, 0, none, none, [0, 0, *(step - 1 for step in stride)])


def kernel_gradient(grad: Value, x: Value, window: Window, groups: int, is_transposed: bool) -> Value:
    """For a transposed convolution, `grad` is its input and `x` its result's gradient."""
    shape = (grad.shape[1], x.shape[1] // groups, *window.size)
    if made := x.builder.offer(anchors.ConvolveForKernel(grad, x, window, groups, is_transposed)):
        return made[0]
    # With changing sizes this may be plain sums, which must not be of a half type.
    grad, x = (as_factor(v) if is_static(*x.shape[2:]) else v.to(opmath(v.dtype)) for v in (grad, x))
    by_products, is_depthwise = _by_products(x, shape, window), groups > 1 and shape[1] == 1
    if by_products and groups == 1 and _can_gather(x, window):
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
