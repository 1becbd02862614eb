"""Applies the rules to a graph's nodes."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from jaxlib.mlir import ir

from torch_disc.errors import CompileError
from torch_disc.lowering import hlo
from torch_disc.lowering.forms.ordering import waits
from torch_disc.lowering.forms.storing import worth_storing
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.ir.graph import Graph, Node, TensorType, Var, leaves, map_leaves
from torch_disc.lowering.ir.shapes import NeedsStaticSizes, is_static
from torch_disc.lowering.registry import rule_of
from torch_disc.traits import Trait

# Those of each module's outermost graph, which its branches and loops look up too.
_labels: weakref.WeakKeyDictionary[Builder, dict[Node, str]] = weakref.WeakKeyDictionary()


def emit_graph(b: Builder, graph: Graph, arguments: Sequence[Any]) -> Any:
    """Inline `graph`, and return its outputs as Values and numbers."""
    values = {var: x for var, x in zip(graph.inputs, arguments, strict=True) if isinstance(var, Var)}
    for var, tensor in graph.constants.items():
        values[var] = literal(b, tensor)

    def read(argument: Any) -> Any:
        return values[argument] if isinstance(argument, Var) else b.specialize(argument)

    stored = worth_storing(graph) if Trait.DUPLICATES_PRODUCERS in b.capabilities.traits else set()
    ties = waits(graph) if Trait.DEFERS_RESULTS in b.capabilities.traits else {}
    read_vars = {var for node in graph.nodes for var in node.inputs}.union(leaves(graph.outputs, Var))
    b.unread.update(var for node in graph.nodes for var in node.outputs if var not in read_vars)
    outer = b.where
    if not outer:
        _labels[b] = graph.labels()
    for node in graph.nodes:
        b.pause()
        b.where = f"{node.name} at {node.where}"
        b.label = b.label if outer else _labels[b][node]
        out = map_leaves(lambda var: specialized_type(b, var) if isinstance(var, Var) else None, node.result)
        try:
            with _location(node, _labels[b].get(node, node.name)):
                if node.outputs and all(0 in t.shape for t in leaves(out, TensorType)):
                    results = map_leaves(lambda t: t and hlo.full(b, t.shape, 0, t.dtype), out)
                else:
                    results = rule_of(node).apply(b, node, read, out)
                _bind(b, node.result, results, values)
                values.update({var: hlo.barrier(values[var]) for var in node.outputs if var in stored})
                if tied := ties.get(node):
                    values.update(zip(tied, hlo.together([values[var] for var in tied]), strict=True))
        except NeedsStaticSizes as need:
            need.add_note(b.where)
            raise
        except CompileError:
            raise
        except Exception as error:
            raise CompileError(f"Lowering {node.op} ({node.where}) failed: {error!r}") from error
    b.where = outer
    return map_leaves(read, graph.outputs)


def specialized_type(b: Builder, var: Var) -> TensorType:
    t = var.tensor
    if is_static(*t.shape, *t.strides):
        return t
    return dataclasses.replace(
        t, shape=map_leaves(b.specialize, t.shape), strides=map_leaves(b.specialize, t.strides)
    )


def literal(b: Builder, tensor: torch.Tensor) -> Value:
    """A tensor's present contents as a constant."""
    data = tensor.detach().cpu().resolve_conj().resolve_neg()
    return b.constant((data.float() if data.dtype == torch.bfloat16 else data).numpy(), tensor.dtype)


def _bind(b: Builder, targets: Any, results: Any, values: dict[Var, Value]) -> None:
    if isinstance(targets, tuple):
        for target, result in zip(targets, results, strict=True):
            _bind(b, target, result, values)
    elif isinstance(targets, Var):
        t = specialized_type(b, targets)
        if results is None and 0 in t.shape:
            results = hlo.full(b, t.shape, 0, t.dtype)
        sizes = zip(results.shape, t.shape, strict=False)
        if results.rank != t.rank or any(got != want for got, want in sizes if is_static(got, want)):
            raise ValueError(f"the rule gave the shape {list(results.shape)} instead of {list(t.shape)}")
        values[targets] = hlo.broadcast(results.to(t.dtype), t.shape)


def _location(node: Node, label: str) -> ir.Location:
    """XLA keeps the label through its rewrites, and joins those of a fused location. A profile reads them."""
    line = ir.Location.file(node.source.file, node.source.line, 0) if node.source else None
    return ir.Location.name(label, line)
