"""Up to 64 rows: packing a weight would cost too much, so the rows are packed, and the weight passes by."""

from __future__ import annotations

import math

from torch_disc.kernel_specs import SHORT_ROWS, Access, Digit, Factor, Product
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, Int, Val, round_up
from torch_disc.runtime.kernels.formulas import Batch
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.processors import Processor
from torch_disc.runtime.kernels.products import parts
from torch_disc.runtime.kernels.tiles import Prefetcher, Tile, tile_height

DEEPEST = 4096
SUMS_STRIDE = 4 * SHORT_ROWS


def _stride(weight: Factor) -> int | None:
    """In bytes, from one feature to the next."""
    match parts.in_place(weight):
        case Access(lines=(Digit(stride=int(stride)),)):
            return 4 * stride
    return None


def fits(processor: Processor, product: Product) -> bool:
    return (
        product.x.along_depth
        and product.depth <= DEEPEST
        and all(branch.features >= tile_height(processor, 2) for branch in product.branches)
        and all(_stride(weight) for branch in product.branches for weight in branch.weights)
    )


def write(k: Kernel, product: Product) -> None:
    _Short(k, product).write()


class _Short:
    def __init__(self, k: Kernel, product: Product) -> None:
        self.k, self.product = k, product
        self.height, self.panel = tile_height(k.processor, 2), 2 * k.lanes
        self.block = math.lcm(self.height, k.lanes)
        self.rows = k.number(product.rows.count)
        self.packed = k.scratch(4 * SHORT_ROWS * product.depth)
        most = max(len(branch.weights) for branch in product.branches)
        # [feature][row]. A last tile is moved back to fit, which may take it into the block before.
        margin = self.height * SUMS_STRIDE
        self.sums = [k.scratch(margin + self.block * SUMS_STRIDE) + margin for _ in range(most)]
        self.by_row = [k.scratch(4 * self.block * SHORT_ROWS) for _ in range(most)]
        self.ahead = Prefetcher(k)

    def write(self) -> None:
        k, product = self.k, self.product
        blocks, held = parts.block_count(product, self.block), k.variable(-1)
        for task in k.tasks(k.select(self.rows > 0, k.number(product.batches.count) * blocks, 0)):
            batch = k.index(k.place(product.batches, task // blocks))
            with k.when(held.value.ne(batch)):
                self.pack(batch)
                held.value = batch
            for branch, first, count in parts.blocks_of(k, product, task % blocks, self.block):
                for i, weight in enumerate(branch.weights):
                    self.multiply(weight, batch, branch.features, first, count, self.sums[i])
                    self.turn(self.sums[i], self.by_row[i])
                epilogue = parts.Epilogue(k, branch, batch)
                for row in k.range(0, self.rows):
                    sums = [at + row * (4 * self.block) for at in self.by_row[: len(branch.weights)]]
                    epilogue(k.place(product.rows, row), first, count, sums)

    def panel_of(self, row: Val) -> Val:
        return self.packed + 4 * (row // self.panel * self.panel * self.product.depth + row % self.panel)

    def pack(self, batch: Int) -> None:
        k, product, x = self.k, self.product, Batch(self.k, self.product.x.terms, batch)
        for row in k.range(0, self.rows, k.lanes):
            numbers = [k.place(product.rows, k.min(row + i, self.rows - 1)) for i in range(k.lanes)]
            parts.pack_lines(
                k, x, numbers, 0, product.depth, product.depth, self.panel_of(row), 4 * self.panel
            )

    def multiply(self, weight: Factor, batch: Int, features: int, first: Val, count: Val, sums: Val) -> None:
        k, depth, access, stride = self.k, self.product.depth, parts.in_place(weight), _stride(weight)
        assert access and stride
        start, block = k.start_of(access, batch), parts.depth_block(self.product)
        for offset in k.range(0, count, self.height):
            feature = k.min(first + offset, features - self.height)
            self.ahead.aim(start + (feature + self.height) * stride, self.height, 4 * depth, stride)
            for row in k.range(0, self.rows, self.panel):
                for across, applies in ((2, self.rows - row > k.lanes), (1, self.rows - row <= k.lanes)):
                    tile = Tile(
                        self.height, across, 4 * self.panel, SUMS_STRIDE, stride, prefetched=4 * self.height
                    )
                    with k.when(applies):
                        for level in k.range(0, depth, block):
                            line, panel = (
                                start + (feature * stride + level * 4),
                                self.panel_of(row) + level * (4 * self.panel),
                            )
                            target = sums + ((feature - first) * SUMS_STRIDE + row * 4)
                            tile(k, [line], panel, k.min(block, depth - level), target, level > 0, self.ahead)

    def turn(self, sums: Val, by_row: Val) -> None:
        k = self.k
        for feature in k.range(0, self.block, k.lanes):
            lines = [sums + (feature + i) * SUMS_STRIDE for i in range(k.lanes)]
            vectors.transpose_lines(
                k,
                lambda line, row, _: k.load(lines[line] + row * 4, FLOAT, k.lanes),  # noqa: B023
                vectors.runs(k, round_up(self.rows, k.lanes), SHORT_ROWS, k.lanes),
                by_row + feature * 4,
                4 * self.block,
            )
