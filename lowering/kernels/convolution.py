"""Convolutions of any geometry, and their weights' gradients. Images are channels-last here."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_disc.kernel_specs import Branch, Computed, Factor, Formula, Height, Product, Store
from torch_disc.kernel_specs.convolution import Depthwise, DepthwiseGradient
from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.epilogues import Epilogue, grow_epilogue
from torch_disc.lowering.kernels.factors import Side
from torch_disc.lowering.kernels.groups import seed
from torch_disc.lowering.kernels.terms import Terms
from torch_disc.lowering.kernels.views import Move
from torch_disc.lowering.kernels.windows import Images, dense

DEPTHWISE_COST = 4  # of a multiply-add, in those of a product
MOST_PARTS, LEAST_PART = 64, 128  # of the pixels, in a depthwise gradient


def correlate(x: Value, table: Value, weight: Value) -> Value:
    """`weight` is (group, output, input, tap). A tap's inputs lie side by side from its place in `x`."""
    shape = (x.shape[0], *table.shape[1:], weight.shape[0] * weight.shape[1])
    return seed("windowed_product", [x, table, weight], shape)


def use_windowed_product(block: Block, op: Operation) -> None:
    images, weight, row_shape = Images(*op.operands[:2]), op.operands[2], op.results[0].true_shape[:-1]
    (groups, outputs, inputs, _), group = weight.shape, grow_epilogue(block, op)
    reads = [
        (read, taps_last)
        for taps_last, summed in ((True, (2, 3)), (False, (3, 2)))
        if (read := Side(weight, (0,), summed).read([Terms(), Terms()]))
        and (read.along_depth or not taps_last)
    ]
    read, taps_last = min(reads, key=lambda pair: pair[0].terms.copies)
    call = group.call
    x = Factor((call.read(images.matrices(((groups, inputs),), inputs)),), True, inputs)
    window, factor = images.window(call, taps_last=taps_last), read.described(call)
    by_group = Move.transposition((images.lines, groups, outputs), (1, 0, 2))
    epilogue = Epilogue(group, list(group.members), [op], (groups, images.lines, outputs), (by_group,))
    extents = call.extent([groups]), call.extent(row_shape)
    product = Product(*extents, Height.TALL, inputs, x, (epilogue.branch([factor]),), window)
    group.replace(product, images.lines * weight.numel)


def weight_gradient(grad: Value, x: Value, table: Value, groups: int, inputs: int) -> Value:
    """(group, tap, output, input)."""
    b, call = x.builder, Call(x.builder)
    grad, x = hlo.fill_padding(grad, range(grad.rank - 1), 0), hlo.fill_padding(x, [0], 0)
    images, outputs = Images(b.tensor(x), b.tensor(table)), int(grad.shape[-1]) // groups
    taps, pixels = images.taps, images.lines
    of_grad = dense(b.tensor(grad), ((groups, outputs), (taps, 0)), ((pixels, groups * outputs),), outputs)
    of_x = images.matrices(((groups, inputs), (taps, 0)), inputs)
    rows, weight = Factor((call.read(of_grad),), False, outputs), Factor((call.read(of_x),), False, inputs)
    window, shape = images.window(call, groups, of_weight=True), (groups, taps, outputs, inputs)
    result = call.write(
        torch.float32, shape, (((groups * taps, outputs * inputs),), ((outputs, inputs),)), True
    )
    branch = Branch(inputs, (weight,), Formula((Computed(0),), (Store(0, result),)))
    extents = call.extent([groups * taps]), call.extent([outputs])
    product = Product(*extents, Height.TALL, pixels, rows, (branch,), window)
    return call.emit(product, pixels * groups * taps * outputs * inputs, [b.where])[0]


def depthwise(x: Value, table: Value, weight: Value) -> Value:
    """`weight` is (tap, channel)."""
    return seed("depthwise", [x, table, weight], (x.shape[0], *table.shape[1:], x.shape[-1]))


def use_depthwise(block: Block, op: Operation) -> None:
    images, weight, group = Images(*op.operands[:2]), op.operands[2], grow_epilogue(block, op)
    (taps, channels), call = weight.shape, group.call
    x, window = call.read(images.matrices((), channels)), images.window(call)
    factor = Factor((call.read(dense(weight, (), ((taps, channels),), channels), True),), False, channels)
    epilogue = Epilogue(group, list(group.members), [op], (1, images.lines, channels))
    description = Depthwise(call.extent(op.results[0].true_shape[:-1]), window, x, epilogue.branch([factor]))
    group.replace(description, images.lines * weight.numel * DEPTHWISE_COST)


def depthwise_gradient(grad: Value, x: Value, table: Value) -> Value:
    """(tap, channel)."""
    b, call = x.builder, Call(x.builder)
    images, channels = Images(b.tensor(x), b.tensor(table)), int(x.shape[-1])
    parts = min(-(-images.lines // LEAST_PART), MOST_PARTS)
    window, source = images.window(call), call.read(images.matrices((), channels))
    gradients = call.read(dense(b.tensor(grad), (), ((images.lines, channels),), channels))
    axes: Sequence[tuple[tuple[int, int]]] = ((parts, images.taps * channels),), ((images.taps, channels),)
    sums = call.write(torch.float32, (parts, images.taps, channels), axes, True)
    sizes = call.argument(parts), call.argument(-(-images.lines // parts)), channels
    description = DepthwiseGradient(call.extent(grad.shape[:-1]), *sizes, window, source, gradients, sums)
    work = images.lines * images.taps * channels * DEPTHWISE_COST
    return hlo.sum(call.emit(description, work, [b.where])[0], [0])
