"""The choices that are made for speed, and that they change no result."""

import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, compile_whole
from torch_disc.runtime.compilers.xla import XlaCompiler


def residual_block(x, first, second):
    hidden = F.conv2d(x, first, padding=1).relu()
    return (x + F.conv2d(hidden, second)).relu()


def test_activations_are_saved_channels_last():
    operands = torch.randn(2, 4, 6, 5), torch.randn(8, 4, 3, 3), torch.randn(4, 8, 1, 1)
    assert_gradients_lowered(residual_block, *operands, rtol=1e-4, atol=1e-4)
    result = compile_whole(residual_block)(*(x.requires_grad_() for x in operands))
    [hidden] = [x for x in result.grad_fn.saved_tensors if x.shape == (2, 8, 6, 5)]
    assert hidden.is_contiguous(memory_format=torch.channels_last) and result.is_contiguous()


def test_a_backward_holds_few_layers_gradients_at_once(monkeypatch):
    def network(x, *weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    held, load = [], XlaCompiler.load
    monkeypatch.setattr(XlaCompiler, "load", lambda *a: held.append(load(*a)) or held[-1])
    x = torch.randn(2048, 32)
    assert_gradients_lowered(network, x, *torch.randn(16, 32, 32) / 6, rtol=1e-4, atol=1e-3)
    assert held[-1].temporary_bytes() < 5 * x.nbytes
