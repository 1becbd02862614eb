"""Tensors made from numbers alone."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.emit import literal
from torch_disc.lowering.hlo.builder import Builder, Operand, Value
from torch_disc.lowering.ir.graph import Node, TensorType
from torch_disc.lowering.ir.shapes import Scalar
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten
prims = torch.ops.prims


def pins_memory(node: Node) -> str | None:
    return "asks for pinned memory" if node.kwargs.get("pin_memory") else None


def _filled(b: Builder, out: TensorType, value: Operand) -> Value:
    return hlo.broadcast(hlo.scalar(b, value, out.dtype), out.shape)


@lowers(
    aten.full.default,
    aten.full_like.default,
    aten.new_full.default,
    unless=pins_memory,
)
def full(*, fill_value: Scalar, b: Builder, out: TensorType) -> Value:
    return _filled(b, out, fill_value)


@lowers(aten.fill.Scalar, aten.fill.Tensor)
def fill(*, value: Operand, b: Builder, out: TensorType) -> Value:
    return _filled(b, out, value)


@lowers(aten.scalar_tensor.default, unless=pins_memory)
def scalar_tensor(s: Scalar, *, b: Builder, out: TensorType) -> Value:
    return _filled(b, out, s)


@lowers(
    aten.zeros.default,
    aten.zeros_like.default,
    aten.new_zeros.default,
    aten.zero.default,
    aten._efficientzerotensor.default,
    aten.empty.memory_format,
    aten.empty_like.default,
    aten.empty_permuted.default,
    aten.empty_strided.default,
    aten.new_empty.default,
    aten.new_empty_strided.default,
    prims.empty_permuted.default,
    prims.empty_strided.default,
    unless=pins_memory,
)
def zeros(*, b: Builder, out: TensorType) -> Value:
    return _filled(b, out, 0)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default, unless=pins_memory)
def ones(*, b: Builder, out: TensorType) -> Value:
    return _filled(b, out, 1)


@lowers(
    aten.arange.default, aten.arange.start, aten.arange.start_step, prims.iota.default, unless=pins_memory
)
def arange(*, start: Scalar = 0, step: Scalar = 1, b: Builder, out: TensorType) -> Value:
    positions = hlo.iota(b, out.shape, 0)
    if out.dtype.is_floating_point:
        # As in ATen, each element is computed in a wider type and rounded once.
        wide = out.dtype.itemsize >= 4 and torch.float64 in b.capabilities.dtypes
        positions = positions.to(torch.float64 if wide else torch.float32)
    positions = positions if step == 1 else positions * step
    return positions if start == 0 else positions + start


@lowers(aten.lift_fresh_copy.default)
def lift_fresh_copy(x: Value | torch.Tensor, *, b: Builder) -> Value:
    return x if isinstance(x, Value) else literal(b, x)
