"""Floats are not real numbers: each of these programs would change under a rewrite that XLA knows."""

import math

import pytest
import torch

from support import assert_lowered

EXACT = {"rtol": 0, "atol": 0}
MAGIC = 12582912.0  # adding it rounds a float32 to a whole number


def test_division_is_not_multiplication_by_the_reciprocal():
    def divide(x, row):
        whole = torch.arange(1, 200) * 41.0
        return (
            x / 41,
            x / torch.tensor(41.0),
            x / torch.full_like(x, 41),
            x / row,
            x / (row.expand_as(x) + 1),
            x / x.amax(1, keepdim=True),
            x / 3 / 7,
            x / (x.flip(0) / row),
            7 / (x / row),
            whole / 41,
            torch.full((4,), 41.0) / 41,
            torch.full_like(x, 41) / row,
            torch.addcdiv(torch.zeros_like(x), x, row),
            x.round(decimals=2),
        )

    assert_lowered(divide, torch.randn(64, 33), torch.full((33,), 41.0), **EXACT)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_mean_of_equal_numbers_is_that_number(dynamic):
    assert_lowered(lambda x: (x.mean(1), x.var(1)), torch.ones(6, 41), dynamic=dynamic, **EXACT)


def test_constants_are_not_gathered():
    def gather(x, y):
        magic = torch.tensor(2.0) ** 22 * 3
        return (
            (x + MAGIC) - MAGIC,
            (MAGIC - x) - MAGIC,
            (x + MAGIC).T.reshape(-1) + -MAGIC,
            (x + magic) - magic,
            (x + torch.ones_like(x) * MAGIC) - MAGIC,
            x * 1e38 * 1e-37,
            (x * 1e-30) * (y * 1e30),
            x * 0.1 * y[0, 0],
            (x + y) - y,
            y - (y - x),
        )

    assert_lowered(gather, torch.randn(8, 40) * 9, torch.randn(8, 40) * 1e7, **EXACT)


def test_overflow_and_nan_survive():
    def overflow(x):
        return (
            x.exp().log(),
            x.exp().log2(),
            x.exp() * (-x).exp(),
            x.exp() / (x + 1).exp(),
            x / x.exp(),
            x.exp() ** 0.1,
            (x * x).sqrt(),
            (x**2) ** 0.5,
            x.sqrt() * x.sqrt(),
            x.abs().rsqrt() ** 2,
            x.pow(x).log(),
            x * 0,
            x - x,
            x / x,
            x * (x < 1),
            (x < 1).float()[None] * x,
        )

    assert_lowered(overflow, torch.tensor([200, -200, 1e30, -2.5, 0, 2.3, math.inf, math.nan]).repeat(8))


def test_the_sign_of_zero():
    def signs(x):
        results = x + 0.0, 0.0 + x, x - 0.0, 0.0 - x, -x, x * 1, x.abs(), x.trunc(), x.round(), x // 3, x % -1
        return [result.signbit() for result in (*results, torch.zeros_like(x) + x)]

    assert_lowered(signs, torch.tensor([0.0, -0.0, -0.3, 0.3]))


def test_a_product_is_rounded_before_it_is_subtracted():
    def cancel(x, y):
        scaled = x * 0.3
        return x * y - y * x, (scaled - scaled.amax(1, keepdim=True)).exp(), scaled.softmax(1)

    assert_lowered(cancel, torch.randn(16, 40) * 1e12, torch.randn(16, 40), **EXACT)


def test_the_extreme_of_a_fused_expression_equals_one_of_its_elements():
    def hits(x, y):
        z = x * y + x
        return (z == z.amax(1, keepdim=True)).any(1)

    assert_lowered(hits, torch.randn(64, 40), torch.randn(64, 40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arctangent_of_long_vectors(dtype):
    assert_lowered(lambda x: (x.atan(), x.atan2(torch.ones_like(x))), torch.randn(32, 32, dtype=dtype))
