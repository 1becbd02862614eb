"""Softmax and the norms. RMS norm is as fast with PyTorch's decomposition."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.forms import ieee
from torch_disc.lowering.forms.moments import average, centred, norm_moments
from torch_disc.lowering.frontend.decompositions import decomposes
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.dtypes import opmath
from torch_disc.lowering.ir.graph import Node, TensorType
from torch_disc.lowering.ir.shapes import Dim, Scalar, is_static, numel
from torch_disc.lowering.ops.reductions import reduced_axes
from torch_disc.lowering.registry import lowers
from torch_disc.traits import Trait

aten = torch.ops.aten


def _below_maximum(x: Value, axes: Sequence[int]) -> Value:
    return ieee.subtract(x, hlo.max(x, axes, keepdim=True))


@lowers(aten._softmax.default, widen=True)
def softmax(x: Value, dim: int) -> Value:
    axes = reduced_axes(x, [dim])
    weights = hlo.exp(_below_maximum(x, axes))
    return weights * (1 / hlo.sum(weights, axes, keepdim=True))  # one division for each line, as in ATen


@lowers(aten._log_softmax.default, widen=True)
def log_softmax(x: Value, dim: int) -> Value:
    axes = reduced_axes(x, [dim])
    shifted = _below_maximum(x, axes)
    return shifted - hlo.log(ieee.fence(hlo.sum(hlo.exp(shifted), axes, keepdim=True)))


@lowers(aten._softmax_backward_data.default, widen=True)
def softmax_backward(grad: Value, y: Value, dim: int) -> Value:
    return y * (grad - hlo.sum(grad * y, reduced_axes(y, [dim]), keepdim=True))


@lowers(aten._log_softmax_backward_data.default, widen=True)
def log_softmax_backward(grad: Value, y: Value, dim: int) -> Value:
    return grad - hlo.exp(y) * hlo.sum(grad, reduced_axes(y, [dim]), keepdim=True)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@lowers(aten.native_layer_norm.default, widen=True)
def layer_norm(
    x: Value,
    normalized_shape: list[Dim],
    weight: Value | None,
    bias: Value | None,
    eps: Scalar,
    *,
    node: Node,
) -> list[Value]:
    axes = range(x.rank - len(normalized_shape), x.rank)
    if 0 in normalized_shape:
        return [x, hlo.sum(x, axes, keepdim=True), average(x, axes)]
    x = ieee.rounded(x)
    # Such a kernel has one result. If the statistics are wanted too, each pass counts.
    if Trait.FUSES_NORMS in x.builder.capabilities.traits and x.builder.unread.issuperset(node.outputs[1:]):
        deviation, mean = centred(x, axes)
        variance = average(deviation * deviation, axes)
    else:
        mean, variance = norm_moments(x, axes)
        deviation = x - mean
    scale = hlo.rsqrt(variance + eps)
    return [_affine(deviation * scale, weight, bias), mean, scale]


@lowers(aten.native_layer_norm_backward.default, widen=True)
def layer_norm_backward(
    grad: Value, x: Value, normalized_shape: list[Dim], mean: Value, scale: Value, weight: Value | None
) -> list[Value]:
    rows = range(x.rank - len(normalized_shape))
    axes = range(len(rows), x.rank)
    kept = (*x.shape[: len(rows)], *[1] * len(axes))
    mean, scale = hlo.reshape(mean, kept), hlo.reshape(scale, kept)
    normal, of_normal = (x - mean) * scale, _affine(grad, weight, None)
    of_input = (of_normal - average(of_normal, axes) - normal * average(of_normal * normal, axes)) * scale
    # Normalized again, or it would be stored for the second pass.
    return [of_input, hlo.sum(grad * ((x - mean) * scale), rows), hlo.sum(grad, rows)]


def _by_channel(x: Value, vector: Value) -> Value:
    return hlo.reshape(vector.to(x.dtype), (1, x.shape[1], *[1] * (x.rank - 2)))


def _channel_norm(x: Value, mean: Value, scale: Value, weight: Value | None, bias: Value | None) -> Value:
    scale = scale if weight is None else scale * _by_channel(x, weight)
    return _affine(x - mean, scale, None if bias is None else _by_channel(x, bias))


@lowers(aten._native_batch_norm_legit_no_training.default, widen=True)
def batch_norm_inference(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_var: Value,
    *,
    eps: Scalar,
    out: Sequence[TensorType],
) -> list[Value | None]:
    scale = hlo.rsqrt(running_var.to(x.dtype) + eps)
    # A dead channel's mean has decayed to a subnormal, which would slow every pixel. The bias takes it.
    mean, factor = running_mean.to(x.dtype), scale if weight is None else scale * weight.to(x.dtype)
    is_subnormal = hlo.abs(mean) < torch.finfo(x.dtype).tiny
    shift = hlo.where(is_subnormal, -mean * factor, 0)
    shift = shift if bias is None else shift + bias.to(x.dtype)
    mean = hlo.where(is_subnormal, 0, mean)
    if Trait.GENERATED_KERNELS in x.builder.capabilities.traits and is_static(*mean.shape):
        # A kernel reads all three from memory. Side by side, they take one step of XLA's to compute.
        joined, size = hlo.concatenate([mean, factor, shift], 0), mean.shape[0]
        mean, factor, shift = (hlo.slice(joined, 0, i * size, size) for i in range(3))
    result = _channel_norm(x, _by_channel(x, mean), _by_channel(x, factor), None, shift)
    # The CPU's kernel leaves the statistics empty.
    return [result, None, None] if 0 in out[1].shape else [result, running_mean, scale]


def _first_images(x: Value) -> Value:
    """Enough for a pivot. It costs the variance four of float32's bits at most, which a half type lacks."""
    if Trait.CUDNN_CONVOLUTIONS not in x.builder.capabilities.traits or not is_static(x.shape[0]):
        return x
    return hlo.slice(x, 0, 0, -(-x.shape[0] // 16))


@lowers(aten._native_batch_norm_legit_functional.default, widen=True)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_var: Value,
    training: bool,
    momentum: Scalar,
    eps: Scalar,
    *,
    out: Sequence[TensorType],
) -> list[Value | None]:
    if not training:
        results = batch_norm_inference(x, weight, bias, running_mean, running_var, eps=eps, out=out)
        return [*results, running_mean, running_var]
    axes = [0, *range(2, x.rank)]
    x = ieee.rounded(x)
    mean, variance = norm_moments(x, axes, _first_images(x) if out[0].dtype != x.dtype else x)
    scale = hlo.rsqrt(variance + eps)
    result = _channel_norm(x, mean, scale, weight, bias)
    mean, variance, scale = (hlo.squeeze(statistic, axes) for statistic in (mean, variance, scale))
    count = numel(x.shape[axis] for axis in axes)
    unbiased = variance * count / (count - 1)
    running = [
        new * momentum + old.to(x.dtype) * (1 - momentum)
        for new, old in ((mean, running_mean), (unbiased, running_var))
    ]
    return [result, mean, scale, *running]


@lowers(aten.native_batch_norm_backward.default, widen=True)
def batch_norm_backward(
    grad: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_var: Value,
    save_mean: Value,
    save_invstd: Value,
    train: bool,
    eps: Scalar,
) -> list[Value]:
    axes = [0, *range(2, x.rank)]
    mean, scale = (save_mean, save_invstd) if train else (running_mean, hlo.rsqrt(running_var + eps))
    mean, scale = _by_channel(x, mean), _by_channel(x, scale)
    of_bias = hlo.sum(grad, axes, keepdim=True)
    of_weight = hlo.sum(grad * (x - mean), axes, keepdim=True) * scale
    if train:  # less what the mean and the variance take back
        count = numel(x.shape[axis] for axis in axes)
        grad = grad - of_bias / count - (x - mean) * (of_weight * scale / count)
    of_input = grad * (scale if weight is None else scale * _by_channel(x, weight))
    return [of_input, hlo.squeeze(of_weight, axes), hlo.squeeze(of_bias, axes)]


def _by_group(vector: torch.Tensor, groups: int) -> torch.Tensor:
    return vector.to(opmath(vector.dtype)).reshape(groups, vector.shape[0] // groups, 1)


@decomposes(aten.native_group_norm.default)
def group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> tuple[torch.Tensor, ...]:
    """PyTorch's decomposition scales before it subtracts the mean, which leaves a constant its rounding."""
    grouped = x.to(opmath(x.dtype)).reshape(batch, groups, channels // groups, pixels)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    scale = torch.rsqrt(variance + eps)
    result = (grouped - mean) * (scale if weight is None else scale * _by_group(weight, groups))
    result = result if bias is None else result + _by_group(bias, groups)
    # As in eager, float32 parameters keep the statistics of a half input in float32.
    dtype = next(t.dtype for t in (weight, bias, x) if t is not None)
    return result.reshape(x.shape).to(x.dtype), *(s.reshape(batch, groups).to(dtype) for s in (mean, scale))


@lowers(aten.native_group_norm_backward.default, widen=True)
def group_norm_backward(
    grad: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    batch: Dim,
    channels: Dim,
    pixels: Dim,
    groups: int,
) -> list[Value]:
    """From the centred input. PyTorch's decomposition subtracts sums, which cancel at a large offset."""
    shape = (batch, groups, channels // groups, pixels)
    mean, scale = (hlo.reshape(statistic.to(x.dtype), (batch, groups, 1, 1)) for statistic in (mean, scale))
    grad, grouped = hlo.reshape(grad, shape), hlo.reshape(x, shape)
    of_bias = hlo.sum(grad, [3], keepdim=True)
    of_weight = hlo.sum(grad * (grouped - mean), [3], keepdim=True) * scale
    factor = scale if weight is None else scale * hlo.reshape(weight.to(x.dtype), (1, *shape[1:3], 1))
    count = shape[2] * pixels
    shift, slope = (hlo.sum(total * factor, [2], keepdim=True) / count for total in (of_bias, of_weight))
    # Centred again, or it would be stored for the second pass.
    of_input = grad * factor - shift - (grouped - mean) * (slope * scale)
    of_parameters = (hlo.reshape(hlo.sum(total, [0]), (channels,)) for total in (of_weight, of_bias))
    return [hlo.reshape(of_input, x.shape), *of_parameters]
