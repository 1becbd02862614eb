"""A 3x3 convolution as transforms around a batch of products. Images are channels-last here."""

from __future__ import annotations

import torch

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.blocking import Blocking
from torch_disc.kernel_ir.stages import WinogradGemm, WinogradGradient, WinogradInput, WinogradTransform
from torch_disc.lowering import hlo
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.epilogues import Epilogue, grow_epilogue
from torch_disc.lowering.kernels.groups import seed
from torch_disc.lowering.kernels.views import in_runs
from torch_disc.lowering.kernels.windows import Images, dense, described

WIDEST = 4096


def cheapest_tile(
    pixels: tuple[int, ...], outputs: int, inputs: int, blocking: Blocking, is_paired: bool
) -> int | None:
    """The results along a side of a tile, or None if the direct sum costs least."""
    tiles, mc = [None, 2, 4] if max(outputs, inputs) <= WIDEST else [None], blocking.winograd_mc
    return min(tiles, key=lambda tile: cost.convolution_3x3(pixels, outputs, inputs, tile, mc, is_paired))


def _tiles_of(window: Window, tile: int, is_result: bool) -> Window:
    """Each tile of the convolution's inputs, or of its results, as a window."""
    counts = tuple(-(-int(count) // tile) for count in window.counts)
    side, before = (tile, (0, 0)) if is_result else (tile + 2, window.before)
    return Window((side, side), (tile, tile), before, (1, 1), counts)


def _read_rows(call: Call, x: Tensor) -> Access:
    return call.read(dense(x, (), ((x.numel // x.shape[-1], x.shape[-1]),), x.shape[-1]))


def _read_source(call: Call, x: Tensor, magnitudes: Tensor, window: Window) -> WinogradInput:
    images, channels = Images(call.b, x, window), x.shape[-1]
    reads = images.read(call, (), channels), _read_rows(call, magnitudes)
    return WinogradInput(call.extent(magnitudes.true_shape[:1]), channels, images.described(call), *reads)


def _read_points(call: Call, products: Tensor) -> Access:
    points, rows, channels = products.shape
    return call.read(dense(products, ((points, rows * channels),), ((rows, channels),), channels))


def _read_weight(call: Call, weight: Tensor) -> Access:
    memory = in_runs(weight, (weight.shape[0], weight.shape[1], 9))
    assert memory is not None
    return call.read(memory)


def _transformed(x: Value, window: Window, tile: int, is_gradient: bool = False) -> list[Value]:
    """(tile, point, channel), so that a transform writes one run of memory, and each pixel's magnitude."""
    b, call, points, channels = x.builder, Call(x.builder), (tile + 2) ** 2, int(x.shape[-1])
    images = Images(b, b.tensor(x), _tiles_of(window, tile, is_gradient))
    rows = x.shape[0] * images.per_image
    source = images.described(call), images.read(call, (), channels)
    axes = ((points, channels),), ((images.rows, points * channels),)
    results = (
        call.write(torch.float32, (rows, points, channels), *axes),
        call.write(torch.float32, (rows, images.taps), (), ((images.rows, images.taps),)),
    )
    stage = WinogradTransform(tile, is_gradient, call.extent([rows]), channels, *source, *results)
    return call.emit(stage, images.rows * points * channels * cost.WINOGRAD_TRANSFORM)


def correlate(x: Value, weight: Value, window: Window, tile: int, is_flipped: bool) -> Value:
    """`weight` is (output, input, 3, 3), and may stand for its mirror image."""
    operands, shape = (
        [x, weight, *_transformed(x, window, tile)],
        (x.shape[0], *window.counts, weight.shape[0]),
    )
    return seed("winograd", operands, shape, window=window, tile=tile, is_flipped=is_flipped)


def match_winograd(block: Block, op: Operation) -> None:
    (x, weight, tiles, magnitudes), [result] = op.operands, op.results
    window, tile = op.attributes["window"], op.attributes["tile"]
    group, outputs = grow_epilogue(block, op), result.shape[-1]
    call, (rows, points, inputs) = group.call, tiles.shape
    reads = (
        _read_source(call, x, magnitudes, window),
        _read_weight(call, weight),
        call.read(dense(tiles, ((points, inputs),), ((rows, points * inputs),), inputs)),
    )
    targets = described(call, _tiles_of(window, tile, is_result=True), window.counts, 1)
    branch = Epilogue(group, list(group.members), [op], (1, result.numel // outputs, outputs)).branch([])
    stage = WinogradGemm(tile, op.attributes["is_flipped"], *reads, targets, branch)
    group.replace(stage, tiles.numel * outputs)


def weight_gradient(grad: Value, x: Value, window: Window, tile: int, is_transposed: bool) -> Value:
    """(output, tap, input), by the transpose of each step that leads from the weight to the result."""
    b, call, outputs, inputs = x.builder, Call(x.builder), int(grad.shape[-1]), int(x.shape[-1])
    grad_points, grad_magnitudes = _transformed(grad, window, tile, is_gradient=True)
    x_points, x_magnitudes = _transformed(x, window, tile)
    products = b.tensor(hlo.dot(grad_points, x_points, ([0], [0]), ([1], [1])))
    stage = WinogradGradient(
        tile,
        is_transposed,
        _read_source(call, b.tensor(x), b.tensor(x_magnitudes), window),
        call.extent(grad.shape[:-1]),
        outputs,
        _read_rows(call, b.tensor(grad)),
        _read_rows(call, b.tensor(grad_magnitudes)),
        _read_points(call, products),
        call.write(torch.float32, (outputs, 9, inputs), ((outputs, 9 * inputs),), ((9, inputs),)),
    )
    # The direct sum has far more work, but is too rare to wake more threads for.
    return call.emit(stage, products.numel * cost.WINOGRAD_TRANSFORM)[0]
