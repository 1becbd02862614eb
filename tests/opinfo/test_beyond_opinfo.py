"""Rules that no OpInfo entry reaches."""

import pytest
import torch

from support import assert_gradients_lowered, assert_lowered, assert_same, compile_whole
from torch_disc.lowering.frontend import decompositions

aten = torch.ops.aten


@pytest.mark.skipif(not hasattr(aten, "_upsample_lanczos2d_aa"), reason="this torch has no Lanczos filter")
def test_lanczos_resizing():
    def resize(x):
        return aten._upsample_lanczos2d_aa(x, [4, 13], False)

    assert_gradients_lowered(resize, torch.randn(1, 2, 9, 7))


def test_primitive_broadcast(monkeypatch):
    # Only a decomposition can emit it: functionalization refuses it in a user's program.
    monkeypatch.setitem(decompositions._OWN, aten.expand.default, torch._refs.expand)
    assert_lowered(lambda x: x.expand(2, 3, 4) + 1, torch.randn(3, 1))


def test_nested_region():
    region = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    assert_lowered(lambda x: region(region(x)), torch.randn(4))


def test_a_check_on_a_number_inside_a_branch():
    def checked(x, n):
        def scale(x):
            count = n.sum().item()
            torch._check(count > 0)
            return x * count

        return torch.cond(x.sum() > 0, scale, lambda x: -x, (x,))

    compiled, x = compile_whole(checked), torch.ones(3)
    assert_same(compiled(x, torch.tensor([1, 1])), x * 2)
    with pytest.raises(RuntimeError, match="assert"):
        compiled(x, torch.tensor([1, -3]))
