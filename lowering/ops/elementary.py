"""Roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms import complex_math, ieee, logarithms, trigonometry
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ops.arithmetic import SAME_WIDTH_INTEGER
from torch_disc.lowering.registry import Promote, lowers

aten, prims = torch.ops.aten, torch.ops.prims


def _named(name: str) -> Callable[[Value], Value]:
    return lambda x: hlo.elementwise(name, x)


def exp2(x: Value) -> Value:
    # exp(x log 2) would miss the exact powers of two.
    return complex_math.exp(x * math.log(2)) if x.dtype.is_complex else hlo.power(2, x)


def _hyperbolic(name: str, x: Value) -> Value:
    """CHLO halves exp(x) by adding log(1/2) to x, which costs digits once x is large."""
    near = hlo.elementwise(f"chlo.{name}", x)
    root = hlo.exp(hlo.abs(x) * 0.5)
    far = root * (hlo.sign(x) * 0.5 if name == "sinh" else 0.5) * root
    return hlo.where(hlo.abs(x) > 1 - math.log(torch.finfo(x.dtype).eps) / 2, far, near)


def _arcsine(x: Value) -> Value:
    """A tiny number is its own arcsine. From jaxlib 0.12, XLA's gives 0 for a subnormal."""
    angle = trigonometry.arcsine("asin", x)
    return angle if x.dtype.is_complex else hlo.where(hlo.abs(x) < torch.finfo(x.dtype).eps, x, angle)


def _logarithm(base: int, x: Value) -> Value:
    """Exact at the powers of `base`, which callers round up or down to count digits."""
    x = ieee.fence(x)
    if x.dtype.is_complex:
        natural = complex_math.log(x)
        return hlo.complex(hlo.real(natural) / math.log(base), hlo.imag(natural) / math.log(base))
    estimate = logarithms.log(x) * (1 / math.log(base))
    whole = hlo.round_even(estimate)
    if base == 2:  # one of its powers has no fraction bits
        fraction = hlo.bitcast(x, SAME_WIDTH_INTEGER[x.dtype.itemsize]) & (
            round(1 / torch.finfo(x.dtype).eps) - 1
        )
        return hlo.where(hlo.eq(fraction, 0), whole, estimate)
    most = int(math.log10(torch.finfo(x.dtype).max))
    powers = x.builder.constant([float(f"1e{n}") for n in range(-most, most + 1)], x.dtype)
    return hlo.where(hlo.eq(hlo.take(powers, (whole + most).to(torch.int32), 0), x), whole, estimate)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sqrt": lambda x: hlo.sqrt(ieee.fence(x)),
    "rsqrt": ieee.rsqrt,
    "exp": hlo.exp,
    "exp2": exp2,
    "expm1": hlo.expm1,
    "log": lambda x: logarithms.log(x) if logarithms.is_faster(x) else ieee.log(x),
    "log1p": logarithms.log1p,
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "sin": functools.partial(trigonometry.circular, "sine"),
    "cos": functools.partial(trigonometry.circular, "cosine"),
    "tan": functools.partial(trigonometry.circular, "tan"),
    "tanh": hlo.tanh,
    "sinh": functools.partial(_hyperbolic, "sinh"),
    "cosh": functools.partial(_hyperbolic, "cosh"),
    "atan": lambda x: trigonometry.atan2(x, hlo.full_like(x, 1)),
    "atan2": trigonometry.atan2,
    "asin": _arcsine,
    "acos": functools.partial(trigonometry.arcsine, "acos"),
    **{name: _named(f"chlo.{name}") for name in ("asinh", "acosh", "atanh")},
}


def _register(name: str, on_reals: Callable[..., Value]) -> None:
    on_complex = complex_math.FUNCTIONS.get(name, on_reals)

    @lowers(getattr(aten, name).default, getattr(prims, name).default, pointwise=Promote.DEFAULT)
    def rule(*operands: Value) -> Value:
        return (on_complex if operands[0].dtype.is_complex else on_reals)(*operands)


for _name, _function in _FUNCTIONS.items():
    _register(_name, _function)


@lowers(aten.hypot.default, prims.hypot.default, pointwise=Promote.DEFAULT)
def hypot(x: Value, y: Value) -> Value:
    x, y = hlo.abs(x), hlo.abs(y)
    long, short = hlo.maximum(x, y), hlo.minimum(x, y)
    ratio = hlo.where(hlo.eq(long, 0), 0, short / long)  # squaring the sides could overflow
    return hlo.where(hlo.eq(x, math.inf) | hlo.eq(y, math.inf), math.inf, long * hlo.sqrt(1 + ratio * ratio))
