"""PyTorch traces a write through `unfold` as if it zeroed what lies in no window."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_disc
from support import assert_lowered, assert_same, compile_whole, counting

WRITES = [
    "w.fill_(2)", "w[..., 0] = 2", "w += 1", "w.mT[1:].mul_(3)", "w.unbind(1)[0].zero_()",
    "torch.neg_(w)", "torch.nn.functional.relu(w, inplace=True)", "torch._foreach_add_([w], 1)",
    "w.copy_(x[0, 0])", "torch.nn.functional.hardtanh(w, 0, 1, True)",
]  # fmt: skip


def writing(statement, size, step):
    source = f"def write(x):\n h = x * 2\n w = h.unfold(1, {size}, {step})\n {statement}\n return h"
    exec(source, names := {"torch": torch})
    return names["write"]


@pytest.mark.parametrize(("size", "step", "dynamic"), [(2, 2, False), (2, 3, True)])
@pytest.mark.parametrize("statement", WRITES)
def test_elements_outside_the_windows_are_kept(statement, size, step, dynamic):
    write, x = writing(statement, size, step), torch.randn(3, 7)
    with counting() as change:
        assert_same(torch.compile(write, backend="disc", dynamic=dynamic)(x), write(x))
    assert "unfold" in "".join(change.diverted_calls)


def test_a_write_inside_a_checkpoint():
    write, x = writing("w.mul_(3)", 2, 3), torch.randn(3, 7, requires_grad=True)
    compiled = torch.compile(lambda x: checkpoint(write, x, use_reentrant=False), backend="disc")
    assert_same(compiled(x), write(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_windows_that_cover_everything_are_compiled(dynamic):
    assert_lowered(writing("w[..., 0] = 2", 2, 2), torch.randn(3, 8), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_windows_that_are_only_read_are_compiled(dynamic):
    def patches(x):
        h = (x * 2).relu_()
        windows = h.unfold(1, 2, 2)
        masks = (h > 1).unfold(1, 3, 1)
        x.new_empty(windows.shape).copy_(windows)
        return (
            windows.reshape(windows.shape[0], -1).clone().add_(1),
            windows.float()[1:].sum(-1),
            masks & masks,
        )

    assert_lowered(patches, torch.randn(3, 7), dynamic=dynamic)


def test_code_that_cannot_fall_back_refuses(tmp_path):
    write, x = writing("w[..., 0] = 2", 2, 2), torch.randn(3, 7)
    with pytest.raises(torch_disc.UnsupportedError, match="unfold"):
        compile_whole(write)(x)
    with pytest.raises(torch_disc.UnsupportedError, match="unfold"):
        torch_disc.export(write, (x,), tmp_path / "write.disc")
