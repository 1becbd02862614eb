"""The rules and decompositions as they stand now. This is the one module that imports `ops`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch_disc.lowering.ops  # noqa: F401 (registers the built-in rules)
from torch_disc.lowering.frontend.decompositions import decompositions_beside
from torch_disc.lowering.registry import RULES, Rule


class Snapshot(dict[Any, Rule]):
    """The rules at the time of a trace, which its nodes carry. A later registration does not reach them."""


def rules() -> dict[Any, Rule]:
    return RULES


def snapshot() -> Snapshot:
    return Snapshot(RULES)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """How the ops that have no rule are rewritten while tracing."""
    return decompositions_beside(RULES)
