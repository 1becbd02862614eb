"""What torch.export keeps to itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia


def composite_decompositions() -> dict[Any, Callable[..., Any]]:
    """AOTAutograd expands the composite ops, while torch.export keeps those that its table lacks."""
    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}
