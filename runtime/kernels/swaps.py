"""Exchanges rows of a table, of any dtype."""

from __future__ import annotations

from torch_disc.kernel_specs.swaps import RowSwap
from torch_disc.runtime.kernels.code import INDEX, POINTER
from torch_disc.runtime.kernels.kernel import Kernel

_POSITIONS, _NEW, _TABLE, _OLD = 2, 3, 4, 5


def write_row_swap(k: Kernel, swap: RowSwap) -> None:
    length, count, size = map(k.number, (swap.length, swap.count, swap.row_bytes))
    for plane in k.tasks(k.number(swap.planes)):
        for rows in (_OLD, _NEW):  # every read comes first, since a position may recur
            for i in k.range(0, count):
                position = k.load(k.buffer(_POSITIONS) + 8 * i, INDEX)
                with k.when((position >= 0) & (position < length)):
                    inside = k.buffer(_TABLE) + (plane * length + position) * size
                    outside = k.buffer(rows) + (plane * count + i) * size
                    target, source = (outside, inside) if rows == _OLD else (inside, outside)
                    k.call("memcpy", [target, source, size], POINTER)
