"""Fourier transforms."""

from __future__ import annotations

import math

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Dim, replaced
from torch_disc.lowering.registry import lowers
from torch_disc.traits import Feature

aten = torch.ops.aten

# ATen's `normalization` divides by this power of the number of points.
_EXPONENTS = (0, 0.5, 1)


def _transform(x: Value, kind: str, axis: int, points: int) -> Value:
    """One of StableHLO's transforms along one axis. The inverse ones divide by `points`."""
    hlo.require_static(x, [axis])
    x = hlo.moveaxis(x, axis, x.rank - 1)
    dtype = x.dtype.to_real() if kind == "IRFFT" else x.dtype.to_complex()
    shape = replaced(x.shape, x.rank - 1, points // 2 + 1 if kind == "RFFT" else points)
    result = x.builder.emit(
        "fft", [x], dtype, shape, fft_type=stablehlo.FftTypeAttr.get(kind), fft_length=[points]
    )
    return hlo.moveaxis(result, x.rank - 1, axis)


def _complex_transform(x: Value, kind: str, axes: list[int]) -> Value:
    for axis in axes:
        x = _transform(x, kind, axis, int(x.shape[axis]))
    return x


def _normalized(
    x: Value, axes: list[int], shape: tuple[Dim, ...], normalization: int, inverse: bool
) -> Value:
    factor = math.prod(int(shape[axis]) for axis in axes) ** (inverse - _EXPONENTS[normalization])
    if factor == 1:
        return x
    return hlo.complex(hlo.real(x) * factor, hlo.imag(x) * factor) if x.dtype.is_complex else x * factor


@lowers(aten._fft_c2c.default, needs=Feature.FFT)
def fft_c2c(x: Value, dim: list[int], normalization: int, forward: bool) -> Value:
    result = _complex_transform(x, "FFT" if forward else "IFFT", dim)
    return _normalized(result, dim, x.shape, normalization, not forward)


@lowers(aten._fft_r2c.default, widen=True, needs=Feature.FFT)
def fft_r2c(x: Value, dim: list[int], normalization: int, onesided: bool) -> Value:
    if not onesided:
        return fft_c2c(x.to(x.dtype.to_complex()), dim, normalization, True)
    half = _transform(x, "RFFT", dim[-1], int(x.shape[dim[-1]]))
    return _normalized(_complex_transform(half, "FFT", dim[:-1]), dim, x.shape, normalization, False)


@lowers(aten._fft_c2r.default, needs=Feature.FFT)
def fft_c2r(x: Value, dim: list[int], normalization: int, last_dim_size: Dim) -> Value:
    points = int(last_dim_size)
    half = _complex_transform(hlo.slice(x, dim[-1], 0, points // 2 + 1), "IFFT", dim[:-1])
    result = _transform(half, "IRFFT", dim[-1], points)
    return _normalized(result, dim, result.shape, normalization, True)
