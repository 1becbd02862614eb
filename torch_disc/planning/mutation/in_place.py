"""Turns the functional update of a large input back into a write of just the part that changes.

Tracing spells `cache[:, i] = row` as a new whole tensor that is copied over `cache`, and no
compiler can do that in place on memory that torch owns.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves
from torch_disc.lowering.ir.shapes import numel
from torch_disc.torch_private.operators import OpOverload, schema

aten = torch.ops.aten

# Below this, copying the input twice costs less than ending the region at the write.
MIN_BYTES = 128 * 1024


def _through(view: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def write_view(base: torch.Tensor, part: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        view(base, *args, **kwargs).copy_(part)
        return base

    return write_view


def _all_or_nothing(op: OpOverload) -> Callable[..., torch.Tensor]:
    """The in-place form of `op`, which alone would write the positions that come before a bad one."""
    name, takes_list = f"{op.overloadpacket.__name__}_", op is aten.index_put.default
    # A method costs less to call than an operator, but takes no None among its indices.
    in_place = aten.index_put_.default if takes_list else getattr(torch.Tensor, name)
    wraps = op.overloadpacket in (aten.index_put, aten.index_fill)

    def is_outside(index: torch.Tensor | None, size: int) -> bool:
        # Reading an accelerator's indices would wait for it, and its kernels abort on a bad one anyway.
        if index is None or index.numel() < 2 or not index.is_cpu:
            return False
        low, high = index.aminmax()
        return int(low) < -size * wraps or int(high) >= size

    def write(base: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if (
            any(map(is_outside, args[0], base.shape))
            if takes_list
            else is_outside(args[1], base.size(args[0]))
        ):
            op(base, *args, **kwargs)  # raises as eager does, having written only to a copy
        return in_place(base, *args, **kwargs)

    write.__name__ = f"aten.{name}"
    return write


_INDEXED = (
    aten.index_put.default,
    aten.index_copy.default,
    aten.index_add.default,
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
)
_VIEW_OF_SCATTER = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_IN_PLACE: dict[Any, Callable[..., torch.Tensor]] = {
    **{op: _all_or_nothing(op) for op in _INDEXED},
    **{scatter: _through(view) for scatter, view in _VIEW_OF_SCATTER.items()},
}
WRITES = frozenset(_IN_PLACE.values())


def written_by(node: Node) -> list[Var]:
    """The arguments that a node changes."""
    if node.op in WRITES:
        return [node.args[0]]
    if not isinstance(node.op, OpOverload) or not schema(node.op).is_mutable:
        return []
    changed = [a.name for a in schema(node.op).arguments if a.alias_info and a.alias_info.is_write]
    return list(leaves([node.arguments[name] for name in changed], Var))


def write_in_place(graph: Graph) -> Graph:
    write_backs = [node for node in graph.nodes if node.op is aten.copy_.default and _is_large(node.args[0])]
    if not write_backs:
        return graph
    uses = _Uses(graph)
    updates: set[Node] = set()
    for write_back in write_backs:
        target, value = write_back.args[:2]
        if target in graph.inputs and isinstance(value, Var) and value.type == target.type:
            updates.update(uses.updates(value, lambda var, target=target: var is target, [write_back]) or ())
    # The write-back stays: copying a tensor onto itself does nothing.
    nodes = [
        dataclasses.replace(node, op=_IN_PLACE[node.op]) if node in updates else node for node in graph.nodes
    ]
    return dataclasses.replace(graph, nodes=tuple(nodes))


def _is_large(var: Var) -> bool:
    if var.type is None or var.type.lazy:
        return False
    elements = numel(var.type.shape)
    return not isinstance(elements, int) or elements * var.type.dtype.itemsize >= MIN_BYTES


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self.position = {node: i for i, node in enumerate(graph.nodes)}
        self.producers = {var: node for node in graph.nodes for var in node.outputs}
        self.returned = set(leaves(graph.outputs, Var))
        self.users: dict[Var, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for var in node.inputs:
                self.users[var].append(node)

    def updates(self, value: Var, is_origin: Callable[..., bool], enclosing: list[Node]) -> list[Node] | None:
        """The nodes that lead from an origin to `value`, if each may overwrite its first argument.

        `enclosing` are the nodes that put `value` back where the origin came from.
        """
        found: list[Node] = []
        while not is_origin(value):
            node = self.producers.get(value)
            if node is None or node.op not in _IN_PLACE or not self._is_dead(node, enclosing):
                return None
            found += [node, *self._inner_updates(node, enclosing)]
            value = node.args[0]
        return found

    def _inner_updates(self, scatter: Node, enclosing: list[Node]) -> list[Node]:
        """The updates of a view, where `scatter` puts just that view back."""
        if scatter.op not in _VIEW_OF_SCATTER or self.users[scatter.args[1]] != [scatter]:
            return []
        if scatter.args[1] in self.returned:
            return []
        where = list(scatter.arguments.values())[2:]

        def is_the_view(var: Var) -> bool:
            view = self.producers.get(var)
            if view is None or view.op is not _VIEW_OF_SCATTER[scatter.op]:
                return False
            return list(view.arguments.values()) == [scatter.args[0], *where]

        return self.updates(scatter.args[1], is_the_view, [*enclosing, scatter]) or []

    def _is_dead(self, update: Node, enclosing: list[Node]) -> bool:
        """Whether nothing reads, during or after `update`, the old contents of what it overwrites."""
        overwritten = [update.args[0], *(scatter.args[0] for scatter in enclosing[1:])]
        aliases = {alias for var in overwritten for alias in self._aliases(var)}
        if aliases & self.returned or aliases.intersection(leaves((update.args[1:], update.kwargs), Var)):
            return False
        later = (
            user for var in aliases for user in self.users[var] if self.position[user] > self.position[update]
        )
        return all(user in enclosing or user.is_view for user in later)

    def _aliases(self, var: Var) -> list[Var]:
        views = (output for user in self.users[var] if user.is_view for output in user.outputs)
        return [var, *(alias for view in views for alias in self._aliases(view))]
