"""Products as the rules ask for them: half types accumulate in float32."""

from __future__ import annotations

import functools
import math

import torch

from torch_disc.kernel_ir import cost
from torch_disc.lowering import hlo
from torch_disc.lowering.forms import ieee
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.shapes import Dim, numel
from torch_disc.traits import Trait

LEAST_K, LEAST_OUTER_SIDE = 4, 256  # a shallower product repays a kernel only if it is large both ways
THIN_DEPTH, THIN_SIDE, LEAST_SHALLOW_RESULT = 6, 8, 1 << 16
LEAST_LONG_SUM = 1 << 16
LEAST_STACK, DEEPEST_TINY = 256, 32


def matrix_product(x: Value, y: Value) -> Value:
    """Contract x's last axis with the first of the matrix y. Half types give float32."""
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


def is_shallow(x: Value, y: Value) -> bool:
    """Whether the sums of `x @ y` are many and short, as in moving points or in a stack of tiny products.

    A library or a kernel would spend its time on starting each, and on vectors that are mostly empty.
    """
    b, k = x.builder, x.shape[-1]
    if Trait.SLOW_THIN_PRODUCTS not in b.capabilities.traits or b.is_unbounded(*x.shape, *y.shape):
        return False
    if not (x.dtype.is_floating_point and isinstance(k, int) and 0 < k <= DEEPEST_TINY):
        return False
    *stack, _, n = map(int, b.stored_shape(y.shape))
    batch, m = math.prod(stack), int(numel(b.stored_shape(x.shape[len(stack) : -1])))
    is_thin = (k <= THIN_DEPTH and min(m, n) <= THIN_SIDE) or (k < LEAST_K and min(m, n) < LEAST_OUTER_SIDE)
    if batch >= LEAST_STACK:
        work = m * n * k // 2 if x.dtype == torch.float64 else cost.gemm(1, m, n, k)  # float64 has no kernel
        return m * n > 0 and (is_thin or work < cost.LEAST_GEMM_PER_BATCH)
    return is_thin and batch * m * n >= LEAST_SHALLOW_RESULT


def sum_of_outer_products(x: Value, y: Value) -> Value:
    """`x @ y` in one elementwise loop. Half types give float32."""
    x, y = (hlo.stored(each).to(opmath(each.dtype)) for each in (x, y))  # each element is read many times
    steps = range(int(x.shape[-1]))
    terms = (hlo.slice(x, x.rank - 1, step, 1) * hlo.slice(y, y.rank - 2, step, 1) for step in steps)
    total = functools.reduce(hlo.add, terms)
    return ieee.add(total, hlo.full_like(total, 0))  # eager's sums start from 0, and so are never -0


def stacked_product(x: Value, y: Value) -> Value:
    """Of two stacks of matrices. Half types give float32."""
    return sum_of_outer_products(x, y) if is_shallow(x, y) else widened_dot(x, y, ([2], [1]), ([0], [0]))


def are_long_sums(x: Value, count: Dim) -> bool:
    """Whether `count` sums along the last axis of `x` are too few for a product, and better reduced."""
    b = x.builder
    if Trait.SLOW_THIN_PRODUCTS not in b.capabilities.traits or b.is_unbounded(x.shape[-1], count):
        return False
    is_few = 0 < b.stored(count) <= THIN_SIDE
    return bool(x.dtype.is_floating_point and is_few and b.stored(x.shape[-1]) >= LEAST_LONG_SUM)


def long_sums(x: Value, y: Value) -> Value:
    """Of the products along both last axes. Half types give float32."""
    x, y = (each.to(opmath(each.dtype)) for each in (x, y))
    return hlo.sum(ieee.multiply(x, y), [x.rank - 1])
