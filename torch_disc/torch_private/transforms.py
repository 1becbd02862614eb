"""What forward-mode AD, batching and subclasses make of a tensor."""

from __future__ import annotations

import traceback

import torch
from torch._C import _has_storage as has_storage
from torch.autograd import forward_ad

__all__ = ["has_own_kernels", "has_storage", "in_dual_level", "is_creating_graph"]


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def is_creating_graph() -> bool:
    """AOTAutograd then runs a backward as the forward of a Function, where forward-mode AD is off."""
    return not torch._C._is_fwd_grad_enabled() and any(
        "CompiledFunctionBackward" in frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None)
    )


def has_own_kernels(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl
