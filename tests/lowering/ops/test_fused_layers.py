"""CUDA's kernels for recurrent cells and weight norm. Compiled code can run them on the CPU."""

import pytest
import torch

from support import assert_same, compile_whole, counting, joined, with_gradients
from torch_disc.lowering.ops import fused_layers

aten = torch.ops.aten


def assert_like(fused, reference, *operands):
    with counting() as change:
        got = with_gradients(compile_whole(fused), *operands)
    assert change.executions == 2
    assert_same(got, with_gradients(reference, *operands), rtol=1e-4, atol=1e-5)


def test_lstm_cell():
    def fused(x, hidden, cell, of_input, of_hidden, *bias):
        return aten._thnn_fused_lstm_cell(x @ of_input.T, hidden @ of_hidden.T, cell, *bias)[:2]

    def reference(x, hidden, cell, *weights):
        return torch.lstm_cell(x, (hidden, cell), *weights)

    operands = *torch.randn(3, 2, 5), *torch.randn(2, 20, 5), *torch.randn(2, 20)
    assert_like(joined(fused), joined(reference), *operands)


@pytest.mark.parametrize("biases", [0, 2])
def test_gru_cell(biases):
    """PyTorch can trace this kernel only on a GPU, so its rewrites are called by hand."""

    def both_ways(grad, x, hidden, of_input, of_hidden, *bias):
        result, workspace = fused_layers.gru_cell(x @ of_input.T, hidden @ of_hidden.T, hidden, *bias)
        first, second, direct, *of_bias = fused_layers.gru_cell_backward(grad, workspace, biases > 0)
        gradients = [first @ of_input, second @ of_hidden + direct, first.T @ x, second.T @ hidden]
        return result, gradients + of_bias[: len(bias)]

    operands = *torch.randn(2, 2, 5), *torch.randn(2, 15, 5), *torch.randn(biases, 15)
    got = compile_whole(both_ways)(torch.linspace(0.5, 1.5, 10).reshape(2, 5), *operands)
    assert_same(got, with_gradients(torch.gru_cell, *operands), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "gain", "dim"), [((4, 3, 2), (4, 1, 1), 0), ((4, 3), (1, 3), 1), ((4,), (4,), 0)]
)
def test_weight_norm(shape, gain, dim):
    def normed(direction, gain):
        return torch._weight_norm(direction, gain, dim)

    assert_like(normed, normed, torch.randn(shape), torch.randn(gain))
