"""The fused kernels of weight norm and of CUDA's recurrent cells, as plain ops.

A cell's workspace is laid out as its kernel's is, so either direction may run in ATen.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torch_disc.lowering.frontend.decompositions import decomposes
from torch_disc.lowering.ir.dtypes import opmath

aten = torch.ops.aten


def _wide(x: Tensor, bias: Tensor | None = None) -> Tensor:
    x = x.to(opmath(x.dtype))
    return x if bias is None else x + bias


@decomposes(aten._thnn_fused_lstm_cell.default)
def lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    parts = (_wide(of_input, input_bias) + _wide(of_hidden, hidden_bias)).chunk(4, 1)
    let_in, keep, new, let_out = gates = [x.tanh() if i == 2 else x.sigmoid() for i, x in enumerate(parts)]
    following = keep * cell + let_in * new
    return tuple(x.to(cell.dtype) for x in (let_out * following.tanh(), following, torch.cat(gates, 1)))


@decomposes(aten._thnn_fused_lstm_cell_backward_impl.default)
def lstm_cell_backward(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    cell: Tensor,
    following: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    of_hidden, of_cell = (_wide(torch.zeros_like(cell) if x is None else x) for x in (of_hidden, of_cell))
    let_in, keep, new, let_out = _wide(workspace).chunk(4, 1)
    squashed = _wide(following).tanh()
    total = of_cell + of_hidden * let_out * (1 - squashed * squashed)
    parts = [
        aten.sigmoid_backward(total * new, let_in),
        aten.sigmoid_backward(total * cell, keep),
        aten.tanh_backward(total * let_in, new),
        aten.sigmoid_backward(of_hidden * squashed, let_out),
    ]
    of_gates = torch.cat(parts, 1).to(cell.dtype)
    return of_gates, (total * keep).to(cell.dtype), of_gates.sum(0) if has_bias else None


@decomposes(aten._thnn_fused_gru_cell.default)
def gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, h = _wide(of_input, input_bias).chunk(3, 1), _wide(of_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    workspace = torch.cat([reset, keep, new, _wide(hidden), h[2]], 1)
    return (new + keep * (hidden - new)).to(hidden.dtype), workspace.to(hidden.dtype)


@decomposes(aten._thnn_fused_gru_cell_backward.default)
def gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, hidden, recalled = _wide(workspace).chunk(5, 1)
    of_new = aten.tanh_backward(grad * (1 - keep), new)
    of_gates = [
        aten.sigmoid_backward(of_new * recalled, reset),
        aten.sigmoid_backward(grad * (hidden - new), keep),
    ]
    both = [torch.cat([*of_gates, last], 1).to(grad.dtype) for last in (of_new, of_new * reset)]
    return *both, (grad * keep).to(grad.dtype), *(x.sum(0) if has_bias else None for x in both)


def _sum_but(x: Tensor, dim: int) -> Tensor:
    others = [axis for axis in range(x.dim()) if axis != dim]
    return x.sum(others, keepdim=True) if others else x


@decomposes(aten._weight_norm_interface.default)
def weight_norm(direction: Tensor, gain: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    """PyTorch's decomposition gives a vector one norm, where the kernel gives each element its own."""
    norms = _sum_but(_wide(direction).square(), dim).sqrt()
    weight = direction * (gain.reshape(norms.shape) / norms)
    return weight.to(direction.dtype), norms.reshape(gain.shape)


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(
    grad: Tensor, direction: Tensor, gain: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    along = _sum_but(_wide(grad) * direction, dim)
    norms = norms.reshape(along.shape)
    of_direction = gain.reshape(along.shape) / norms * (grad - direction * (along / (norms * norms)))
    return of_direction.to(direction.dtype), (along / norms).reshape(gain.shape).to(gain.dtype)
