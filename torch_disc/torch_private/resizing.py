"""Has linear `interpolate` traced one axis at a time.

PyTorch decomposes it before any backend's table is asked, into a gather for each corner at the result's full
size. That takes up to three times as long as eager's kernel, and its gradient's scatters longer still.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from unittest import mock

import torch
from torch._decomp import decompositions
from torch._prims_common import suggest_memory_format

_by_corners = decompositions._upsample_linear


def axis_by_axis() -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(decompositions, "_upsample_linear", _by_axes)


def _by_axes(
    x: torch.Tensor, sizes: Sequence[int], align_corners: bool, scales: Sequence[float | None]
) -> torch.Tensor:
    """The same arithmetic in the same order. A GPU fuses the corners well."""
    if x.device.type != "cpu" or not x.is_floating_point():
        return _by_corners(x, sizes, align_corners, scales)
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis in reversed(range(2, x.dim())):
        old, new = x.shape[axis], sizes[axis - 2]
        step = decompositions._compute_scale(old, new, align_corners, scales[axis - 2])
        places = torch.arange(new, device=x.device).to(result.dtype)
        places = decompositions._compute_source_index(step, places, align_corners).clamp(min=0.0)
        before = places.to(torch.int64)
        left, right = (
            torch.ops.aten._unsafe_index(result, [None] * axis + [index])
            for index in (before, (before + 1).clamp(max=old - 1))
        )
        share = (places - before).clamp(0.0, 1.0).reshape(new, *[1] * (x.dim() - 1 - axis))
        result = left + (right - left) * share
    return result.contiguous(memory_format=suggest_memory_format(x)).to(x.dtype)
