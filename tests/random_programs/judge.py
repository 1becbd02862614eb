"""Compiles a program and compares it with eager. This runs in a worker."""

import functools
import warnings
from typing import NamedTuple

import pytest
import torch

import torch_disc
from random_programs.generator import generate
from random_programs.observing import REFUSALS, observe, precise_run, shaken_runs
from support import compile_whole
from torch_disc.planning.mutation import in_place, overwrites
from torch_disc.runtime import dispatch

MARGIN = 8  # over the largest change that shaking made
KIND_OF_PROBLEM = 24  # characters, which name the exception and what was compared


class Verdict(NamedTuple):
    status: str  # "right", "failed", "excused" if PyTorch's own tracing fails alike, or "invalid"
    problem: str = ""


def serve(job):
    """A seed gets its program, and a program its verdict."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", torch_disc.DiscWarning)
        return generate(job) if isinstance(job, int) else judge(job)


def judge(program):
    try:
        wanted = {call: observe(program, program.function(), call) for call in program.calls}
    except REFUSALS as error:
        return Verdict("invalid", str(error))
    options = {"fallback": bool(program.in_aten), "force_fallback": program.in_aten}
    with pytest.MonkeyPatch.context() as patch:
        if program.as_large:
            patch.setattr(in_place, "MIN_BYTES", 0)
            patch.setattr(overwrites, "MIN_BYTES", 0)
            patch.setattr(dispatch, "RESIZABLE_BYTES", 0)
        problem = _problem(program, wanted, functools.partial(compile_whole, **options))
        if problem and "writes through an `unfold`" in problem:  # docs/differences.md: PyTorch runs it
            problem = _problem(program, wanted, functools.partial(compile_whole, fallback=True))
    if not problem:
        return Verdict("right" if wanted else "invalid")
    traced = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    is_shared = (_problem(program, wanted, traced) or "")[:KIND_OF_PROBLEM] == problem[:KIND_OF_PROBLEM]
    predicted = functools.partial(torch.compile, backend=_with_traced_strides, fullgraph=True)
    is_shared = is_shared or ("strides are" in problem and _problem(program, wanted, predicted) == problem)
    return Verdict("excused" if is_shared else "failed", problem)


def _with_traced_strides(module, _):
    """Eager, with results laid out as PyTorch's fake kernels predict."""
    examples = [node.meta["example_value"] for node in module.graph.output_node().args[0]]
    traced = [tuple(map(int, x.stride())) if isinstance(x, torch.Tensor) else None for x in examples]

    def laid_out(y, strides):
        is_same = strides is None or y.stride() == strides
        return y if is_same else y.new_empty_strided(y.shape, strides).copy_(y)

    return lambda *inputs: list(map(laid_out, module(*inputs), traced))


def _problem(program, wanted, compile):
    torch._dynamo.reset()
    try:
        compiled = compile(program.function(), dynamic=program.dynamic)
        for call, want in wanted.items():
            compare(observe(program, compiled, call), want, program, call)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
    return None


def compare(got, want, program, call):
    assert got.tensors.keys() == want.tensors.keys(), f"got {list(got.tensors)}"
    shaken, precise = (
        functools.cache(functools.partial(run, program, call)) for run in (shaken_runs, precise_run)
    )
    for name, y in want.tensors.items():
        x, atol = got.tensors[name], 0
        if y.is_floating_point() and x.shape == y.shape and not torch.equal(x, y):
            moved = max((run.tensors[name].double() - y).abs().nan_to_num(0).max() for run in shaken())
            atol = float(moved) * MARGIN
            if moved or name.startswith("gradient"):  # a fused op may cancel terms of about 1
                atol += MARGIN * torch.finfo(y.dtype).eps
            if (x - y).abs().nan_to_num(
                0
            ).max() > atol and precise():  # eager's own sums can be the worse ones
                exact = precise().tensors[name].to(y.dtype)
                y = exact if (x - exact).abs().max() <= atol else y
        torch.testing.assert_close(x, y, rtol=0, atol=atol, equal_nan=True, msg=f"{name}: {{}}".format)
    assert got.aliases == want.aliases, f"aliases are {got.aliases}, not {want.aliases}"
    if "batch_norm" not in program.source:  # docs/differences.md: tracing mispredicts its strides
        assert got.strides == want.strides, f"strides are {got.strides}, not {want.strides}"
