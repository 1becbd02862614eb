"""Joining, repeating and reordering elements."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value
from torch_disc.lowering.graph import TensorType
from torch_disc.lowering.registry import lowers
from torch_disc.lowering.shapes import wrap_axis

aten = torch.ops.aten
prims = torch.ops.prims


@lowers(aten.cat.default, prims.cat.default)
def cat(tensors: list[Value], dim: int, *, out: TensorType) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    parts = [x.to(out.dtype) for x in tensors if x.rank == out.rank]
    return hlo.concatenate(parts, wrap_axis(dim, out.rank))
