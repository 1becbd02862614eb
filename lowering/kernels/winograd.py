"""A 3x3 convolution as transforms around a batch of products. Images are channels-last here."""

from __future__ import annotations

import dataclasses
import math

import torch

from torch_disc.kernel_specs import Access
from torch_disc.kernel_specs.convolution import (
    TILES_PER_TASK,
    Tiles,
    WinogradGradient,
    WinogradResults,
    WinogradTiles,
)
from torch_disc.lowering import hlo
from torch_disc.lowering.forms.windows import Window
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.ir.shapes import Dim
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.epilogues import Epilogue, grow_epilogue
from torch_disc.lowering.kernels.groups import seed
from torch_disc.lowering.kernels.views import in_runs
from torch_disc.lowering.kernels.windows import Images, dense, places

# In multiply-adds of a deep product: of an image's element, of a weight's, and of a shallow multiply-add.
TRANSFORM_COST, WEIGHT_COST, PRODUCT_COST = 20, 8, 1.15
WIDEST = 4096


def cheapest_tile(batch: int, counts: tuple[int, ...], outputs: int, inputs: int) -> int | None:
    """The results along a side of a tile, or None if the direct sum costs least."""

    def cost(tile: int | None) -> float:
        tiles = batch * math.prod(-(-count // (tile or 1)) for count in counts)
        if tile is None:
            return (9 * tiles + 9 * WEIGHT_COST) * inputs * outputs
        products = 3 * math.ceil(tiles / 3) * PRODUCT_COST + math.ceil(tiles / TILES_PER_TASK) * WEIGHT_COST
        return (tile + 2) ** 2 * (products * inputs * outputs + TRANSFORM_COST * tiles * (inputs + outputs))

    return min([None, 2, 4], key=cost) if max(outputs, inputs) <= WIDEST else None


def _tables(x: Value, window: Window, tile: int, step: int) -> tuple[Value, Value]:
    """Of the tiles of `x`, and of the tiles of a result with `step` elements to a pixel."""
    counts = tuple(-(-int(count) // tile) for count in window.counts)
    inputs = Window((tile + 2,) * 2, (tile,) * 2, window.before, (1, 1), counts)
    results = dataclasses.replace(inputs, size=(tile,) * 2, before=(0, 0))
    return places(x.builder, x.shape[1:-1], int(x.shape[-1]), inputs), places(
        x.builder, window.counts, step, results
    )


def _tiles(call: Call, x: Tensor, table: Tensor, batch: Dim) -> Tiles:
    images = Images(x, table)
    extent, window = call.extent([batch * images.per_image]), images.window(call)
    return Tiles(extent, x.shape[-1], window, call.read(images.matrices((), x.shape[-1])))


def _write_points(call: Call, lines: Dim, points: int, channels: int) -> Access:
    """(line, point, channel), so that a transform writes one run of memory."""
    axes = ((points, channels),), ((0, points * channels),)
    return call.write(torch.float32, (lines, points, channels), axes, True)


def _read_points(call: Call, products: Tensor) -> Access:
    points, lines, channels = products.shape
    return call.read(dense(products, ((points, lines * channels),), ((lines, channels),), channels))


def _read_weight(call: Call, weight: Tensor) -> Access:
    memory = in_runs(weight, (weight.shape[0], weight.shape[1], 9))
    assert memory is not None
    return call.read(memory)


def _transformed(x: Value, table: Value, tile: int, is_gradient: bool = False) -> Value:
    b, call, points = x.builder, Call(x.builder), (tile + 2) ** 2
    source, lines = (
        _tiles(call, b.tensor(x), b.tensor(table), x.shape[0]),
        x.shape[0] * (table.numel // table.shape[0]),
    )
    description = WinogradTiles(
        tile, is_gradient, source, _write_points(call, lines, points, source.channels)
    )
    return call.emit(
        description, int(b.stored(lines)) * points * source.channels * TRANSFORM_COST, [b.where]
    )[0]


def correlate(x: Value, weight: Value, window: Window, tile: int, is_flipped: bool) -> Value:
    """`weight` is (output, input, 3, 3), and may stand for its mirror image."""
    table, targets = _tables(x, window, tile, 1)
    operands, shape = (
        [x, table, weight, _transformed(x, table, tile), targets],
        (x.shape[0], *window.counts, weight.shape[0]),
    )
    return seed("winograd", operands, shape, tile=tile, is_flipped=is_flipped)


def use_winograd(block: Block, op: Operation) -> None:
    (x, table, weight, tiles, targets), [result] = op.operands, op.results
    group, rows, outputs = grow_epilogue(block, op), math.prod(result.shape[1:-1]), result.shape[-1]
    call, of_results, (lines, points, inputs) = group.call, Images(x, targets), tiles.shape
    reads = (
        _tiles(call, x, table, result.true_shape[0]),
        _read_weight(call, weight),
        call.read(dense(tiles, ((points, inputs),), ((lines, points * inputs),), inputs)),
    )
    window, sizes = of_results.window(call), (call.argument(of_results.per_image), call.argument(rows))
    branch = Epilogue(group, list(group.members), [op], (1, result.shape[0] * rows, outputs)).branch([])
    description = WinogradResults(
        op.attributes["tile"], op.attributes["is_flipped"], *reads, window, *sizes, branch
    )
    group.replace(description, tiles.numel * outputs)


def weight_gradient(grad: Value, x: Value, window: Window, tile: int) -> Value:
    """(output, tap, input), by the transpose of each step that leads from the weight to the result."""
    b, call, outputs, inputs = x.builder, Call(x.builder), int(grad.shape[-1]), int(x.shape[-1])
    table, of_grad = _tables(x, window, tile, outputs)
    factors = _transformed(grad, of_grad, tile, is_gradient=True), _transformed(x, table, tile)
    products = b.tensor(hlo.dot(*factors, ([0], [0]), ([1], [1])))
    sources = [
        _tiles(call, b.tensor(y), b.tensor(own), x.shape[0]) for y, own in ((x, table), (grad, of_grad))
    ]
    points = _read_points(call, products)
    result = call.write(torch.float32, (outputs, 9, inputs), (((outputs, 9 * inputs),), ((9, inputs),)), True)
    description = WinogradGradient(tile, sources[0], sources[1], points, result)
    return call.emit(description, products.numel * TRANSFORM_COST, [b.where])[0]
