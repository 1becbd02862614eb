"""What torch.export keeps to itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia, _get_shape_env_from_gm
from torch.export import ExportedProgram


def composite_decompositions() -> dict[Any, Callable[..., Any]]:
    """AOTAutograd expands the composite ops, while torch.export keeps those that its table lacks."""
    return {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}


def mend_derived_sizes(program: ExportedProgram) -> None:
    """Patch: torch.export.load files a size such as `2*n` among the symbols, which fails a new trace."""
    if (shapes := _get_shape_env_from_gm(program.graph_module)) is not None:
        for size in [size for size in shapes.var_to_range if not size.is_Symbol]:
            del shapes.var_to_range[size]
