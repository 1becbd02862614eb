"""Operators and their schemas."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket

__all__ = [
    "HigherOrderOperator", "OpOverload", "OpOverloadPacket", "OperatorBase", "has_kernel", "overload_of",
    "schema",
]  # fmt: skip


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overload_of(op: Any) -> Any:
    """The operator behind a `torch.library.custom_op`. Anything else comes back as it is."""
    return getattr(op, "_opoverload", op)


def has_kernel(op: OpOverload, dispatch_key: str | None = None) -> bool:
    if dispatch_key is None:
        return torch._C._dispatch_has_kernel(op.name())
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), dispatch_key)
