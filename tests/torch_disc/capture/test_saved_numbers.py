"""A Python number that changes between calls reaches the backward exactly."""

import math

import pytest
import torch

from support import assert_same, compile_whole, counting, with_gradients

FORMULAS = {
    "1 - s": lambda s, t: 1 - s,
    "3 s + 1": lambda s, t: 3 * s + 1,
    "1 / s": lambda s, t: 1 / s,
    "min": lambda s, t: min(s, 0.5),
    "sqrt": lambda s, t: math.sqrt(s),
    "two floats": lambda s, t: s * t - t,
    "absorbed": lambda s, t: s * 1e-20 + 1,
    "rounded": lambda s, t: int(s * 10) // 2,
    "quotient": lambda s, t: int(s / 0.1),
    "rounded twice": lambda s, t: math.floor(s * 10 - 7),
    "remainder": lambda s, t: s % 1e9 + -s % 0.25,
}


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_a_function_of_changing_floats(formula):
    def function(x, s, t):
        return x.sin() * formula(s, t)

    compiled, x = compile_whole(function, dynamic=True), torch.randn(4, 3, dtype=torch.float64)
    with counting() as change:
        for s in (0.1, 0.25, 0.7):
            got = with_gradients(lambda x: compiled(x, s, s + 2), x)  # noqa: B023
            assert_same(got, with_gradients(lambda x: function(x, s, s + 2), x), rtol=1e-14, atol=0)  # noqa: B023
    assert change.executions == 6


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_numbers_that_are_read_from_tensors():
    def function(x, n, s):
        return x.sin() * (n.item() // 2) + x.cos() * (1 - s.item())

    compiled, x = compile_whole(function), torch.randn(3)
    for numbers in [(torch.tensor(n), torch.tensor(n / 8)) for n in (5, 8)]:
        got = with_gradients(lambda x: compiled(x, *numbers), x)  # noqa: B023
        assert_same(got, with_gradients(lambda x: function(x, *numbers), x))  # noqa: B023


def test_a_float_attribute_under_dynamic_shapes():
    class Block(torch.nn.Linear):
        def forward(self, x):
            return x + super().forward(x) * (1 - self.rate)

    model, x = Block(3, 3), torch.randn(4, 3)
    model.rate = 0.2
    assert_same(with_gradients(compile_whole(model, dynamic=True), x), with_gradients(model, x))
