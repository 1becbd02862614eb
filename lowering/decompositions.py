"""How the ops that have no rule are rewritten while tracing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._decomp import core_aten_decompositions

from torch_disc.lowering.registry import rules


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {op: function for op, function in core_aten_decompositions().items() if op not in rules()}
