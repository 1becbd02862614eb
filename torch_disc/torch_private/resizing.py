"""Has `interpolate` traced one axis at a time on the CPU.

PyTorch decomposes it before any backend's table is asked, into a gather for each corner at the result's full
size. That takes up to five times as long as eager's kernel, and its gradient's scatters longer still.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from unittest import mock

import torch
from torch._decomp import decompositions
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

Scales = Sequence[float | None]

_linear_by_corners = decompositions._upsample_linear
_cubic_by_corners = decompositions.upsample_bicubic2d_default
_nearest_by_gathering = decompositions._upsample_nearest

_EXACT_FACTORS = (1, 2, 4, 8, 16)  # eager multiplies by the rounded reciprocal of any other


def axis_by_axis() -> contextlib.AbstractContextManager[object]:
    return mock.patch.multiple(
        decompositions,
        _upsample_linear=_linear,
        upsample_bicubic2d_default=_cubic,
        _upsample_nearest=_nearest,
    )


def _is_ours(x: torch.Tensor) -> bool:
    """A GPU fuses the corners well, and integer pixels have fixed-point weights."""
    return x.device.type == "cpu" and x.is_floating_point()


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return result.contiguous(memory_format=suggest_memory_format(x)).to(x.dtype)


def _sources(x: torch.Tensor, axis: int, new: int, align_corners: bool, scale: float | None) -> torch.Tensor:
    """Where in `x` each result lies."""
    step = decompositions._compute_scale(x.shape[axis], new, align_corners, scale)
    places = torch.arange(new, device=x.device).to(x.dtype)
    return decompositions._compute_source_index(step, places, align_corners)


def _take(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten._unsafe_index(x, [None] * axis + [index.clamp(0, x.shape[axis] - 1)])


def _along(weights: torch.Tensor, axis: int, x: torch.Tensor) -> torch.Tensor:
    return weights.reshape(weights.shape[0], *[1] * (x.dim() - 1 - axis))


def _linear(x: torch.Tensor, sizes: Sequence[int], align_corners: bool, scales: Scales) -> torch.Tensor:
    """Eager's weighted sum, which keeps an infinity. PyTorch's decomposition subtracts neighbours."""
    if not _is_ours(x):
        return _linear_by_corners(x, sizes, align_corners, scales)
    result = _widened(x)
    for axis in reversed(range(2, x.dim())):
        new, scale = sizes[axis - 2], scales[axis - 2]
        if scale is not None and new == x.shape[axis]:  # eager then copies, whatever the scale
            scale = 1.0
        places = _sources(result, axis, new, align_corners, scale).clamp(min=0.0)
        before = places.to(torch.int64)
        left, right = _take(result, axis, before), _take(result, axis, before + 1)
        share = _along((places - before).clamp(0.0, 1.0), axis, x)
        result = left * (1 - share) + right * share
    return _like(result, x)


def _cubic(x: torch.Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None) -> torch.Tensor:
    if not _is_ours(x):
        return _cubic_by_corners(x, sizes, align_corners, *scales)
    result = _widened(x)
    for axis in (3, 2):
        places = _sources(result, axis, sizes[axis - 2], align_corners, scales[axis - 2])
        before = places.floor().to(torch.int64)
        weights = decompositions._upsample_get_cubic_coefficients((places - before).clamp(0.0, 1.0))
        terms = [_take(result, axis, before + (i - 1)) * _along(w, axis, x) for i, w in enumerate(weights)]
        result = sum(terms[1:], terms[0])
    return _like(result, x)


def _nearest(x: torch.Tensor, sizes: Sequence[int], scales: Scales, exact: bool = False) -> torch.Tensor:
    """A whole factor repeats each pixel, so its gradient is a sum and no scatter."""
    factors = [_factor(*axis) for axis in zip(x.shape[2:], sizes, scales, strict=True)]
    if not _is_ours(x) or None in factors:
        return _nearest_by_gathering(x, sizes, scales, exact)
    single = x[(slice(None), slice(None), *[slice(None), None] * len(sizes))]
    repeated = single.expand(-1, -1, *(n for factor in factors for n in (-1, factor or 1)))
    result = repeated.reshape(*x.shape[:2], *sizes)
    return result.clone(memory_format=suggest_memory_format(x))


def _factor(old: int, new: int, scale: float | None) -> int | None:
    fitting = (n for n in _EXACT_FACTORS if scale is None or statically_known_true(scale == n))
    return next((n for n in fitting if statically_known_true(new == old * n)), None)
