"""Arithmetic on numbers that change is Python's own."""

import math

import pytest
import torch

from support import assert_same, compile_whole, counting

FORMULAS = {
    "capped power": lambda n: min(2**n, 1000),
    "congruence": lambda n: (n * 6364136223846793005 + 1) % 1000,
    "wide modulus": lambda n: (n * 12345 + 1) % 2**64,
    "bits": lambda n: (n * 7 & 5) + (n | 1),
    "share": lambda n: n / 7 % 0.25,
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_integers_do_not_wrap(formula):
    def function(x, n):
        return x.sin() * formula(n) + x.cos().clamp(max=formula(n + 1))

    compiled, x = compile_whole(function, dynamic=True), torch.randn(3, dtype=torch.float64)
    with counting() as change:
        for n in (3, 20, 63, 64, 70):
            assert_same(compiled(x, n), function(x, n))
    assert change.executions == 5 and not change.fallback_ops


def test_formulas_keep_their_kind():
    def function(ids, n):
        places = torch.arange(size := ids.shape[0])
        return (
            ids % (n | 1),
            ids ^ (n * 2**50 + 1 & 2**62 - 1),
            places < math.sqrt(size),
            places < size / 4 % 3.0,
        )

    compiled = compile_whole(function, dynamic=True)
    for size, n in ((10, 7), (11, 100)):
        ids = torch.arange(size) + 2**40
        assert_same(compiled(ids, n), function(ids, n), rtol=0, atol=0)


def test_a_place_does_not_wrap():
    def function(x, n):
        place = (n * 6364136223846793005 + 1) % 7
        return x[place] * 2, x.roll(place, 0)

    compiled, x = compile_whole(function, dynamic=True), torch.randn(9, 3)
    for n in (2, 3, 12345):
        assert_same(compiled(x, n), function(x, n))


def test_a_division_by_zero_raises():
    compiled, x = compile_whole(lambda x, n: x * (100 // (n - 3)), dynamic=True), torch.ones(3)
    assert_same(compiled(x, 5), x * 50)
    with pytest.raises(ZeroDivisionError):
        compiled(x, 3)


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_number_that_is_read_from_a_result():
    def function(x):
        return x * ((x.sum().long().item() * 2**62) % 1000)

    x = torch.ones(7)
    assert_same(compile_whole(function)(x), function(x))
