"""The operations that a registered lowering is written in. They work for static and dynamic sizes alike.

Operands broadcast as in PyTorch, but nothing is promoted: Values must share a dtype, which a Python
number takes. Negative axes count from the end.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_disc.lowering import hlo as _hlo
from torch_disc.lowering.hlo import eq, exp, log, maximum, minimum, sqrt, tanh, where
from torch_disc.lowering.hlo.builder import Operand, Value
from torch_disc.lowering.ir.shapes import Dim, numel

__all__ = [
    "Value", "concatenate", "elementwise", "eq", "exp", "log", "matmul", "max", "maximum", "minimum",
    "narrow", "permute", "reshape", "sqrt", "sum", "tanh", "where",
]  # fmt: skip


def elementwise(name: str, *operands: Operand) -> Value:
    """Any elementwise operation that keeps the dtype, by its StableHLO name: "sine", "floor", "chlo.erf"."""
    return _hlo.elementwise(name, *operands)


def sum(x: Value, axes: int | Sequence[int], keepdim: bool = False) -> Value:
    return _hlo.sum(x, _axes(x, axes), keepdim)


def max(x: Value, axes: int | Sequence[int], keepdim: bool = False) -> Value:
    return _hlo.max(x, _axes(x, axes), keepdim)


def matmul(x: Value, y: Value) -> Value:
    """`y` is a matrix, or has the same leading axes as `x`."""
    batch = range(y.rank - 2)
    if y.rank < 2 or (batch and x.rank != y.rank):
        raise ValueError(f"matmul cannot take the shapes {list(x.shape)} and {list(y.shape)}")
    return _hlo.dot(x, y, contract=([x.rank - 1], [y.rank - 2]), batch=(batch, batch))


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    """One size may be -1."""
    known = numel(size for size in shape if size != -1)
    return _hlo.reshape(x, [x.numel // known if size == -1 else size for size in shape])


def permute(x: Value, axes: Sequence[int]) -> Value:
    return _hlo.transpose(x, _axes(x, axes))


def narrow(x: Value, axis: int, start: Dim, length: Dim) -> Value:
    """`length` elements from `start`, which must all exist."""
    (axis,) = _axes(x, axis)
    size, end = x.shape[axis], start + length
    if (isinstance(start, int) and start < 0) or (isinstance(end - size, int) and end - size > 0):
        raise IndexError(f"an axis of size {size} has no {length} elements from {start}")
    return _hlo.slice(x, axis, start, length)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    return _hlo.concatenate(parts, *_axes(parts[0], axis))


def _axes(x: Value, axes: int | Sequence[int]) -> list[int]:
    axes = [axes] if isinstance(axes, int) else list(axes)
    if not all(-x.rank <= axis < x.rank for axis in axes):
        raise IndexError(f"{x} has no axes {axes}")
    return [axis % x.rank for axis in axes]
