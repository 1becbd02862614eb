"""The choices that are made for speed, and that they change no result."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_same, cloned, compile_whole, counting, swap_trait
from torch_disc.planning import partition
from torch_disc.planning.mutation import updates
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


@pytest.fixture
def small_pieces(monkeypatch):
    swap_trait(monkeypatch, "overwrites_inputs", "updates_in_pieces")
    monkeypatch.setattr(updates, "PIECE_BYTES", 1024)
    monkeypatch.setattr(partition, "PIECE_BYTES", 1024)


@pytest.mark.usefixtures("small_pieces")
def test_an_optimizer_steps_in_pieces():
    def trained(compile):
        torch.manual_seed(0)
        weights = [torch.randn(shape, requires_grad=True) for shape in ((41, 5), (14, 5), (3,))]
        optimizer = torch.optim.AdamW(weights, lr=0.1)
        step = compile(lambda: optimizer.step())
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights, list(optimizer.state.values())

    with counting() as change:
        got = trained(lambda step: torch.compile(step, backend="disc", options={"fallback": False}))
    assert_same(got, trained(lambda step: step))
    assert change.executions >= 4


@pytest.mark.usefixtures("small_pieces")
def test_a_piece_is_written_only_after_its_last_reader():
    def rotate(a, b, c, rate):
        old = a.clone()
        rate.mul_(2)
        a.add_(b * rate)
        b.copy_(c)
        c.sub_(old)

    want = [*(torch.randn(50, 6) for _ in range(3)), torch.tensor(0.3)]
    got = cloned(want)
    rotate(*want)
    with counting() as change:
        compile_whole(rotate)(*got)
    assert_same(got, want)
    assert change.executions > 1
