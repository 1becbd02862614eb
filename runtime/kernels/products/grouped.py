"""A mixture of experts: only the weights of those that got rows are read, each in the form that suits it."""

from __future__ import annotations

from dataclasses import replace

from torch_disc.kernel_specs import THIN_ROWS, Digit, Extent
from torch_disc.kernel_specs.language import MOST_GROUPS, GroupedProduct
from torch_disc.runtime.kernels.code import INDEX, WORD, Val
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.products import on_amx, parts, tall
from torch_disc.runtime.kernels.products.thin import Thin

_ENTRY = 24  # bytes: a batch, its first row and its end


def write_grouped_product(k: Kernel, grouped: GroupedProduct) -> None:
    product = grouped.product
    many = on_amx.OnAmx(k, product) if on_amx.fits(k.processor, product) else tall.Tall(k, product)
    thin = Thin(k, replace(product, rows=Extent(1, (Digit(0, 1),))))
    table, groups = _groups_with_rows(k, grouped)
    size = min(many.block, tall.WIDEST_BLOCK)
    blocks = parts.block_count(product, size)
    for task in many.tasks(groups * blocks):
        batch, top, end = (k.load(table + (task // blocks * _ENTRY + at), INDEX) for at in (0, 8, 16))
        for branch, first, count in parts.blocks_of(k, product, task % blocks, size):
            with k.when(end - top <= THIN_ROWS):
                for row in k.range(top, end):
                    thin.copy_rows(batch, row)
                    thin.task(branch, batch, first, count, row)
            with k.when(end - top > THIN_ROWS):
                for row in k.range(top, end, many.most_rows):
                    many.task(branch, batch, first, count, row, k.min(row + many.most_rows, end), row > top)


def _groups_with_rows(k: Kernel, grouped: GroupedProduct) -> tuple[Val, Val]:
    """Their table and their number. No end, however wrong, leads out of the rows or back among them."""
    table, ends = k.scratch(MOST_GROUPS * _ENTRY), k.start_of(grouped.ends, 0)
    count, top = k.variable(0), k.variable(0)
    for batch in k.range(0, k.number(grouped.product.batches.count)):
        end = k.min(k.cast(k.load(ends + batch * 4, WORD), INDEX), k.number(grouped.product.rows.count))
        with k.when(end > top.value):
            for at, number in zip((0, 8, 16), (batch, top.value, end), strict=True):
                k.store(table + (count.value * _ENTRY + at), number)
            count.value, top.value = count.value + 1, end
    return table, count.value
