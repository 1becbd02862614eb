"""Asks for the kernel that writes rows in place. XLA's own scatter would copy or widen the whole tensor."""

from __future__ import annotations

from torch_disc.kernel_specs.swaps import RowSwap
from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import numel
from torch_disc.lowering.kernels.calls import Call


def swap_rows(x: Value, axis: int, positions: Value, rows: Value) -> tuple[Value, Value]:
    """`x` with these rows, and the rows that it had. A bad position is passed over."""
    order = hlo.memory_order(x) or tuple(range(x.rank))
    x, rows, axis = hlo.transpose(x, order), hlo.transpose(rows, order), order.index(axis)
    call, shape = Call(x.builder), x.builder.stored_shape(rows.shape)
    call.update(x)
    call.take(hlo.fill_padding(positions, [0], -1), rows)
    call.give(rows.dtype, rows.shape)
    sizes = numel(shape[:axis]), x.shape[axis], shape[axis], numel(shape[axis + 1 :]) * x.dtype.itemsize
    new, old = call.emit(RowSwap(*map(call.argument, sizes)), int(numel(shape)), [x.builder.where])
    return hlo.untranspose(new, order), hlo.untranspose(old, order)
