"""Undoes torchao's detour through unsigned activations, which it takes on processors with VNNI.

`(x + 128) @ w - 128 * w.sum(0)` is exactly `x @ w`, and reads the weight twice.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves

aten = torch.ops.aten


def with_signed_products(graph: Graph) -> Graph:
    producers = {node.result: node for node in graph.nodes if isinstance(node.result, Var)}
    nodes, detours = [], set()
    for node in graph.nodes:
        steps: list[Node] = []
        if node.op is aten.sub.Tensor and (operands := _signed_operands(node, producers, steps)):
            node = dataclasses.replace(node, op=aten._int_mm.default, args=operands, kwargs={})
            detours.update(steps)
        nodes.append(node)
    if not detours:
        return graph
    needed, kept = set(leaves(graph.outputs, Var)), []
    for node in reversed(nodes):
        if node not in detours or node.result in needed:
            needed.update(node.inputs)
            kept.append(node)
    return dataclasses.replace(graph, nodes=tuple(reversed(kept)))


def _signed_operands(
    difference: Node, producers: dict[Var, Node], steps: list[Node]
) -> tuple[Var, Var] | None:
    def source(var: Any, op: Any, dtype: torch.dtype, **fixed: Any) -> Any:
        """The first operand of the node that made `var`, if that is as described."""
        node = producers.get(var) if isinstance(var, Var) else None
        if node is None or node.op is not op or var.tensor.dtype != dtype or var.tensor.device.type != "cpu":
            return None
        steps.append(node)
        return node.args[0] if all(node.arguments[name] == value for name, value in fixed.items()) else None

    product, correction = difference.args[:2]
    scaled = source(correction, aten.mul.Tensor, torch.int32, other=128)
    weight = source(scaled, aten.sum.dim_IntList, torch.int32, dim=[0])
    unsigned = source(product, aten._int_mm.default, torch.int32, mat2=weight)
    shifted = source(unsigned, aten._to_copy.default, torch.uint8)
    widened = source(shifted, aten.add.Tensor, torch.int32, other=128, alpha=1)
    x = source(widened, aten._to_copy.default, torch.int32)
    is_signed = x is not None and x.tensor.dtype == torch.int8 and x.tensor.device.type == "cpu"
    return (x, weight) if is_signed and difference.arguments["alpha"] == 1 else None
