"""Transposes each matrix of a batch, in blocks whose reads and writes both take whole cache lines."""

from __future__ import annotations

from torch_disc.kernel_specs.transposition import Transposition
from torch_disc.runtime.kernels.code import ceil_div, round_up
from torch_disc.runtime.kernels.formulas import Batch
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.processors import CACHE_LINE
from torch_disc.runtime.kernels.products import parts

BLOCK_ELEMENTS, SIDE = 1 << 14, 128


def write_transposition(k: Kernel, d: Transposition) -> None:
    rows, features = d.source.columns, d.branch.features
    width = min(round_up(features, k.lanes), max(SIDE, BLOCK_ELEMENTS // rows // SIDE * SIDE))
    height = min(round_up(rows, k.lanes), BLOCK_ELEMENTS // width // k.lanes * k.lanes or k.lanes)
    across, down, stride = ceil_div(features, width), ceil_div(rows, height), 4 * width + CACHE_LINE
    block = k.scratch(height * stride)
    for task in k.tasks(k.number(d.batches) * (down * across)):
        batch, top, first = task // (down * across), task // across % down * height, task % across * width
        source, epilogue = Batch(k, d.source.terms, batch), parts.Epilogue(k, d.branch, batch)
        count, length = k.min(width, features - first), k.min(height, rows - top)
        for feature in k.range(0, count, k.lanes):
            numbers = [k.min(first + feature + i, features - 1) for i in range(k.lanes)]
            parts.pack_lines(k, source, numbers, top, length, rows, block + 4 * feature, stride)
        for row in k.range(0, length):
            epilogue(top + row, first, count, [block + row * stride])
