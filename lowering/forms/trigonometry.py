"""Sines and arctangents from arithmetic alone, which vectorizes. They are right for every argument."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms import ieee
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import numel
from torch_disc.traits import Trait

# Below this, the longer code and the stored result cost more than they save.
FEWEST_ELEMENTS = 1 << 14
PIECE_BITS = 29  # so that a float32 times a piece is an exact float64
_TURN_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 2**192 / 2 pi
_PIECES = [
    math.ldexp((_TURN_BITS >> low) % (1 << PIECE_BITS), low - 192) for low in range(161, 0, -PIECE_BITS)
]  # they add up to 1 / 2 pi
_SINE = [(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)]
_ARCTANGENT_TERMS = {torch.float32: 9, torch.float64: 21}


def is_worthwhile(x: Value) -> bool:
    b = x.builder
    if Trait.SCALAR_TRIGONOMETRY not in b.capabilities.traits or b.is_unbounded(*x.shape):
        return False
    return x.dtype.is_floating_point and numel(b.stored_shape(x.shape)) >= FEWEST_ELEMENTS


def odd_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    square, total = x * x, hlo.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * square + coefficient
    return total * x


def _fraction(x: Value) -> Value:
    return x - hlo.round_even(x)


def _turns(x: Value) -> Value:
    """What is left of a float32 angle after its whole turns, by Payne and Hanek's method, in float64."""
    wide = x.to(torch.float64)
    turns = _fraction(wide * _PIECES[0])
    for piece in _PIECES[1:-1]:
        turns = turns + _fraction(wide * piece)
    return _fraction(turns + wide * _PIECES[-1])


def _sine(turns: Value) -> Value:
    mirrored = hlo.where(turns < 0, hlo.full_like(turns, -0.5), 0.5) - turns
    return odd_polynomial(hlo.where(hlo.abs(turns) > 0.25, mirrored, turns), _SINE)


def _cosine(turns: Value) -> Value:
    return odd_polynomial(0.25 - hlo.abs(turns), _SINE)


def circular(name: str, x: Value) -> Value:
    """StableHLO's "sine", "cosine" or "tan"."""
    if x.dtype != torch.float32 or not is_worthwhile(x):
        return hlo.elementwise(name, x)
    turns = _turns(x)
    if name == "cosine":
        result = _cosine(turns).to(x.dtype)
    else:
        wide = _sine(turns) if name == "sine" else _sine(turns) / _cosine(turns)
        result = hlo.where(hlo.eq(x, 0), x, wide.to(x.dtype))
    # The compiler takes arithmetic to be cheap, and would repeat it in each reader.
    return hlo.barrier(result)


def atan2(y: Value, x: Value) -> Value:
    if not (is_worthwhile(y) or is_worthwhile(x)):
        return ieee.atan2(y, x)
    height, width = hlo.abs(y), hlo.abs(x)
    is_steep = height > width
    ratio = hlo.where(is_steep, width, height) / hlo.where(is_steep, height, width)
    ratio = hlo.where(hlo.eq(height, width), (width > 0).to(x.dtype), ratio)  # also 0 / 0 and inf / inf
    # Measured from the diagonal where that is nearer, so that the series converges fast.
    is_far = ratio > math.tan(math.pi / 8)
    series = [(-1) ** k / (2 * k + 1) for k in range(_ARCTANGENT_TERMS[x.dtype])]
    angle = odd_polynomial(hlo.where(is_far, (ratio - 1) / (ratio + 1), ratio), series)
    angle = hlo.where(is_far, angle + math.pi / 4, angle)
    angle = hlo.where(is_steep, math.pi / 2 - angle, angle)
    angle = hlo.where(ieee.has_sign_bit(x), math.pi - angle, angle)
    return hlo.barrier(hlo.where(ieee.has_sign_bit(y), -angle, angle))


def arcsine(name: str, x: Value) -> Value:
    """CHLO's "asin" or "acos"."""
    if not is_worthwhile(x):
        return hlo.elementwise(f"chlo.{name}", x)
    other_side = hlo.sqrt((1 - ieee.fence(x)) * (1 + ieee.fence(x)))
    return atan2(x, other_side) if name == "asin" else atan2(other_side, x)
