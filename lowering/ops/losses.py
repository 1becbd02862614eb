"""The losses whose decompositions lose eager's checks. The others are decomposed."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Dim, without
from torch_disc.lowering.ops.positions import checked
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)


def _total(x: Value) -> Value:
    return hlo.sum(x, range(x.rank))


def _class_axis(x: Value) -> int:
    return min(x.rank - 1, 1)


def _targets(x: Value, target: Value) -> Value:
    return hlo.reshape(target.to(torch.int64), without(x.shape, [_class_axis(x)]))


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, widen=True)
def nll_loss(
    x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Dim
) -> tuple[Value, Value]:
    b, axis, target = x.builder, _class_axis(x), _targets(x, target)
    counted = hlo.ne(target, ignore_index)
    target = checked(hlo.where(counted, target, 0), x.shape[axis], IndexError)
    coordinates = [hlo.iota(b, target.shape, i) for i in range(target.rank)]
    coordinates.insert(axis, target)
    weights = hlo.where(counted, b.constant(1, x.dtype) if weight is None else hlo.take(weight, target, 0), 0)
    losses = hlo.where(counted, -hlo.gather(x, coordinates, range(x.rank)) * weights, 0)
    if reduction == _NONE and x.rank > 1:
        return losses, b.constant(0, x.dtype)
    return _total(losses) / _total(weights) if reduction == _MEAN else _total(losses), _total(weights)


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default, widen=True)
def nll_loss_backward(
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: Dim,
    total_weight: Value,
) -> Value:
    axis, target = _class_axis(x), _targets(x, target)
    grad = grad / total_weight if reduction == _MEAN else grad
    grad = hlo.broadcast(-grad if weight is None else -grad * hlo.take(weight, target, 0), target.shape)
    # A comparison fuses with the softmax's backward, which a scatter would not.
    target = hlo.unsqueeze(target, axis)
    hit = hlo.eq(hlo.iota(x.builder, x.shape, axis), target) & hlo.ne(target, ignore_index)
    return hlo.where(hit, hlo.unsqueeze(grad, axis), 0)


@lowers(aten.binary_cross_entropy.default, widen=True)
def binary_cross_entropy(x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    target = hlo.reshape(target, x.shape)
    for name, values in (("input", x), ("target", target)):
        hlo.check(
            (values >= 0) & (values <= 1),
            RuntimeError,
            f"all elements of {name} should be between 0 and 1",
            asserted=True,
        )
    losses = (target - 1) * hlo.maximum(hlo.log1p(-x), -100) - target * hlo.maximum(hlo.log(x), -100)
    losses = losses if weight is None else losses * weight
    if reduction == _NONE:
        return losses
    return _total(losses) / x.numel if reduction == _MEAN else _total(losses)
