"""Depthwise convolution and its weight's gradient. Vectors run over the channels."""

from __future__ import annotations

from torch_disc.kernel_specs.convolution import Depthwise, DepthwiseGradient
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, POINTER, ceil_div, round_up
from torch_disc.runtime.kernels.formulas import Batch
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.products.parts import Epilogue
from torch_disc.runtime.kernels.windows import Taps

TASK_ELEMENTS = 8192
UNROLLED_TAPS = 9


def _lanes(k: Kernel, channels: int) -> int:
    """Several registers wide, so that the sums do not wait for each other."""
    return k.lanes * next(count for count in (4, 2, 1) if count == 1 or channels >= count * k.lanes)


def write_depthwise(k: Kernel, d: Depthwise) -> None:
    channels, count = d.branch.features, d.window.taps
    lanes, taps, pixels = _lanes(k, channels), Taps(k, d.window, channels), k.number(d.pixels.count)
    sums, table = k.scratch(4 * round_up(channels, lanes)), k.scratch(8 * count)
    weight, epilogue = Batch(k, d.branch.weights[0].terms, 0), Epilogue(k, d.branch, 0)
    together = ceil_div(TASK_ELEMENTS, channels)
    for task in k.tasks(ceil_div(pixels, together)):
        for number in k.range(task * together, k.min((task + 1) * together, pixels)):
            pixel = k.place(d.pixels, number)
            address = taps.of(pixel, k.line_of(d.x, k.start_of(d.x, 0), pixel))
            for tap in range(count) if count <= UNROLLED_TAPS else k.range(0, count):
                k.store(table + 8 * tap, address(tap))
            for column, ragged in vectors.runs(k, channels, channels, lanes):
                total = k.variable(k.floats(0, lanes))
                for tap in range(count) if count <= UNROLLED_TAPS else k.range(0, count):
                    x = k.load(k.load(table + 8 * tap, POINTER) + 4 * column, FLOAT, lanes, ragged)
                    factor = weight.line(tap).at(column, ragged, lanes)[len(weight.terms) - 1]
                    total.value = k.fma(x, factor, total.value)
                k.store(sums + 4 * column, total.value)
            epilogue(pixel, 0, channels, [sums])


def write_depthwise_gradient(k: Kernel, d: DepthwiseGradient) -> None:
    lanes, taps, part = _lanes(k, d.channels), Taps(k, d.window, d.channels), k.number(d.part)
    for task in k.tasks(k.number(d.parts)):
        sums = k.start_of(d.sums, task)
        for tap in k.range(0, d.window.taps):
            for column, ragged in vectors.runs(k, d.channels, d.channels, lanes):
                k.store(k.line_of(d.sums, sums, tap) + 4 * column, k.floats(0, lanes), ragged)
        for number in k.range(task * part, k.min((task + 1) * part, k.number(d.pixels.count))):
            pixel = k.place(d.pixels, number)
            image, grad = (k.line_of(access, k.start_of(access, 0), pixel) for access in (d.x, d.grad))
            address = taps.of(pixel, image)
            for tap in k.range(0, d.window.taps):
                lines = address(tap), grad, k.line_of(d.sums, sums, tap)
                for column, ragged in vectors.runs(k, d.channels, d.channels, lanes):
                    operands = (k.load(line + 4 * column, FLOAT, lanes, ragged) for line in lines)
                    k.store(lines[2] + 4 * column, k.fma(*operands), ragged)
