"""Flows the user's annotations through a graph."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

import torch

from torch_disc.errors import ConfigurationError, PlacementError
from torch_disc.lowering.ir.graph import Graph, Node, Var
from torch_disc.planning.aliasing import Aliases
from torch_disc.planning.annotating import MODULE_MARK, VALUE_MARK
from torch_disc.planning.virtual_device import Constraint, VirtualDevice, join


def is_annotated(graph: Graph) -> bool:
    return any(key.startswith((MODULE_MARK, VALUE_MARK)) for node in graph.nodes for key in node.annotations)


def module_constraints(node: Node) -> list[Constraint]:
    """Those of the annotated modules that a node lies in. The same annotation gives the same object."""
    return [_constraint(*mark) for key, mark in node.annotations.items() if key.startswith(MODULE_MARK)]


def value_constraints(graph: Graph) -> dict[Var, list[Constraint]]:
    """By the tensor that owns the memory: an annotation of a view is one of its base."""
    found: dict[Var, list[Constraint]] = defaultdict(list)
    aliases = Aliases(graph.nodes)
    for node in graph.nodes:
        if VALUE_MARK in node.annotations and node.op is torch.ops.aten.alias.default:
            found[aliases.base(node.result)].append(_constraint(node.where, *node.annotations[VALUE_MARK]))
    return dict(found)


@functools.lru_cache(maxsize=None, typed=True)
def _constraint(where: str, *fields: Any) -> Constraint:
    try:
        return Constraint.at(where, VirtualDevice(*fields))
    except ConfigurationError as error:
        raise PlacementError(f"Bad annotation at {where}. {error}") from None


def subject(node: Node) -> str:
    return f"{node.name} ({node.where})"


def op_constraints(graph: Graph, backward: bool = False) -> dict[Node, Constraint]:
    """What is asked of each op, memory apart. Views run wherever they are used, so they have no entry.

    A value's constraint flows to the ops that compute it. Each field stops at an op whose module or
    result sets that field itself. A backward graph has only the stray values that it recomputes.
    """
    if not is_annotated(graph):
        return {}
    values = {} if backward else value_constraints(graph)
    aliases = Aliases(graph.nodes)
    demands: dict[Var, dict[Any, Constraint]] = defaultdict(dict)
    solved = {}
    for node in reversed(graph.nodes):
        if node.is_view:
            continue
        modules = join(module_constraints(node), subject(node))
        results = join((c for var in node.outputs for c in values.get(var, ())), subject(node))
        own = join([modules, results], subject(node))
        settled = {"memory", *own.origins}
        demanded = [c.without(settled) for var in node.outputs for c in demands.pop(var, {}).values()]
        solved[node] = join([own, *demanded], subject(node)).without({"memory"})

        onward = solved[node].without(modules.origins)
        home = next((var.type.device for var in node.outputs if var.type), None)
        for var in node.inputs:
            # The user's own move between devices ends a demand for one.
            passed = (
                onward if var.type and var.type.device == home else onward.without({"accelerator", "index"})
            )
            demands[aliases.base(var)].setdefault(passed.device, passed)
    return solved
