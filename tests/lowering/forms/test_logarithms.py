"""The polynomial that large float64 tensors get, against NumPy's logarithms."""

import math

import numpy as np
import torch

from support import compile_whole
from torch_disc.lowering.forms.trigonometry import FEWEST_ELEMENTS


def test_every_size_of_argument(lowered):
    anywhere = torch.randint(0x7FF << 52, (FEWEST_ELEMENTS,)).view(torch.float64)
    near_zero = torch.randn(5000, dtype=torch.float64) ** 9
    powers = torch.tensor([2.0**n for n in range(-1074, 1024)] + [1e3, 1e22], dtype=torch.float64)
    edges = torch.tensor([0.0, 5e-324, 1 - 2**-53, math.inf, math.nan], dtype=torch.float64)
    x = torch.cat([anywhere, near_zero, 1 + near_zero, powers, powers * 2**0.5, edges])
    x = torch.cat([x, -x])

    results = compile_whole(lambda x: (x.log(), x.log1p(), x.log2(), x.log10()))(x)
    for got, function in zip(results, (np.log, np.log1p, np.log2, np.log10), strict=True):
        with np.errstate(all="ignore"):  # eager's own log1p is a unit off for subnormals
            want = torch.from_numpy(function(x.numpy()))
        torch.testing.assert_close(got, want, rtol=2 * 2**-52, atol=0, equal_nan=True)
        assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])
    assert "stablehlo.log" not in lowered[0].stablehlo
