"""Reads at positions that a tensor holds."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value
from torch_disc.lowering.graph import TensorType
from torch_disc.lowering.ops.positions import Subscript, along_axis, at_least_1d, checked, has_mask
from torch_disc.lowering.registry import lowers
from torch_disc.lowering.shapes import wrap_axis

aten = torch.ops.aten


@lowers(aten.embedding.default)
def embedding(weight: Value, indices: Value) -> Value:
    return hlo.take(weight, checked(indices, weight.shape[0], IndexError), 0)


def _read(x: Value, subscript: Subscript) -> Value:
    return hlo.transpose(hlo.gather(x, subscript.indices, subscript.axes), subscript.order)


@lowers(aten.index.Tensor, unless=has_mask)
def index(x: Value, indices: list[Value | None]) -> Value:
    return _read(x, Subscript(x, indices, check=True))


@lowers(aten._unsafe_index.Tensor, unless=has_mask)
def unsafe_index(x: Value, indices: list[Value | None]) -> Value:
    return _read(x, Subscript(x, indices, check=False))


@lowers(aten.gather.default)
def gather(x: Value, dim: int, index: Value, *, out: TensorType) -> Value:
    x, axis = at_least_1d(x), wrap_axis(dim, x.rank)
    index = checked(at_least_1d(index), x.shape[axis], RuntimeError)
    return hlo.reshape(hlo.gather(x, along_axis(index, axis), range(x.rank)), out.shape)


@lowers(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value, *, out: TensorType) -> Value:
    x, axis = at_least_1d(x), wrap_axis(dim, x.rank)
    index = checked(at_least_1d(index), x.shape[axis], IndexError)
    return hlo.reshape(hlo.take(x, index, axis), out.shape)
