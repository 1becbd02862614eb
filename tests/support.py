"""Helpers that tests share."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torch_disc


def compile_whole(function, *, dynamic=False, **options):
    """Compile so that a graph break, a fallback or a wait for the compiler cannot go unnoticed."""
    options = {"fallback": False, "blocking": True, **options}
    return torch.compile(function, backend="disc", fullgraph=True, dynamic=dynamic, options=options)


class Change:
    """How the counters moved: `change.compiles`, `change.tiers["bucket"]`."""

    def __init__(self):
        self._before = torch_disc.stats()
        self._after = None

    def __getattr__(self, name):
        return (self._after or torch_disc.stats())[name] - self._before[name]


@contextlib.contextmanager
def counting():
    change = Change()
    yield change
    change._after = torch_disc.stats()


def cloned(arguments):
    def clone(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, clone, arguments)


def assert_same(got, want, **tolerances):
    torch.testing.assert_close(got, want, equal_nan=True, **tolerances)


def assert_lowered(function, *arguments, dynamic=False, **tolerances):
    """`function` gives eager's result, from compiled code. `dynamic=True` runs it padded, where it can be."""
    torch._dynamo.reset()
    want = function(*arguments)
    with counting() as change:
        got = compile_whole(function, dynamic=dynamic)(*arguments)
    assert change.executions > 0, "nothing ran in compiled code"
    assert_same(got, want, **tolerances)
    return got


def with_gradients(function, *arguments):
    """The result, and the gradients of the floating arguments under an uneven cotangent."""
    arguments = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in arguments]
    result = function(*arguments)
    result.backward(torch.linspace(0.5, 1.5, result.numel()).reshape(result.shape).to(result))
    return result.detach(), [x.grad for x in arguments if x.requires_grad]


def assert_gradients_lowered(function, *arguments, dynamic=False, **tolerances):
    torch._dynamo.reset()
    want = with_gradients(function, *arguments)
    with counting() as change:
        got = with_gradients(compile_whole(function, dynamic=dynamic), *arguments)
    assert change.executions >= 2, "forward and backward did not both run in compiled code"
    assert_same(got, want, **tolerances)


def assert_padded(function, *arguments, **tolerances):
    """`function` gives eager's result from a bucket's executable. Sizes below 5 are never padded."""
    with counting() as change:
        assert_lowered(function, *arguments, dynamic=True, **tolerances)
    assert change.tiers["bucket"] > 0 and not change.tiers["exact"], "a rule needed static sizes"


def joined(function):
    """Flattens the several results of `function` into one, so that one backward pass covers them all."""
    return lambda *arguments: torch.cat([result.flatten() for result in function(*arguments)])


def assert_same_error(function, good, bad):
    """Compiled code raises eager's exception type on `bad`, changes no input, and still works on `good`."""
    torch._dynamo.reset()
    compiled = compile_whole(function)
    assert_same(compiled(*cloned(good)), function(*cloned(good)))
    with pytest.raises(Exception) as want:
        function(*cloned(bad))
    passed = cloned(bad)
    with pytest.raises(want.type) as got:
        compiled(*passed)
    assert got.type is want.type
    assert_same(passed, bad, rtol=0, atol=0)
    with counting() as change:
        assert_same(compiled(*cloned(good)), function(*cloned(good)))
    assert change.executions > 0, "nothing ran in compiled code"


def poisoned_buffer(spec, shape):
    """Stands in for `dispatch.padded_buffer`, with values that would show in any result they reached."""
    is_inexact = spec.dtype.is_floating_point or spec.dtype.is_complex
    poison = float("nan") if is_inexact else True if spec.dtype == torch.bool else torch.iinfo(spec.dtype).max
    return torch.full(shape, poison, dtype=spec.dtype, device=spec.device)
