"""Tracing takes every size to be 2 or more. This finds whether its shapes also hold for 1 and for 0."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from torch_disc.lowering.ir.graph import Node, Var, leaves, map_leaves
from torch_disc.lowering.ir.shapes import Size, substitute

log = logging.getLogger(__name__)

# These clamp, check or drop an axis by its size, which a traced shape no longer shows.
_SENSITIVE = {"aten.slice", "aten.select", "aten.squeeze", "aten.unfold", "aten.diagonal"}


def least_size(nodes: Sequence[Node], symbol: sympy.Symbol, examples: Mapping[sympy.Symbol, int]) -> int:
    sensitive = [node for node in nodes if node.name in _SENSITIVE and symbol in node.symbols]
    for size in (1, 0):
        # Another size may have to shrink with it, as in `mask[:, : x.shape[1]]`.
        probes = {**examples, symbol: size}, dict.fromkeys(examples, size)
        if not all(any(_holds(node, probe) for probe in probes) for node in sensitive):
            return size + 1
    return 0


def _holds(node: Node, values: Mapping[sympy.Symbol, int]) -> bool:
    if not node.symbols <= values.keys():  # it depends on data, and has a check of its own
        return True

    def stand_in(x: Any) -> Any:
        if isinstance(x, Var):
            return torch.empty(map_leaves(stand_in, x.tensor.shape), device="meta")
        return substitute(x, values) if isinstance(x, Size) else x

    try:
        args, kwargs, traced = map_leaves(stand_in, (node.args, dict(node.kwargs), node.result))
        found = node.op(*args, **kwargs)
    except (RuntimeError, IndexError, ZeroDivisionError) as error:
        log.info("With the sizes %s, %s raises: %s", values, node.name, error)
        return False
    return [x.shape for x in leaves(found, torch.Tensor)] == [x.shape for x in leaves(traced, torch.Tensor)]
