import dataclasses
import math

import pytest
import torch

from support import assert_lowered, counting
from torch_disc.runtime.accelerators import Accelerator

EXACT = {"rtol": 0, "atol": 0}


@pytest.fixture(params=["one by one", "by doubling"])
def form(request, monkeypatch):
    """Compilers without cheap loops get the parallel form."""
    if request.param == "by doubling":
        usual = Accelerator.capabilities

        def capabilities(*args):
            return dataclasses.replace(usual(*args), traits=usual(*args).traits - {"cheap_loops"})

        monkeypatch.setattr(Accelerator, "capabilities", capabilities)


@pytest.mark.parametrize("dynamic", [False, True])
def test_scans_along_each_axis(form, dynamic):
    def scans(x):
        return [
            (x.cumsum(d), x.cumprod(d), x.logcumsumexp(d), *x.cummax(d), *x.cummin(d), (x > 0).cumsum(d))
            for d in (0, -1)
        ]

    x = torch.randint(-2, 3, (7, 19)).float()
    x[2, 11], x[2, 13], x[4, 0], x[4, 1], x[5, 5] = math.nan, math.nan, -math.inf, -math.inf, math.inf
    with counting() as change:
        assert_lowered(scans, x, dynamic=dynamic)
    assert set(change.tiers) == {"bucket" if dynamic else "exact"}


def test_float32_accumulates_in_float64(form):
    assert_lowered(lambda x: x.cumsum(0), torch.rand(20_000), **EXACT)
    assert_lowered(lambda x: x.cumprod(0), torch.tensor([1e30, 1e30, 1e-30, 0]), **EXACT)
