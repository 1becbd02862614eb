"""Quotients that are rounded to whole numbers, and their remainders. All are exact."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms import ieee
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import broadcast_shapes
from torch_disc.lowering.ops.arithmetic import copysign, trunc
from torch_disc.lowering.registry import Promote, lowers

aten, prims = torch.ops.aten, torch.ops.prims


# Unlike a quotient, a remainder rounds a Python number to the tensor's type first.
@lowers(aten.fmod.Tensor, aten.fmod.Scalar, prims.fmod.default, pointwise=Promote.OPERANDS)
def fmod(x: Value, y: Value) -> Value:
    _check_divisor(y)
    return hlo.remainder(x, y)


def _check_divisor(y: Value) -> None:
    if y.dtype.is_floating_point:
        return
    # A number outside this range could have wrapped to 0 in the divisor's type.
    if not 1 <= abs(ieee.known_number(y) or 0) < 2 ** (8 * y.dtype.itemsize - 1):
        hlo.check(hlo.ne(y, 0), RuntimeError, "ZeroDivisionError")


def _rounded_up(rest: Value, y: Value) -> Value:
    """Whether the truncated quotient that leaves `rest` lies above the floor."""
    return hlo.ne(rest, 0) & ((rest < 0) ^ (y < 0))


@lowers(
    aten.remainder.Tensor,
    aten.remainder.Scalar,
    aten.remainder.Scalar_Tensor,
    prims.remainder.default,
    pointwise=Promote.OPERANDS,
)
def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    return hlo.where(_rounded_up(rest, y), rest + y, rest)


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar, pointwise=Promote.DEFAULT)
def floor_divide(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    excess = _rounded_up(rest, y).to(x.dtype)
    if not x.dtype.is_floating_point:
        return x / y - excess
    # As in Python: floor(x / y) is wrong where x / y rounds up to a whole number.
    nearly_whole = ieee.divide(x - rest, y) - excess
    whole = hlo.floor(nearly_whole)
    whole = hlo.where(nearly_whole - whole > 0.5, whole + 1, whole)
    plain = ieee.divide(x, y)
    zero = copysign(hlo.full_like(plain, 0), plain)
    return hlo.where(hlo.eq(y, 0), plain, hlo.where(hlo.eq(nearly_whole, 0), zero, whole))


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, pointwise=Promote.DEFAULT)
def rounded_divide(x: Value, y: Value, *, rounding_mode: str | None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode is None:
        return ieee.divide(x, y)
    _check_divisor(y)
    return trunc(ieee.divide(x, y))


@lowers(aten.gcd.default, prims.gcd.default, pointwise=Promote.DEFAULT)
def gcd(x: Value, y: Value) -> Value:
    def unfinished(x: Value, y: Value) -> Value:
        return hlo.reduce(hlo.ne(y, 0), hlo.or_, False, range(y.rank))

    def euclid(x: Value, y: Value) -> list[Value]:
        done = hlo.eq(y, 0)
        return [hlo.where(done, x, y), hlo.where(done, 0, hlo.remainder(x, y))]

    shape = broadcast_shapes(x.shape, y.shape)
    return hlo.while_loop(unfinished, euclid, [hlo.broadcast(hlo.abs(v), shape) for v in (x, y)])[0]
