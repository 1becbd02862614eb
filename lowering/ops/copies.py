"""Copies and casts."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Builder, Operand, Value
from torch_disc.lowering.graph import Node, TensorType
from torch_disc.lowering.ops.creation import pins_memory
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten
prims = torch.ops.prims


def _changes_place(node: Node) -> str | None:
    if len({var.tensor.device for var in node.inputs + node.outputs}) > 1:
        return "copies between devices"
    return pins_memory(node)


@lowers(
    aten.clone.default,
    aten.detach_copy.default,
    aten._to_copy.default,
    prims.clone.default,
    prims.convert_element_type.default,
    unless=_changes_place,
)
def clone(x: Operand, *, b: Builder, out: TensorType) -> Value:
    return hlo.scalar(b, x, out.dtype)


@lowers(aten.copy.default, unless=_changes_place)
def copy(*, src: Operand, b: Builder, out: TensorType) -> Value:
    return hlo.broadcast(hlo.scalar(b, src, out.dtype), out.shape)
