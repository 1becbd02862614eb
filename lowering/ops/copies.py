"""Copies and casts."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.frontend.decompositions import decomposes
from torch_disc.lowering.hlo.builder import Builder, Operand, Value
from torch_disc.lowering.ir.dtypes import is_integer, lowest, opmath
from torch_disc.lowering.ir.graph import Node, TensorType
from torch_disc.lowering.ops.creation import pins_memory
from torch_disc.lowering.registry import lowers
from torch_disc.traits import Trait

aten = torch.ops.aten
prims = torch.ops.prims


def _changes_place(node: Node) -> str | None:
    if len({var.tensor.device for var in node.inputs + node.outputs}) > 1:
        return "copies between devices"
    return pins_memory(node)


def _cast(b: Builder, x: Operand, dtype: torch.dtype) -> Value:
    """A cast that the user asked for. Where StableHLO would saturate, this does what ATen's C++ does."""
    if (
        not isinstance(x, Value)
        or not x.dtype.is_floating_point
        or not is_integer(dtype)
        or dtype == torch.uint64
    ):
        return hlo.scalar(b, x, dtype)
    wide = torch.int32 if dtype.is_signed and dtype.itemsize <= 4 else torch.int64
    whole = x.to(wide)
    if Trait.X86_CASTS in b.capabilities.traits:  # NaN and whatever is too large become the lowest integer
        whole = hlo.where(hlo.abs(x.to(opmath(x.dtype))) < -float(lowest(wide)), whole, lowest(wide))
    return whole.to(dtype)


@lowers(
    aten.clone.default,
    aten.detach_copy.default,
    aten._to_copy.default,
    prims.clone.default,
    prims.convert_element_type.default,
    unless=_changes_place,
)
def clone(x: Operand, *, b: Builder, out: TensorType) -> Value:
    return _cast(b, x, out.dtype)


@lowers(aten.copy.default, unless=_changes_place)
def copy(*, src: Operand, b: Builder, out: TensorType) -> Value:
    return hlo.broadcast(_cast(b, src, out.dtype), out.shape)


@decomposes(aten.view_copy.default)
def view_copy(x: torch.Tensor, size: list[int]) -> torch.Tensor:
    """PyTorch's decomposition takes a view first, which not every layout allows."""
    return x.clone(memory_format=torch.contiguous_format).view(size)


@decomposes(aten.view_copy.dtype)
def view_copy_as(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.view(dtype).clone(memory_format=torch.contiguous_format)
