"""Up to four rows: the time goes to reading the weight, so it is read once, in its own order and type."""

from __future__ import annotations

import operator

from torch_disc.kernel_specs import Factor, Product
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, Int, Val, ceil_div, round_up
from torch_disc.runtime.kernels.formulas import Batch
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.products import parts

DEEPEST = 1 << 16
DOT_BLOCK = 32  # features of a task, where each is a run of the weight's memory
WIDEST_BLOCK = 2048  # and where they lie side by side
TOGETHER = 4  # lines of the weight


def fits(product: Product) -> bool:
    return product.x.along_depth and product.depth <= DEEPEST


def write(k: Kernel, product: Product) -> None:
    _Thin(k, product).write()


class _Thin:
    def __init__(self, k: Kernel, product: Product) -> None:
        assert isinstance(product.rows.count, int)
        self.k, self.product, self.rows = k, product, range(product.rows.count)
        self.x = [k.scratch(4 * round_up(product.depth, k.lanes)) for _ in self.rows]
        most = max(len(branch.weights) for branch in product.branches)
        self.sums = [[k.scratch(4 * WIDEST_BLOCK) for _ in self.rows] for _ in range(most)]

    def write(self) -> None:
        k, product, batches = self.k, self.product, self.k.number(self.product.batches.count)
        size: Int = DOT_BLOCK
        if not all(weight.along_depth for branch in product.branches for weight in branch.weights):
            share = ceil_div(parts.block_count(product, 1), ceil_div(k.workers, k.max(batches, 1)))
            size = k.min(round_up(share, DOT_BLOCK), WIDEST_BLOCK)
        blocks, held = parts.block_count(product, size), k.variable(-1)
        for task in k.tasks(batches * blocks):
            batch = k.index(k.place(product.batches, task // blocks))
            with k.when(held.value.ne(batch)):
                x = Batch(k, product.x.terms, batch)
                for row, target in enumerate(self.x):
                    parts.copy_line(k, x, row, 0, product.depth, product.depth, target)
                held.value = batch
            for branch, first, count in parts.blocks_of(k, product, task % blocks, size):
                sums = self.sums[: len(branch.weights)]
                for weight, own in zip(branch.weights, sums, strict=True):
                    (self.dots if weight.along_depth else self.scaled_lines)(weight, batch, first, count, own)
                epilogue = parts.Epilogue(k, branch, batch)
                for row in self.rows:
                    epilogue(row, first, count, [own[row] for own in sums])

    def dots(self, weight: Factor, batch: Int, first: Val, count: Val, sums: list[Val]) -> None:
        k, source, depth = self.k, Batch(self.k, weight.terms, batch), self.product.depth
        together = min(TOGETHER, k.processor.registers // 2 // len(self.rows))
        access = parts.bulk(weight)
        for feature in k.range(0, count, together):
            lines = [source.line(first + k.min(feature + i, count - 1)) for i in range(together)]
            totals = [[k.variable(k.floats(0)) for _ in self.rows] for _ in lines]
            for step, ragged in vectors.runs(k, depth, depth, k.lanes):
                rows = [k.load(at + step * 4, FLOAT, k.lanes, ragged) for at in self.x]
                if access:
                    following = (k.number(access.lines[-1].stride) * 2 + step) * together
                    for part in range(0, parts.bytes_of(access, together * k.lanes), 64):
                        k.prefetch(lines[0].starts[access] + (parts.bytes_of(access, following) + part))
                for line, own in zip(lines, totals, strict=True):
                    values = line.read(step, ragged)
                    if ragged:  # a formula may make anything of the lanes past the end
                        values = k.select(k.first_lanes(ragged, k.lanes), values, 0)
                    for row, total in zip(rows, own, strict=True):
                        total.value = k.fma(row, values, total.value)
            for i, own in enumerate(totals):
                for at, total in zip(sums, own, strict=True):
                    k.store(at + (feature + i) * 4, vectors.folded(k, total.value, operator.add))

    def scaled_lines(self, weight: Factor, batch: Int, first: Val, count: Val, sums: list[Val]) -> None:
        k, source, depth = self.k, Batch(self.k, weight.terms, batch), self.product.depth
        for feature in k.range(0, count, k.lanes):
            for at in sums:
                k.store(at + feature * 4, k.floats(0))
        whole = depth // (2 * TOGETHER) * 2 * TOGETHER
        for start, stop, together in ((0, whole, 2 * TOGETHER), (whole, depth, 1)):
            for step in k.range(start, stop, together):
                lines = [source.line(step + i) for i in range(together)]
                factors = [[k.splat(k.load(at + (step + i) * 4)) for i in range(together)] for at in self.x]
                for feature, ragged in vectors.runs(k, count, weight.columns, k.lanes):
                    values = [line.read(first + feature, ragged) for line in lines]
                    for at, own in zip(sums, factors, strict=True):
                        total = own[0] * values[0]
                        for factor, value in zip(own[1:], values[1:], strict=True):
                            total = k.fma(factor, value, total)
                        k.store(at + feature * 4, total + k.load(at + feature * 4, FLOAT, k.lanes))
