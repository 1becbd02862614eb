"""Functions for a compiler whose own are right only for ordinary arguments.

IREE's power is exp(y * log(x)), its atan2 divides, and it reduces an angle in float32.
"""

from __future__ import annotations

import functools
import math

import torch

from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.hlo.creation import full_like
from torch_disc.lowering.hlo.elementwise import (
    WIDENED,
    abs,
    bitcast,
    cos,
    eq,
    exp,
    floor,
    is_nan,
    log,
    minimum,
    ne,
    shift_left,
    sin,
    where,
)


def _native(name: str, *operands: Value) -> Value:
    return operands[0].builder.emit(name, operands, operands[0].dtype, operands[0].shape)


def _is_negative(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def _wide_log(x: Value) -> Value:
    """In float64, from arithmetic alone: split off the nearest power of two, and sum atanh's series."""
    twos = floor(log(x) / math.log(2) + 0.5).to(torch.int64)
    rest = x.to(torch.float64) * bitcast(shift_left(1023 - twos, 52), torch.float64)
    ratio = (rest - 1) / (rest + 1)
    series = full_like(ratio, 0)
    for degree in range(13, 0, -2):
        series = series * ratio * ratio + 2 / degree
    return twos.to(torch.float64) * math.log(2) + ratio * series


def _positive_power(x: Value, y: Value) -> Value:
    """Corrects for the rounding of exp's argument, which would cost up to 90 ulps."""
    exponent = y.to(torch.float64) * _wide_log(x)
    rounded = exponent.to(x.dtype)
    precise = exp(rounded) * (1 + exponent - rounded.to(torch.float64)).to(x.dtype)
    is_ordinary = (x >= torch.finfo(x.dtype).tiny) & (x < math.inf) & (abs(rounded) < 100)
    return where(is_ordinary, precise, _native("power", x, y))


def _power(x: Value, y: Value) -> Value:
    result, whole = _positive_power(abs(x), y), eq(floor(y), y)
    odd = whole & ne(floor(y / 2) * 2, y)
    result = where(odd & _is_negative(x), -result, result)
    result = where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    is_one = eq(y, 0) | eq(x, 1) | (eq(x, -1) & eq(abs(y), math.inf))
    return where(is_one, 1, result)


def _atan2(y: Value, x: Value) -> Value:
    height, width = abs(y), abs(x)
    angle = where(eq(height, width), math.pi / 4, _native("atan2", height, width))
    angle = where(eq(height, 0), 0, angle)
    angle = where(_is_negative(x), math.pi - angle, angle)
    return where(is_nan(x) | is_nan(y), math.nan, where(_is_negative(y), -angle, angle))


def _periodic(name: str, odd: bool, x: Value) -> Value:
    """Accurate to about 1e9 radians. A negative angle would be reduced once more, and lose its digits."""
    wide = x.to(torch.float64)
    angle = (wide - floor(wide / math.tau + 0.5) * math.tau).to(x.dtype)
    result = _native(name, minimum(abs(angle), math.pi))
    return where(angle < 0, -result, result) if odd else result


WIDENED |= {
    "power": _power,
    "atan2": _atan2,
    "sine": functools.partial(_periodic, "sine", True),
    "cosine": functools.partial(_periodic, "cosine", False),
    "tan": lambda x: sin(x) / cos(x),
}
