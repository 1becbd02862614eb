"""The matrix product behind linear layers and convolutions, in the form that the compiler runs fastest.

A compiler with the trait Trait.PACKS_RIGHT_OPERAND copies that operand into its kernel's layout on every
call. With few rows the copy of a weight costs as much as the product, so the weight goes on the left.
"""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.shapes import is_static, numel
from torch_disc.traits import Trait

LANES = 16  # the kernel is slow on a number of columns that is not a multiple of this
FEW_ROWS = 64
MIN_WEIGHT = 1 << 15  # elements, below which every form costs the same


def matrix_product(x: Value, y: Value) -> Value:
    """Contract x's last axis with the first of the matrix y. Half types give float32."""
    b = x.builder
    stored = b.stored_shape(x.shape[:-1])
    if Trait.PACKS_RIGHT_OPERAND in b.capabilities.traits and is_static(*stored, *y.shape, x.shape[-1]):
        rows = hlo.reshape(hlo.as_stored(x), (numel(stored), x.shape[-1]))
        if (product := _with_weight_on_the_left(rows, y)) is not None:
            return hlo.assume_shape(hlo.reshape(product, (*stored, y.shape[1])), (*x.shape[:-1], y.shape[1]))
    return widened_dot(x, y, ([x.rank - 1], [0]))


def widened_dot(x: Value, y: Value, contract: hlo.AxisPairs, batch: hlo.AxisPairs = ((), ())) -> Value:
    """`hlo.dot`, accumulated and returned in float32 if the operands are of a half type."""
    dtype = opmath(x.dtype)
    if x.dtype != torch.bfloat16 or Trait.BFLOAT16_DOT not in x.builder.capabilities.traits:
        x, y = as_factor(x), as_factor(y)
    return hlo.dot(x, y, contract, batch, dtype)


def as_factor(x: Value) -> Value:
    """Widen a half type, unless the compiler multiplies it as it is and accumulates in float32."""
    return x if Trait.HALF_PRODUCTS in x.builder.capabilities.traits else x.to(opmath(x.dtype))


def _with_weight_on_the_left(x: Value, y: Value) -> Value | None:
    rows, is_output_major = x.shape[0], hlo.memory_order(y) is not None
    if x.dtype not in (torch.float32, torch.bfloat16) or not is_output_major:
        return None
    if y.numel < MIN_WEIGHT or rows > min(FEW_ROWS, y.shape[1]):
        return None
    weight = hlo.transpose(y, (1, 0))
    if rows == 1 and x.dtype == torch.float32:
        return _times_vector(weight, x) if Trait.SERIAL_MATVEC in x.builder.capabilities.traits else None
    return hlo.transpose(left_product(weight, hlo.transpose(x, (1, 0))), (1, 0))


def left_product(weight: Value, columns: Value) -> Value:
    """`weight @ columns`, reading the weight where it lies."""
    count = columns.shape[1]
    # XLA has its own, slower code for a single column.
    extra = 1 if count == 1 else 0 if count < LANES else -count % LANES
    if extra:
        columns = hlo.materialize(hlo.pad(hlo.barrier(columns), 0, (0, 0), (0, extra)), moved=True)
    else:
        columns = hlo.materialize(columns)
    # Without the barrier XLA folds a later transposition in, by swapping the operands back.
    return hlo.slice(hlo.barrier(widened_dot(weight, columns, ([1], [0]))), 1, 0, count)


def _times_vector(weight: Value, row: Value) -> Value | None:
    """XLA runs a matrix-vector product of this size on one core, but a batch of them on several."""
    outputs, inputs = weight.shape
    if outputs % 2:
        return None
    halves = hlo.reshape(weight, (2, outputs // 2, inputs))
    product = hlo.dot(halves, hlo.broadcast(row, (2, inputs)), ([2], [1]), ([0], [0]))
    return hlo.reshape(product, (1, outputs))
