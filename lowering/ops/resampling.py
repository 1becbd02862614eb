"""Antialiased resizing. The other modes of `interpolate` are decomposed before any backend sees them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.dtypes import to_numpy
from torch_disc.lowering.ir.graph import Node, TensorType
from torch_disc.lowering.ir.shapes import replaced
from torch_disc.lowering.ops.positions import put
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten

# A filter's weight at each distance within its radius.
Filter = Callable[[np.ndarray], np.ndarray]


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys' kernel with a = -0.5, as in Pillow."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


_FILTERS: dict[str, tuple[int, Filter]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _cubic),
    "lanczos": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def _step(old: int, new: int, align_corners: bool, scale: float | None) -> float:
    """The distance between two output pixels, in input pixels."""
    if align_corners:
        return (old - 1) / (new - 1) if new > 1 else 0
    return 1 / scale if scale else old / new


def _taps(x: Value, axis: int, mode: str, old: int, new: int, step: float) -> tuple[Value, Value]:
    """The input pixels of each output pixel, and their weights shaped to multiply what `hlo.take` gives."""
    radius, weigh = _FILTERS[mode]
    step = float(to_numpy(step, x.dtype))
    stretch = max(step, 1)
    reach = radius * stretch
    centers = (np.arange(new)[:, None] + 0.5) * step
    first = np.maximum(np.floor(centers - reach + 0.5), 0)
    end = np.minimum(np.floor(centers + reach + 0.5), old)
    places = first + np.arange(min(2 * math.ceil(reach) + 1, old))
    distances = np.abs(places + 0.5 - centers) / stretch
    weights = np.where((places < end) & (distances < radius), weigh(distances), 0)
    totals = weights.sum(1, keepdims=True)
    weights = (weights / np.where(totals == 0, 1, totals)).reshape(*weights.shape, *[1] * (x.rank - axis - 1))
    # Spare taps repeat a pixel of the window, so that a NaN outside it stays out.
    return x.builder.constant(np.minimum(places, end - 1), torch.int32), x.builder.constant(weights, x.dtype)


def _is_integer_image(node: Node) -> str | None:
    return None if node.inputs[0].tensor.dtype.is_floating_point else "has no lowering for fixed-point pixels"


def _register(mode: str) -> None:
    name = f"_upsample_{mode}2d_aa"

    @lowers(getattr(aten, name).default, widen=True, unless=_is_integer_image)
    def forward(
        x: Value, *, align_corners: bool, scales_h: float | None, scales_w: float | None, out: TensorType
    ) -> Value:
        for axis, scale in ((3, scales_w), (2, scales_h)):
            old, new = int(x.shape[axis]), int(out.shape[axis])
            if old != new:
                places, weights = _taps(x, axis, mode, old, new, _step(old, new, align_corners, scale))
                x = hlo.sum(hlo.take(x, places, axis) * weights, [axis + 1])
        return x

    @lowers(getattr(aten, f"{name}_backward").default, widen=True)
    def backward(
        grad: Value, *, align_corners: bool, scales_h: float | None, scales_w: float | None, out: TensorType
    ) -> Value:
        for axis, scale in ((2, scales_h), (3, scales_w)):
            old, new = int(out.shape[axis]), int(grad.shape[axis])
            if old != new:
                places, weights = _taps(grad, axis, mode, old, new, _step(old, new, align_corners, scale))
                zeros = hlo.full(grad.builder, replaced(grad.shape, axis, old), 0, grad.dtype)
                grad = put(zeros, places, axis, hlo.unsqueeze(grad, axis + 1) * weights, hlo.add)
        return grad


for _mode in _FILTERS:
    if hasattr(aten, f"_upsample_{_mode}2d_aa"):  # Lanczos is missing from older releases
        _register(_mode)
