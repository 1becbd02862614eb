"""float64 logarithms from arithmetic alone, which vectorizes. They are right for every argument."""

from __future__ import annotations

import math

import numpy as np
import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms.trigonometry import is_worthwhile, odd_polynomial
from torch_disc.lowering.hlo.builder import Value

FRACTION_BITS = 52
_ROOT_OF_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
# The first part has 32 bits, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 2977044471 / 2**32, 1.9082149292705877e-10
_SERIES = [2 / (2 * k + 1) for k in range(1, 11)]  # of 2 atanh(s), past its first term


def is_faster(x: Value) -> bool:
    """XLA has a polynomial of its own for float32."""
    return x.dtype == torch.float64 and is_worthwhile(x)


def log(x: Value) -> Value:
    return _log(x) if is_faster(x) else hlo.log(x)


def log1p(x: Value) -> Value:
    return hlo.where(hlo.eq(x, 0), x, _log(x + 1, x)) if is_faster(x) else hlo.log1p(x)


def _log(x: Value, excess: Value | None = None) -> Value:
    """If x is a rounded 1 + `excess`, the logarithm is that of the exact sum."""
    is_subnormal = x < torch.finfo(x.dtype).tiny
    normal = hlo.where(is_subnormal, x * 2.0**FRACTION_BITS, x)
    # normal = 2**exponent * (1 + rest), where the second factor is between the roots of 1/2 and 2.
    bits = hlo.bitcast(normal, torch.int64)
    exponent = hlo.shift_right_arithmetic(bits - _ROOT_OF_HALF, FRACTION_BITS)
    rest = hlo.bitcast(bits - hlo.shift_left(exponent, FRACTION_BITS), x.dtype) - 1
    twos = exponent.to(torch.int32).to(x.dtype)
    twos = hlo.where(is_subnormal, twos - FRACTION_BITS, twos)
    small = twos * _LN2_LOW
    if excess is not None:
        small = small + (excess - (normal - 1)) / normal
    # log(1 + rest) = 2 atanh(s), and 2 s = rest - s * rest. So only terms far below `rest` are rounded.
    s = rest / (rest + 2)
    small = small + s * (s * odd_polynomial(s, _SERIES) - rest)
    special = hlo.where(hlo.eq(x, 0), -math.inf, hlo.where(x < 0, math.nan, x))
    return hlo.where((x > 0) & (x < math.inf), twos * _LN2_HIGH + (rest + small), special)
