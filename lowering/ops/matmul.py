"""Matrix products."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms.products import (
    are_long_sums,
    is_shallow,
    long_sums,
    matrix_product,
    sum_of_outer_products,
    widened_dot,
)
from torch_disc.lowering.forms.repeats import repeated_matrix
from torch_disc.lowering.forms.rounding import rounded
from torch_disc.lowering.hlo.builder import Reshaped, Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import Dim, Scalar, is_static, numel
from torch_disc.lowering.registry import lowers
from torch_disc.traits import Trait

aten = torch.ops.aten


def unflattened(x: Value) -> Value:
    """The tensor whose leading axes `linear` merged to get this matrix. Merging padded axes costs a copy."""
    if isinstance(x.origin, Reshaped) and not is_static(*x.shape):
        source = x.origin.source
        for axis in reversed(range(1, source.rank)):
            if numel(source.shape[axis:]) == x.shape[-1]:
                return hlo.reshape(source, (*source.shape[:axis], x.shape[-1]))
    return x


def _scaled_sum(bias: Value, product: Value, beta: Scalar, alpha: Scalar) -> Value:
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # even a NaN in the bias is ignored
        return product
    bias = bias.to(product.dtype)
    return product + (bias if beta == 1 else bias * beta)


def _factors(x: Value, y: Value, rows: Dim, columns: Dim) -> tuple[Value, Value]:
    return rounded(Trait.BFLOAT16_MATMUL, rows, columns, x.shape[-1], x, y)


@lowers(aten.mm.default, aten.mm.dtype)
def mm(x: Value, y: Value, *, out: TensorType | None = None) -> Value:
    shape, rows = (x.shape[0], y.shape[1]), unflattened(x)
    if is_shallow(rows, y):
        return hlo.reshape(sum_of_outer_products(rows, y), shape)
    if 1 in shape and are_long_sums(x, numel(shape)):
        return hlo.reshape(long_sums(x, hlo.transpose(y, (1, 0))), shape)
    # XLA multiplies a matrix and a vector in the result's type, where a term could overflow or be rounded.
    is_of_matrices = not x.builder.is_unbounded(*shape) and 1 not in x.builder.stored_shape(shape)
    if (
        out
        and out.dtype == x.dtype
        and is_of_matrices
        and Trait.HALF_PRODUCTS in x.builder.capabilities.traits
    ):
        # XLA merges products that share an operand, and would store the float32 that they have in common.
        return hlo.reshape(hlo.dot(rows, y, ([rows.rank - 1], [0])), shape)
    return hlo.reshape(matrix_product(*_factors(rows, y, *shape)), shape)


@lowers(aten.addmm.default, aten.addmm.dtype)
def addmm(bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar, out: TensorType) -> Value:
    # In the result's type, a plain sum joins the product's kernel. But a product may overflow float16 alone.
    is_plain = alpha == beta == 1 and out.dtype != torch.float16
    product = mm(x, y, out=out if is_plain else None)
    rows = unflattened(product) if bias.rank < 2 else product
    return hlo.reshape(_scaled_sum(bias, rows, beta, alpha), product.shape)


@lowers(aten.bmm.default, aten.bmm.dtype)
def bmm(x: Value, y: Value) -> Value:
    # A compiler stores a product's operands, so it would write out a matrix that is repeated over the batch.
    b, (batch, rows, _), columns = x.builder, x.shape, y.shape[2]
    if (shared := repeated_matrix(y)) is not None:
        y = shared
    if is_shallow(x, y):
        return sum_of_outer_products(x, y)
    if shared is not None:
        return matrix_product(*_factors(x, shared, batch * rows, columns))
    is_larger = b.is_unbounded(x.shape[1], y.shape[2]) or b.stored(x.shape[1]) > b.stored(y.shape[2])
    if is_larger and (shared := repeated_matrix(x)) is not None:
        shared, y = _factors(shared, y, rows, batch * columns)
        return hlo.transpose(widened_dot(y, shared, ([1], [1])), (0, 2, 1))
    return widened_dot(*_factors(x, y, rows, columns), ([2], [1]), ([0], [0]))


@lowers(aten.baddbmm.default, aten.baddbmm.dtype)
def baddbmm(bias: Value, x: Value, y: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    return _scaled_sum(bias, bmm(x, y), beta, alpha)


@lowers(aten.mv.default, aten.dot.default, widen=True)
def mv(x: Value, y: Value) -> Value:
    if are_long_sums(x, numel(x.shape[:-1])):
        return long_sums(x, y)
    return hlo.dot(x, y, ([x.rank - 1], [0]))
