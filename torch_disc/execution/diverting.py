"""Tells the tensors that compiled code cannot serve, since they are more than bytes at an address."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from torch_disc.torch_private.transforms import has_own_kernels, has_storage, in_dual_level


def why_unreadable(inputs: Iterable[torch.Tensor | None]) -> str | None:
    """About inputs that were traced as plain dense tensors."""
    for x in inputs:
        if x is None:  # the token that orders side effects
            continue
        if not has_storage(x):
            return "an input has no dense storage, as when it is batched or sparse"
        if type(x) is not torch.Tensor and has_own_kernels(x):
            return f"an input is a {type(x).__name__}, which has kernels of its own"
    return why_dual(inputs) if in_dual_level() else None


def why_dual(inputs: Iterable[Any]) -> str | None:
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        return "an input carries a forward-mode tangent"
    return None
