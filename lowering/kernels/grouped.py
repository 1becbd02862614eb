"""Asks for the kernel that multiplies each group of rows by its own weight."""

from __future__ import annotations

import torch

from torch_disc.kernel_specs import Branch, Computed, Formula, Height, Product, Store
from torch_disc.kernel_specs.language import MOST_GROUPS, GroupedProduct
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import is_static
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.factors import Side, are_bfloat16
from torch_disc.lowering.kernels.products import READING_COST
from torch_disc.lowering.kernels.terms import FLOATS, Terms
from torch_disc.lowering.kernels.views import Matrices

DEEPEST = 1 << 16


def grouped_product(x: Value, weights: Value, ends: Value) -> Value | None:
    """In float32, if a kernel can make it. Rows past the last end hold anything."""
    b = x.builder
    if not (b.takes_kernels and x.dtype in FLOATS and is_static(*weights.shape, x.shape[1])):
        return None
    (groups, depth, features), rows = b.tensor(weights).shape, int(b.stored(x.shape[0]))
    if not (groups <= MOST_GROUPS and 1 < depth <= DEEPEST):
        return None
    own, other = (
        Side(*side).read([Terms(), Terms()])
        for side in ((b.tensor(x), [], [1]), (b.tensor(weights), [0], [1]))
    )
    if own is None or other is None or not own.along_depth:
        return None
    call = Call(b)
    factor, weight = own.described(call), other.described(call, has_fixed_lines=True)
    places = call.read(Matrices(b.tensor(ends.to(torch.int32)), 0, (), (), ()))
    result = call.write(torch.float32, (x.shape[0], features), ((), ((rows, features),)), True)
    branch = Branch(features, (weight,), Formula((Computed(0),), (Store(0, result),)))
    extents = call.extent([groups]), call.extent(x.shape[:1])
    is_bfloat16 = are_bfloat16(b.tensor(x), b.tensor(weights))
    product = Product(*extents, Height.TALL, depth, factor, (branch,), is_bfloat16=is_bfloat16)
    work = max(rows, READING_COST * min(rows, groups)) * depth * features
    return call.emit(GroupedProduct(product, places), work, [b.where])[0]
