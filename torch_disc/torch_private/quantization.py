"""ATen's packing of int4 weights."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import _disable_current_modes

# Tracing leaves its modes on while it asks which nodes have a rule.
on_real_tensors = _disable_current_modes


def pack_int4(codes: torch.Tensor) -> torch.Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes, 1)
