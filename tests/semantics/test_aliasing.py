"""Who shares memory with whom, and when a write is seen."""

import math

import pytest
import torch

from support import assert_lowered, assert_same, compile_whole

EXACT = {"rtol": 0, "atol": 0}
LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def assert_same_effects(function, make_arguments, base, calls=2):
    """Results and writes match, for arguments that `make_arguments` derives from one base."""
    compiled, ours, theirs = compile_whole(function), base.clone(), base.clone()
    for _ in range(calls):
        assert_same(compiled(*make_arguments(ours)), function(*make_arguments(theirs)), **LOOSE)
        assert_same(ours, theirs)


def test_read_before_inplace_write_sees_old_value():
    def function(x):
        earlier = x.flip(0) * 3
        x.mul_(2).add_(1)
        return earlier, x.sum()

    assert_same_effects(function, lambda base: [base], torch.randn(64), calls=3)


# The large size is past the one up to which results are copied out of the compiler's buffers.
@pytest.mark.parametrize("size", [64, 40_000])
def test_noop_and_duplicate_outputs_own_their_memory(size):
    def function(x):
        return x * 1, x.clone(), x.cos(), x.cos(), torch.ones(size), torch.tensor([4.0, 9.0]) + 0

    compiled, x = compile_whole(function), torch.randn(size)
    original = x.clone()
    for _ in range(2):
        got, want = compiled(x), function(original)
        for results in (got, want):
            for shift, result in enumerate(results, start=1):
                result += shift
        assert_same(got, want)
        assert_same(x, original, **EXACT)


@pytest.mark.parametrize("width", [8, 8192])
def test_cache_update_reaches_existing_views(width):
    def function(cache, position, row):
        cache.index_copy_(1, position, row)
        return cache.sum(1)

    ours = torch.randn(2, 2, 6, width)
    theirs, address, compiled = ours.clone(), ours.data_ptr(), compile_whole(function)
    our_layer, their_layer = ours[1], theirs[1]
    for position in torch.tensor([[0], [3], [5]]):
        row = torch.randn(2, 1, width)
        assert_same(compiled(our_layer, position, row), function(their_layer, position, row))
    assert ours.data_ptr() == address
    assert our_layer._version > 0
    assert_same(ours, theirs, **EXACT)


def test_reused_input_buffer_leaves_results_alone():
    def function(x):
        return (x @ x.T).tanh() @ x

    batches, buffer = torch.randn(6, 192, 192) / 16, torch.empty(192, 192)
    compiled, results = compile_whole(function), []
    for batch in batches:
        results.append(compiled(buffer.copy_(batch)))
        buffer.fill_(math.nan)
    assert_same(results, list(map(function, batches)), **LOOSE)


def test_arguments_that_alias_each_other():
    def function(x, y):
        x.add_(1)
        return x * y

    for arguments in (
        lambda b: (b, b),
        lambda b: (b[:3], b[1:]),
        lambda b: (b, b.t()),
        lambda b: (b[0], b[:, 0]),
    ):
        torch._dynamo.reset()
        assert_same_effects(function, arguments, torch.randn(4, 4))


@pytest.mark.parametrize("width", [4, 40_000])
def test_swapping_parts_of_an_input(width):
    def function(x):
        first = x[0].clone()
        x[0] = x[1]
        x[1] = first
        x[2:] = x[:2] + x[2:]
        return first

    assert_same_effects(function, lambda base: [base], torch.randn(4, width))


def test_a_write_to_a_gapped_input_leaves_the_gaps_alone():
    assert_same_effects(lambda x: x.mul_(2).sum(), lambda base: [base[1::2, ::3]], torch.randn(6, 9))


def test_returned_views_share_memory_with_their_bases():
    def function(x):
        y = x + 1
        return x[1], y, y.t()[2], y.view(-1)[3:]

    compiled, x = compile_whole(function), torch.zeros(3, 4)
    of_input, y, column, tail = compiled(x)
    of_input += 5
    y += 1
    assert x[1].tolist() == [5] * 4
    assert column.tolist() == [2] * 3 and tail.tolist() == [2] * 9


def test_a_gradient_flows_through_a_write_to_a_view():
    def function(x):
        y = x * 2
        y[:, 1:].t()[0].mul_(x[:, 0])
        return y.square().sum()

    x = torch.randn(3, 4, requires_grad=True)
    assert_same(torch.autograd.grad(compile_whole(function)(x), x), torch.autograd.grad(function(x), x))


def test_results_can_be_resized():
    result = assert_lowered(lambda x: x + 1, torch.zeros(4))
    assert result.resize_(64)[:4].tolist() == [1] * 4
