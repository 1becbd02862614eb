"""PyTorch's own descriptions of its operators in Python: decompositions, promotion and memory formats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch._higher_order_ops.map  # registers map_impl
from torch import _prims_common
from torch._decomp import _core_aten_decompositions_post_autograd as core_decompositions
from torch._decomp import get_decompositions
from torch._prims_common import suggest_memory_format
from torch._refs import linspace, logspace

__all__ = [
    "core_decompositions", "get_decompositions", "linspace", "logspace", "promoted_dtype",
    "suggest_memory_format",
]  # fmt: skip


def promoted_dtype(operands: Sequence[Any]) -> torch.dtype:
    kind = _prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    return _prims_common.elementwise_dtypes(*operands, type_promotion_kind=kind)[1]
