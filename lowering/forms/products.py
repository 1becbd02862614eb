"""Products as the rules ask for them: half types accumulate in float32, and a very deep one is split."""

from __future__ import annotations

import torch

from torch_disc.kernel_specs import THIN_ROWS
from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.shapes import is_static
from torch_disc.traits import Trait

# Threads share a product by blocks of its result, and a result this small has too few.
LONGEST_SIDE, SHORTEST_RUN, MOST_RUNS = 128, 4096, 16


def matrix_product(x: Value, y: Value) -> Value:
    """Contract x's last axis with the first of the matrix y. Half types give float32."""
    return widened_dot(x, y, ([x.rank - 1], [0]))


def deep_product(x: Value, y: Value) -> Value:
    """`matrix_product`, split along the depth where that gives more threads work."""
    return _in_runs(x, y, runs) if (runs := _run_count(x, y)) > 1 else matrix_product(x, y)


def _run_count(x: Value, y: Value) -> int:
    b, sides = x.builder, (x.shape[0], y.shape[1])
    if not b.takes_kernels or x.rank != 2 or opmath(x.dtype) != torch.float32 or not is_static(*sides):
        return 1
    is_small = min(sides) > THIN_ROWS and max(sides) <= LONGEST_SIDE
    return min(int(b.stored(y.shape[0])) // SHORTEST_RUN, MOST_RUNS) if is_small else 1


def _in_runs(x: Value, y: Value, runs: int) -> Value:
    """As a batch of products, each over one run of the depth."""
    y = hlo.assume_shape(y, (x.shape[1], y.shape[1]))
    factors = [hlo.as_stored(hlo.fill_padding(f, [0], 0)) for f in (hlo.transpose(x, (1, 0)), y)]
    depth = int(factors[0].shape[0])
    end = depth - depth % runs
    parts = [hlo.reshape(hlo.slice(f, 0, 0, end), (runs, end // runs, f.shape[1])) for f in factors]
    total = hlo.sum(widened_dot(parts[0], parts[1], ([1], [1]), ([0], [0])), [0])
    rest = [hlo.slice(f, 0, end, depth - end) for f in factors]
    return total if end == depth else total + widened_dot(rest[0], rest[1], ([0], [0]))


def widened_dot(x: Value, y: Value, contract: hlo.AxisPairs, batch: hlo.AxisPairs = ((), ())) -> Value:
    """`hlo.dot`, accumulated and returned in float32 if the operands are of a half type."""
    dtype = opmath(x.dtype)
    if x.dtype != torch.bfloat16 or Trait.BFLOAT16_DOT not in x.builder.capabilities.traits:
        x, y = as_factor(x), as_factor(y)
    return hlo.dot(x, y, contract, batch, dtype)


def as_factor(x: Value) -> Value:
    """Widen a half type, unless the compiler multiplies it as it is and accumulates in float32."""
    return x if Trait.HALF_PRODUCTS in x.builder.capabilities.traits else x.to(opmath(x.dtype))
