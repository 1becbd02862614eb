"""The tasks of the forms that pack a block of the weight into the cache, and pass the rows by it."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any

from torch_disc.kernel_specs import Branch, Product
from torch_disc.runtime.kernels.code import Int, Val, ceil_div
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.products import parts
from torch_disc.runtime.kernels.windows import Taps


class Packing(abc.ABC):
    block: int  # the most features of a task
    most_rows: int  # of a task whose sums are made in several passes

    def __init__(self, k: Kernel, product: Product) -> None:
        self.k, self.product = k, product
        self.window = window = product.window
        length = product.branches[0].features if window and window.of_weight else product.depth
        self.taps = Taps(k, window, length) if window else None
        self.gathers_rows = window is not None and not window.of_weight

    @abc.abstractmethod
    def split(self, batches: Int, rows: Int) -> tuple[Any, Any]:
        """The features and the rows of a task."""

    @abc.abstractmethod
    def task(self, branch: Branch, batch: Int, first: Val, count: Val, top: Val, end: Val, held: Val) -> None:
        """`count` features from `first`, of the rows from `top`. `held` if the last task packed them."""

    def tasks(self, count: Int) -> Iterator[Val]:
        return self.k.tasks(count)

    def write(self) -> None:
        k, product = self.k, self.product
        batches, rows, held = k.number(product.batches.count), k.number(product.rows.count), k.variable(-1)
        size, height = self.split(batches, rows)
        blocks, groups = parts.block_count(product, size), ceil_div(rows, height)
        for task in self.tasks(batches * blocks * groups):
            block, top = task // groups, task % groups * height
            batch = k.place(product.batches, block // blocks)
            for branch, first, count in parts.blocks_of(k, product, block % blocks, size):
                self.task(branch, batch, first, count, top, k.min(top + height, rows), held.value.eq(block))
            held.value = block
