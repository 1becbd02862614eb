"""Convolutions of any geometry, and their weights' gradients. Images are channels-last here."""

from __future__ import annotations

import dataclasses

import torch

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.accesses import SlidingWindow, WindowAxis
from torch_disc.kernel_ir.stages import Depthwise, DepthwiseGradient, Factor, Gemm
from torch_disc.lowering import hlo
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.epilogues import Epilogue, grow_epilogue, plain_branch
from torch_disc.lowering.kernels.factors import Side, arithmetic_of
from torch_disc.lowering.kernels.groups import seed
from torch_disc.lowering.kernels.terms import Terms
from torch_disc.lowering.kernels.views import Matrices, Move
from torch_disc.lowering.kernels.windows import Images, Spread, dense, described

# Of the pixels that a weight's gradient sums apart. A part stays in the cache for all taps.
LEAST_PART, MOST_PARTS = 512, 256
LEAST_DEPTHWISE_PART, MOST_DEPTHWISE_PARTS = 128, 64
LEAST_PACKED_DEPTHWISE = 1 << 13  # elements of a weight that repay a phase of their own


def correlate(x: Value, weight: Value, window: Window, spread: Spread) -> Value:
    """`weight` is (group, output, input, tap). A tap's inputs lie side by side from its place in `x`."""
    shape = (x.shape[0], *window.counts, weight.shape[0] * weight.shape[1])
    return seed("implicit_gemm", [x, weight], shape, window=window, spread=spread)


def match_implicit_gemm(block: Block, op: Operation) -> None:
    images, weight = Images(block.b, op.operands[0], **op.attributes), op.operands[1]
    (groups, outputs, inputs, _), group = weight.shape, grow_epilogue(block, op)
    reads = [
        (read, taps_last)
        for taps_last, summed in ((True, (2, 3)), (False, (3, 2)))
        if (read := Side(weight, (0,), summed).read([Terms(), Terms()])) and (read.along_k or not taps_last)
    ]
    read, taps_last = min(reads, key=lambda pair: pair[0].terms.copies)
    call, by_group = group.call, Move.transposition((images.rows, groups, outputs), (1, 0, 2))
    a = Factor((images.read(call, ((groups, inputs),), inputs),), True, inputs)
    epilogue = Epilogue(group, list(group.members), [op], (groups, images.rows, outputs), (by_group,))
    extents = call.extent([groups]), call.extent(op.results[0].true_shape[:-1])
    branches, arithmetic = (epilogue.branch([read.described(call)]),), arithmetic_of(images.x, weight)
    gemm = Gemm(*extents, inputs, a, branches, arithmetic, images.described(call), taps_last)
    group.replace(gemm, images.rows * weight.numel)


def weight_gradient(grad: Value, x: Value, window: Window, groups: int, inputs: int) -> Value:
    """(group, tap, output, input). Each batch of the product is one tap of one group."""
    b, call = x.builder, Call(x.builder)
    grad, x = hlo.fill_padding(grad, range(grad.rank - 1), 0), hlo.fill_padding(x, [0], 0)
    images, outputs = Images(b, b.tensor(x), window), int(grad.shape[-1]) // groups
    taps, pixels = images.taps, images.rows
    of_grad = dense(b.tensor(grad), ((groups, outputs), (taps, 0)), ((pixels, groups * outputs),), outputs)
    a = Factor((call.read(of_grad),), False, outputs)
    weight = Factor((images.read(call, ((groups, inputs), (taps, 0)), inputs),), False, inputs)
    places = ((groups * taps, outputs * inputs),), ((outputs, inputs),)
    branch = plain_branch(inputs, weight, call.write(torch.float32, (groups, taps, outputs, inputs), *places))
    # The parts' sums must take less memory than what they are made of.
    call.split(pixels, max(LEAST_PART, 2 * taps * outputs * inputs // (outputs + inputs)), MOST_PARTS)
    extents, arithmetic = (
        (call.extent([groups * taps]), call.extent([outputs])),
        arithmetic_of(images.x, b.tensor(grad)),
    )
    gemm = Gemm(*extents, pixels, a, (branch,), arithmetic, images.described(call), gathers_weight=True)
    return _summed(*call.emit(gemm, groups * taps * pixels * outputs * inputs))


def _summed(parts: Value) -> Value:
    return hlo.squeeze(parts, [0]) if parts.shape[0] == 1 else hlo.sum(parts, [0])


def depthwise(x: Value, weight: Value, window: Window, spread: Spread) -> Value:
    """`weight` is (tap, input of a group, channel)."""
    return seed(
        "depthwise", [x, weight], (x.shape[0], *window.counts, x.shape[-1]), window=window, spread=spread
    )


def filter_planes(x: Value, weight: Value, window: Window) -> Value:
    """A depthwise convolution in ATen's own order, whose vectors run along the last axis.

    `x` is padded along that axis already, and the window's stride there is 1. `weight` is (channel, tap),
    and its taps along that axis come first.
    """
    return seed("depthwise", [x, weight], (*x.shape[:2], *window.counts), planes=window)


def match_depthwise(block: Block, op: Operation) -> None:
    (x, weight), [result], group = op.operands, op.results, grow_epilogue(block, op)
    call, columns = group.call, result.shape[-1]
    if planes := op.attributes.get("planes"):
        (channels, taps), inputs = weight.shape, 1
        source, window = call.read(dense(x, (), (), columns)), _over_planes(call, planes, x.shape)
        weights = Matrices(weight, 0, ((x.shape[0], 0), (channels, taps)), ((taps, 1),), ((columns, 0),))
    else:
        images, (taps, inputs, _) = Images(block.b, x, **op.attributes), weight.shape
        source, window = images.read(call, (), columns), images.described(call, fixes_last=True)
        weights = dense(weight, (), ((taps * inputs, columns),), columns)
    epilogue = Epilogue(group, list(group.members), [op], (1, result.numel // columns, columns))
    factor = None if planes else _by_channel(call, weight)
    branch = epilogue.branch([factor or Factor((call.read(weights, has_fixed_rows=True),), False, columns)])
    stage = Depthwise(call.extent(result.true_shape[:-1]), inputs, window, source, branch)
    group.replace(stage, result.numel * taps * inputs * cost.TAP)


def _by_channel(call: Call, weight: Tensor) -> Factor | None:
    """A large depthwise weight, if it lies as ATen has it. XLA would transpose it element by element."""
    if weight.numel < LEAST_PACKED_DEPTHWISE:
        return None
    taps, inputs, channels = weight.shape
    terms, move = Terms(), Move.transposition(weight.shape, (2, 1, 0))
    number = terms.of(weight, (1, channels, inputs * taps), (move,))
    if number is None or terms.copies:
        return None
    return Factor(terms.described(call, [number], has_fixed_rows=True)[0], True, inputs * taps)


def _over_planes(call: Call, window: Window, shape: tuple[int, ...]) -> SlidingWindow:
    """Each plane is an image, and each of its rows a pixel. A first axis shifts the whole row."""
    outer = Window(*(getattr(window, field.name)[:-1] for field in dataclasses.fields(window)))
    rows = described(call, outer, shape[2:-1], shape[-1], fixes_last=True)
    shift = WindowAxis(window.size[-1], 1, 1, window.dilation[-1], 0, call.argument(shape[-1]), 1, 1, None)
    return SlidingWindow((shift, *rows.axes), rows.image)


def depthwise_gradient(grad: Value, x: Value, window: Window, inputs: int) -> Value:
    """(tap, input of a group, channel)."""
    b, call = x.builder, Call(x.builder)
    images, channels = Images(b, b.tensor(x), window), int(x.shape[-1])
    reads = (
        images.read(call, (), channels),
        call.read(dense(b.tensor(grad), (), ((images.rows, channels),), channels)),
    )
    sums = call.write(torch.float32, (images.taps, inputs, channels), (), ((images.taps * inputs, channels),))
    call.split(images.rows, LEAST_DEPTHWISE_PART, MOST_DEPTHWISE_PARTS)
    stage = DepthwiseGradient(
        call.extent(grad.shape[:-1]), inputs, channels, images.described(call), *reads, sums
    )
    return _summed(*call.emit(stage, images.rows * images.taps * inputs * channels * cost.TAP))
