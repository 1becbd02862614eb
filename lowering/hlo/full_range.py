"""Functions for a compiler whose own are right only for ordinary arguments.

IREE's power is exp(y * log(x)), its atan2 divides, and it reduces an angle in float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value


def _native(name: str, *operands: Value) -> Value:
    return operands[0].builder.emit(name, operands, operands[0].dtype, operands[0].shape)


def _is_negative(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


def _power(x: Value, y: Value) -> Value:
    result, whole = _native("power", hlo.abs(x), y), hlo.eq(hlo.floor(y), y)
    odd = whole & hlo.ne(hlo.floor(y / 2) * 2, y)
    result = hlo.where(odd & _is_negative(x), -result, result)
    result = hlo.where((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    is_one = hlo.eq(y, 0) | hlo.eq(x, 1) | (hlo.eq(x, -1) & hlo.eq(hlo.abs(y), math.inf))
    return hlo.where(is_one, 1, result)


def _atan2(y: Value, x: Value) -> Value:
    height, width = hlo.abs(y), hlo.abs(x)
    angle = hlo.where(hlo.eq(height, width), math.pi / 4, _native("atan2", height, width))
    angle = hlo.where(hlo.eq(height, 0), 0, angle)
    angle = hlo.where(_is_negative(x), math.pi - angle, angle)
    return hlo.where(hlo.is_nan(x) | hlo.is_nan(y), math.nan, hlo.where(_is_negative(y), -angle, angle))


def _periodic(name: str, odd: bool, x: Value) -> Value:
    """Accurate to about 1e9 radians. A negative angle would be reduced once more, and lose its digits."""
    wide = x.to(torch.float64)
    angle = (wide - hlo.floor(wide / math.tau + 0.5) * math.tau).to(x.dtype)
    result = _native(name, hlo.minimum(hlo.abs(angle), math.pi))
    return hlo.where(angle < 0, -result, result) if odd else result


WIDENED: dict[str, Callable[..., Value]] = {
    "power": _power,
    "atan2": _atan2,
    "sine": functools.partial(_periodic, "sine", True),
    "cosine": functools.partial(_periodic, "cosine", False),
    "tan": lambda x: hlo.sin(x) / hlo.cos(x),
}
