"""Chooses the stages that run a convolution or one of its gradients. Tensors have ATen's axes here."""

from __future__ import annotations

import dataclasses
import functools

import torch

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.stages import MOST_NARROW_TAPS, Arithmetic
from torch_disc.lowering import hlo
from torch_disc.lowering.anchors import Convolve, ConvolveBack, ConvolveForKernel
from torch_disc.lowering.forms.convolution.direct import (
    FEW_CHANNELS,
    channels_first,
    channels_last,
    repeated,
    swap_channels,
)
from torch_disc.lowering.forms.convolution.phases import by_phases
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Shape, is_static, numel, replaced
from torch_disc.lowering.kernels.factors import arithmetic_of
from torch_disc.lowering.kernels.match import convolution, winograd
from torch_disc.lowering.kernels.terms import FLOATS
from torch_disc.lowering.kernels.windows import Spread
from torch_disc.traits import Trait

MOST_TAPS = 1024
LARGEST_COPY = 2**30  # elements of an image whose channels are repeated for a depthwise kernel
LEAST_DEPTHWISE = 4  # groups, or half as many if each is one channel
SMALL_GROUPS = (2, 4, 8)  # channels, too few for a product
LEAST_PLANE_WIDTH, MOST_PLANES = 16, 7  # with so few channels, vectors run along each one's rows
MOST_SHIFTS, LEAST_SHIFTED_DEPTH = 16, 16  # the depth is for each output, since each is added again
MOST_PLANE_WIDTH = 1 << 16  # a register tile's rows must fit a stage's scratch memory


def take_convolution(anchor: Convolve) -> list[Value] | str:
    x, kernel, window = anchor.x, anchor.kernel, anchor.window
    return _why_not(x, kernel.shape, window) or [_correlate(x, kernel, window, anchor.groups)]


def take_input_gradient(anchor: ConvolveBack) -> list[Value] | str:
    (outputs, inputs, *size), groups = anchor.kernel.shape, anchor.groups
    return _why_not(anchor.grad, (inputs * groups, outputs // groups, *size), anchor.back) or [
        _input_gradient(anchor.grad, anchor.kernel, anchor.window, anchor.back, groups)
    ]


def take_kernel_gradient(anchor: ConvolveForKernel) -> list[Value] | str:
    grad, x, window, groups = anchor.grad, anchor.x, anchor.window, anchor.groups
    return _why_not(x, (grad.shape[1], x.shape[1] // groups, *window.size), window) or [
        _kernel_gradient(grad, x, window, groups, anchor.is_transposed)
    ]


def _why_not(x: Value, kernel_shape: Shape, window: Window) -> str | None:
    b = x.builder
    if x.dtype not in FLOATS or not is_static(x.shape[1], *kernel_shape):
        return "its weight's sizes change, or its type is none of float32, bfloat16 and float16"
    batch, channels, *lengths = b.stored_shape(x.shape)
    (outputs, inputs), pixels = kernel_shape[:2], numel(b.stored_shape(window.counts))
    groups = 1 if channels == inputs else int(channels // inputs)
    is_repeated = _is_depthwise(kernel_shape, groups) and outputs > channels
    if is_repeated and outputs * numel(lengths) >= LARGEST_COPY:
        return "repeating its channels would take too much memory"
    if window.volume // _run(x, window, groups) > MOST_TAPS:
        return f"it has over {MOST_TAPS} taps"
    if channels * numel(lengths) == 0 or batch * pixels * numel(kernel_shape) < max(cost.LEAST_GEMM, 1):
        return "it is too small to repay a kernel"
    return None


def _run(x: Value, window: Window, groups: int) -> int:
    """How many taps along the last axis are read as one."""
    return window.size[-1] if groups == 1 and x.shape[1] < FEW_CHANNELS and max(window.dilation) == 1 else 1


def _images(x: Value) -> Value:
    return channels_last(x).to(torch.float32)


def _is_depthwise(kernel_shape: Shape, groups: int) -> bool:
    outputs, inputs = kernel_shape[:2]
    if inputs == outputs // groups == 1:
        return groups >= LEAST_DEPTHWISE // 2
    return groups >= LEAST_DEPTHWISE and (
        inputs == 1 or (inputs in SMALL_GROUPS and outputs == groups * inputs)
    )


def _packs_pairs(x: Value, outputs: int, inputs: int) -> bool:
    """For one group. Vectors read an even number of inputs where they lie, and so pad none."""
    blocking = x.builder.blocking
    is_in_place = blocking.multiplies_bfloat16 and inputs % 2 == 0 and outputs > blocking.lanes
    pays = is_in_place or blocking.packs_pairs(inputs)
    return pays and arithmetic_of(x.builder.tensor(x)) is Arithmetic.BFLOAT16


def _winograd_tile(x: Value, kernel_shape: Shape, window: Window, groups: int) -> int | None:
    is_possible = (window.size, window.stride, window.dilation, groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not (
        is_possible
        and Trait.WINOGRAD in x.builder.capabilities.traits
        and is_static(*x.shape[1:], *window.counts)
    ):
        return None
    batch, (outputs, inputs) = int(x.builder.stored(x.shape[0])), map(int, kernel_shape[:2])
    if (is_paired := _packs_pairs(x, outputs, inputs)) and x.builder.blocking.has_matrix_unit:
        return None
    pixels = batch, *map(int, window.counts)
    return winograd.cheapest_tile(pixels, outputs, inputs, x.builder.blocking, is_paired)


def _gathered(x: Value, window: Window, groups: int) -> tuple[Value, Window, int]:
    """The images, their window, and how many taps along the last axis each of its own stands for."""
    if (run := _run(x, window, groups)) == 1:  # always so with a spread, which takes groups or a dilation
        return channels_last(x), window, 1
    none, after = [0] * x.rank, window.after(x.shape[2:])[-1]
    after = max(after, 0) if isinstance(after, int) else max(window.before[-1], 0) + window.stride[-1] + run
    x = hlo.pad(x, 0, replaced(none, x.rank - 1, window.before[-1]), replaced(none, x.rank - 1, after))
    starts = dataclasses.replace(window, size=(*window.size[:-1], 1), before=(*window.before[:-1], 0))
    return channels_last(x), starts, run


def _is_by_planes(x: Value, kernel_shape: Shape, window: Window) -> bool:
    is_depthwise = kernel_shape[:2] == (x.shape[1], 1) and x.shape[1] <= MOST_PLANES
    is_plain = window.rank > 1 and window.stride[-1] == 1 and is_static(*x.shape[2:], *window.counts)
    fits = is_plain and LEAST_PLANE_WIDTH <= window.counts[-1] <= MOST_PLANE_WIDTH
    return is_depthwise and fits and window.volume <= MOST_TAPS


def _by_planes(x: Value, kernel: Value, window: Window) -> Value:
    others, after = [0] * (x.rank - 1), max(window.after(x.shape[2:])[-1], 0)
    padded = hlo.pad(x, 0, [*others, window.before[-1]], [*others, after])
    weight = hlo.reshape(hlo.moveaxis(kernel, kernel.rank - 1, 2), (kernel.shape[0], window.volume))
    return convolution.filter_planes(padded, weight.to(torch.float32), window)


def _has_few_outputs(x: Value, kernel_shape: Shape, window: Window, groups: int) -> bool:
    """Whether they leave most of a vector idle, as an image's colours do."""
    is_plain = groups == window.stride[-1] == 1 and is_static(x.shape[-1], window.counts[-1])
    depth = numel(kernel_shape[1:-1])
    is_few = (
        2 * kernel_shape[0] <= x.builder.blocking.lanes and depth >= LEAST_SHIFTED_DEPTH * kernel_shape[0]
    )
    return (
        is_plain
        and is_few
        and 1 < window.size[-1] <= MOST_SHIFTS
        and 2 * window.spans[-1] <= window.counts[-1]
    )


def _by_shifted_sums(x: Value, kernel: Value, window: Window) -> Value:
    """Each tap along the last axis gets outputs of its own, which are then shifted and added."""
    outputs, taps, last = kernel.shape[0], window.size[-1], x.rank - 1
    stacked = hlo.reshape(hlo.moveaxis(kernel, last, 0), (taps * outputs, *kernel.shape[1:-1], 1))
    counts = (*window.counts[:-1], window.counts[-1] + window.spans[-1] - 1)
    sums = _correlate(x, stacked, dataclasses.replace(window, size=(*window.size[:-1], 1), counts=counts), 1)
    shifted = (hlo.slice(sums, last, tap * window.dilation[-1], window.counts[-1]) for tap in range(taps))
    return functools.reduce(hlo.add, (hlo.slice(y, 1, i * outputs, outputs) for i, y in enumerate(shifted)))


def _correlate(x: Value, kernel: Value, window: Window, groups: int, spread: Spread = None) -> Value:
    outputs, inputs = map(int, kernel.shape[:2])
    if not spread and _is_by_planes(x, kernel.shape, window):
        return _by_planes(x, kernel, window)
    if not spread and _has_few_outputs(x, kernel.shape, window, groups):
        return _by_shifted_sums(x, kernel, window)
    if not spread and (tile := _winograd_tile(x, kernel.shape, window, groups)):
        return channels_first(winograd.correlate(_images(x), kernel, window, tile, is_flipped=False))
    if _is_depthwise(kernel.shape, groups):
        images = channels_last(repeated(x, outputs))
        weight = hlo.transpose(hlo.reshape(kernel, (outputs, inputs, window.volume)), (2, 1, 0))
        return channels_first(convolution.depthwise(images, weight.to(torch.float32), window, spread))
    run = _run(x, window, groups)
    is_deep = x.builder.blocking.packs_pairs(run * (inputs + 1))  # enough to repay a copy of the images
    if run > 1 and run * inputs % 2 and is_deep and _packs_pairs(x, outputs, run * (inputs + 1)):
        zeros, inputs = [0] * x.rank, inputs + 1  # a channel of zeros completes the pairs
        x, kernel = (hlo.pad(each, 0, zeros, replaced(zeros, 1, 1)) for each in (x, kernel))
    images, starts, run = _gathered(x, window, groups)
    is_paired = _packs_pairs(x, outputs // groups, run * inputs) and starts.volume <= MOST_NARROW_TAPS
    is_paired = is_paired and arithmetic_of(x.builder.tensor(kernel)) is Arithmetic.BFLOAT16
    images = images.to(torch.bfloat16 if is_paired else torch.float32)
    weight = hlo.moveaxis(kernel, kernel.rank - 1, 1) if run > 1 else kernel
    weight = hlo.reshape(weight, (groups, outputs // groups, run * inputs, window.volume // run))
    return channels_first(convolution.correlate(images, weight, starts, spread))


def _input_gradient(grad: Value, kernel: Value, window: Window, back: Window, groups: int) -> Value:
    """`back` is the window of the mirrored kernel over a `grad` that is spread by the stride."""
    swapped, is_strided = swap_channels(kernel, groups), any(step > 1 for step in window.stride)
    if not is_strided and (tile := _winograd_tile(grad, swapped.shape, back, groups)):
        return channels_first(winograd.correlate(_images(grad), swapped, back, tile, is_flipped=True))
    if is_strided and not _is_depthwise(swapped.shape, groups) and all(step == 1 for step in window.dilation):
        return by_phases(_correlate, grad, swapped, window, groups, back.counts)
    mirrored = hlo.reverse(swapped, range(2, kernel.rank))
    return _correlate(grad, mirrored, back, groups, window.stride if is_strided else None)


def _kernel_gradient(grad: Value, x: Value, window: Window, groups: int, is_transposed: bool) -> Value:
    outputs, inputs = int(grad.shape[1]), int(x.shape[1]) // groups
    shape = (outputs, inputs, *window.size)
    if tile := _winograd_tile(x, shape, window, groups):
        taps = winograd.weight_gradient(_images(grad), _images(x), window, tile, is_transposed)
        return channels_first(hlo.reshape(taps, (outputs, 3, 3, inputs)))
    if _is_depthwise(shape, groups):
        images = channels_last(repeated(x, outputs))
        sums = convolution.depthwise_gradient(channels_last(grad), images, window, inputs)
        return hlo.reshape(hlo.transpose(sums, (2, 1, 0)), shape)
    images, starts, run = _gathered(x, window, groups)
    sums = convolution.weight_gradient(channels_last(grad), images, starts, groups, run * inputs)
    return channels_first(hlo.reshape(hlo.transpose(sums, (0, 2, 1, 3)), (outputs, *window.size, inputs)))
