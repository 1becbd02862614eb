"""Complex numbers and their parts."""

from __future__ import annotations

import math

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms import ieee
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.registry import lowers

aten, prims = torch.ops.aten, torch.ops.prims

lowers(aten.complex.default)(hlo.complex)
lowers(aten._conj_physical.default, prims.conj_physical.default)(hlo.conj)


@lowers(aten.polar.default)
def polar(length: Value, angle: Value) -> Value:
    return hlo.complex(length * hlo.cos(angle), length * hlo.sin(angle))


@lowers(aten.angle.default, widen=True)
def angle(x: Value, *, out: TensorType) -> Value:
    if x.dtype.is_complex:
        return ieee.atan2(hlo.imag(x), hlo.real(x))
    x = x if x.dtype.is_floating_point else x.to(out.dtype)
    return hlo.where(hlo.is_nan(x), x, hlo.where(x < 0, hlo.full_like(x, math.pi), 0))
