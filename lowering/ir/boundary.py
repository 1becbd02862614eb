"""Gives a graph a signature that needs no strides, for callers that know only shapes."""

from __future__ import annotations

import dataclasses

import torch

from torch_disc.lowering.ir.graph import Graph, Node, TensorType, Var
from torch_disc.lowering.ir.shapes import contiguous_strides


def row_major(graph: Graph) -> Graph:
    """The same computation on contiguous inputs and outputs. The copies that say so lower to nothing."""
    inputs = [_contiguous(x) if isinstance(x, Var) else x for x in graph.inputs]
    before = [_copy(new, old) for new, old in zip(inputs, graph.inputs, strict=True) if isinstance(old, Var)]
    after = [contiguous_copy(var) for var in graph.outputs]
    return dataclasses.replace(
        graph,
        inputs=tuple(inputs),
        nodes=(*before, *graph.nodes, *after),
        outputs=tuple(node.result for node in after),
    )


def contiguous_copy(var: Var) -> Node:
    return _copy(var, _contiguous(var))


def _contiguous(var: Var) -> Var:
    t = var.tensor
    return Var(var.name, TensorType(t.dtype, t.shape, contiguous_strides(t.shape), t.device))


def _copy(source: Var, result: Var) -> Node:
    return Node(torch.ops.aten.clone.default, (source,), {"memory_format": torch.contiguous_format}, result)
