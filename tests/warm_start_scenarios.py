"""What the child processes of the warm-start tests do."""

import torch

from support import assert_same, compile_whole, with_gradients


def block(x, weight, bias):
    hidden = torch.nn.functional.layer_norm(x @ weight + bias, weight.shape[1:])
    return hidden.relu() * torch.tensor([0.5, 1.0, 2.0, 4.0])


def run_block(seed, dynamic=False, rows=6):
    """Inference, then training, on weights that depend on `seed`."""
    torch.manual_seed(seed)
    arguments = torch.randn(rows, 8), torch.randn(8, 4), torch.randn(4)
    compiled = compile_whole(block, dynamic=dynamic)
    assert_same(compiled(*arguments), block(*arguments))
    assert_same(with_gradients(compiled, *arguments), with_gradients(block, *arguments), atol=1e-4, rtol=1e-4)


def run_and_save():
    run_block(0)
    return torch.compiler.save_cache_artifacts()[0]
