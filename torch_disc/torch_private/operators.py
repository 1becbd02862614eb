"""Operators and their schemas."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket

__all__ = [
    "HigherOrderOperator", "OpOverload", "OpOverloadPacket", "OperatorBase", "has_kernel", "overload_of",
    "register_fake", "schema",
]  # fmt: skip


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def register_fake(library: torch.library.Library, name: str, function: Callable[..., Any]) -> None:
    """The public one spends 50 ms on searching every loaded module for its caller's."""
    entry = torch._library.simple_registry.singleton.find(f"{library.ns}::{name}")
    entry.fake_impl.register(function, function.__module__, lib=library)


def overload_of(op: Any) -> Any:
    """The operator behind a `torch.library.custom_op`. Anything else comes back as it is."""
    return getattr(op, "_opoverload", op)


def has_kernel(op: OpOverload, dispatch_key: str | None = None) -> bool:
    if dispatch_key is None:
        return torch._C._dispatch_has_kernel(op.name())
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), dispatch_key)
