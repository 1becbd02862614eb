import random

import pytest
import torch
from kernel_support import HOST, assert_kernels, each_processor, needs_kernels, with_specials

pytestmark = needs_kernels


def normalized(x, mean, scale):
    y = (x - mean) * scale
    return y.tanh(), y > 1, y.relu().to(x.dtype) * 2


@each_processor
@pytest.mark.parametrize("has_channels", [False, True])
def test_several_results_take_one_pass(processor, has_channels):
    rng = random.Random(f"{processor.name} {has_channels}")
    columns = 16 * rng.randint(1, 9) if has_channels else rng.randint(1, 99)
    x = with_specials(torch.randn((1 << 17) // columns + rng.randint(1, 99), columns), rng)
    statistics = torch.randn((2, columns) if has_channels else (2,))
    program = assert_kernels(processor, normalized, x, *statistics, calls=["Elementwise"])
    assert "stablehlo.multiply" not in program.stablehlo


def test_slices_are_read_where_they_lie():
    def chain(x):
        return (x[0].log() + x[1].sqrt()).exp() * x[2].erf()

    program = assert_kernels(HOST, chain, torch.rand(3, 140_001) + 0.1, calls=["Elementwise"])
    assert "stablehlo.slice" not in program.stablehlo


@pytest.mark.parametrize(
    "function",
    [lambda x: torch.cat([x * x + 1, x]), lambda x: x * x + x.flip(0)],
    ids=["concatenation", "reversal"],
)
def test_what_xla_can_fuse_further_is_left_to_it(function):
    assert_kernels(HOST, function, torch.randn(400, 400), calls=[])
