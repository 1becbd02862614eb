"""Has `interpolate` traced one axis at a time, with the arithmetic of eager's kernels.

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
    """A GPU fuses the corners well."""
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
    if _is_fixed_point(x):
        return _in_fixed_point(x, sizes, align_corners, scales, taps=2)
    if not x.is_floating_point():
        return _linear_by_corners(x, sizes, align_corners, scales)
    result = _widened(x)
    for axis in reversed(range(2, x.dim())):
        new, scale = sizes[axis - 2], scales[axis - 2]
        # Whatever the scale, eager copies an axis that keeps its size. A GPU does only if all of them do.
        copies_alone = x.device.type == "cpu"
        if scale is not None and new == x.shape[axis] and (copies_alone or x.shape[2:] == tuple(sizes)):
            scale = 1.0
        places = _sources(result, axis, new, align_corners, scale).clamp(min=0.0)
        before = places.to(torch.int64)
        left, right = _take(result, axis, before), _take(result, axis, before + 1)
        share = _along((places - before).clamp(0.0, 1.0), axis, x)
        result = left * (1 - share) + right * share
    return _like(result, x)


def _cubic(x: torch.Tensor, sizes: Sequence[int], align_corners: bool, *scales: float | None) -> torch.Tensor:
    if _is_fixed_point(x):
        return _in_fixed_point(x, sizes, align_corners, scales, taps=4)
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


def _is_fixed_point(x: torch.Tensor) -> bool:
    return x.dtype == torch.uint8 and x.dim() == 4 and x.device.type == "cpu"


def _in_fixed_point(
    x: torch.Tensor, sizes: Sequence[int], align_corners: bool, scales: Scales, taps: int
) -> torch.Tensor:
    """As eager resizes uint8 images: with 16-bit weights, and rounded to bytes after each axis."""
    result = x
    for axis in (3, 2):
        old, new = x.shape[axis], sizes[axis - 2]
        if new == old:
            continue
        step = decompositions._compute_scale(old, new, align_corners, scales[axis - 2])
        places = torch.arange(new, dtype=torch.float64, device=x.device)
        places = decompositions._compute_source_index(step, places, align_corners)
        indices, weights = _taps(places.clamp(min=0.0) if taps == 2 else places, old, taps)
        # The largest weight takes 15 bits. It lies between 1/2 and 2.
        largest = torch.stack(weights).max()
        bits = 14 + (largest * 2**15 + 0.5 < 2**15).to(torch.int32)
        total = 1 << (bits - 1)
        for index, weight, following in zip(indices, weights, [*indices[1:], -1], strict=True):
            whole = (weight * (1 << bits) + weight.sign() * 0.5).to(torch.int32) * (index != following)
            total = total + _take(result, axis, index).to(torch.int32) * _along(whole, axis, x)
        result = (total >> bits).clamp(0, 255).to(torch.uint8)
    return result.clone(memory_format=suggest_memory_format(x))


def _taps(places: torch.Tensor, old: int, taps: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Each tap's pixels and weights. At the border, a tap gathers the earlier weights on its pixel."""
    before = places.float().floor().to(torch.int64).clamp(max=old - 1)
    share = (places - before).clamp(0.0, 1.0)
    weights = [1 - share, share] if taps == 2 else [*decompositions._upsample_get_cubic_coefficients(share)]
    indices = [(before + (i + 1 - taps // 2)).clamp(0, old - 1) for i in range(taps)]
    for i in range(1, taps):
        weights[i] = weights[i] + weights[i - 1] * (indices[i] == indices[i - 1])
    return indices, weights


def _nearest(x: torch.Tensor, sizes: Sequence[int], scales: Scales, exact: bool = False) -> torch.Tensor:
    """A whole factor repeats each pixel, so its gradient is a sum and no scatter."""
    factors = [_factor(*axis) for axis in zip(x.shape[2:], sizes, scales, strict=True)]
    if not _is_ours(x):
        return _nearest_by_gathering(x, sizes, scales, exact)
    if None in factors:
        return _nearest_by_any_factor(x, sizes, scales, exact)
    single = x[(slice(None), slice(None), *[slice(None), None] * len(sizes))]
    repeated = single.expand(-1, -1, *(n for factor in factors for n in (-1, factor or 1)))
    result = repeated.reshape(*x.shape[:2], *sizes)
    return result.clone(memory_format=suggest_memory_format(x))


def _nearest_by_any_factor(
    x: torch.Tensor, sizes: Sequence[int], scales: Scales, exact: bool
) -> torch.Tensor:
    """One axis at a time, if each grows: all but the first then copy whole rows."""
    grows = all(statically_known_true(new >= old) for old, new in zip(x.shape[2:], sizes, strict=True))
    if not grows or suggest_memory_format(x) != torch.contiguous_format:
        return _nearest_by_gathering(x, sizes, scales, exact)
    result, indices = x, decompositions._compute_upsample_nearest_indices(x, sizes, scales, exact)
    for axis in reversed(range(2, x.dim())):
        result = _take(result, axis, indices[axis - 2].flatten())
    return _like(result, x)


def _factor(old: int, new: int, scale: float | None) -> int | None:
    fitting = (n for n in _EXACT_FACTORS if scale is None or statically_known_true(scale == n))
    return next((n for n in fitting if statically_known_true(new == old * n)), None)
