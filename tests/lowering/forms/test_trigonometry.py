"""The polynomials that large tensors get, against a float64 reference."""

import math

import pytest
import torch

from support import assert_lowered, compile_whole
from torch_disc.lowering.forms.trigonometry import FEWEST_ELEMENTS

EDGES = [0.0, 1e-30, 0.5, 1.0, 2.0, 1e30, math.inf, math.nan]


def assert_within(ulps, function, *arguments):
    got, exact = compile_whole(function)(*arguments), function(*(x.double() for x in arguments))
    for x, y in zip(got, exact, strict=True):
        info = torch.finfo(x.dtype)
        torch.testing.assert_close(x.double(), y, rtol=ulps * info.eps, atol=info.tiny, equal_nan=True)
        assert torch.equal(x.signbit()[y == 0], y.signbit()[y == 0])


def with_both_signs(x):
    return torch.cat([x, -x])


def test_angles_of_every_size():
    anywhere = torch.randint(1 << 23, 255 << 23, (FEWEST_ELEMENTS,), dtype=torch.int32).view(torch.float32)
    near_zeros_and_poles = (torch.arange(5000).double() * math.pi / 2).float()
    x = torch.cat([anywhere, near_zeros_and_poles, torch.rand(5000) * 7, torch.tensor(EDGES)])
    assert_within(1, lambda x: (x.sin(), x.cos(), x.tan()), with_both_signs(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inverse_functions(dtype):
    edges = with_both_signs(torch.tensor(EDGES, dtype=dtype))
    points = torch.randn(FEWEST_ELEMENTS, 2, dtype=dtype)
    y, x = torch.cat([points, points**5, 1 - points**8, torch.cartesian_prod(edges, edges)]).T.contiguous()
    assert_within(3, lambda y, x: (y.atan2(x), y.atan(), y.asin(), y.acos()), y, x)


def test_a_small_operand_beside_a_large_one():
    def angles(x, row):
        return x.atan2(row), row.atan2(x), row.sin() * x.cos()

    assert_lowered(angles, torch.randn(201, 101), torch.randn(101), dynamic=True)
