"""Helpers that tests share."""

import contextlib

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
