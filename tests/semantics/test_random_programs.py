"""Random programs against eager, and the tools that find and shrink the wrong ones."""

import collections
import contextlib
import os

import pytest
import torch
from random_programs.generator import generate
from random_programs.judge import compare
from random_programs.observing import observe
from random_programs.program import Call, Input, Program, Statement
from random_programs.shrinking import shrink
from random_programs.sweep import sweep
from worker import Worker, WorkerLost


@pytest.mark.timeout(0)  # the worker has its own
@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 5000), marks=pytest.mark.exhaustive)], ids=["quick", "rest"]
)
def test_random_programs_match_eager(seeds):
    verdicts = dict(sweep(seeds))
    failures = [
        f"Seed {seed}: {problem}" for seed, (status, problem) in verdicts.items() if status == "failed"
    ]
    assert not failures, "\n\n".join(failures)
    assert collections.Counter(status for status, _ in verdicts.values())["right"] >= 0.95 * len(seeds)


def test_a_crash_fails_one_job():
    with contextlib.closing(Worker(os._exit)) as worker:
        for code in (3, 4):
            with pytest.raises(WorkerLost, match=f"ended with code {code}"):
                worker(code)


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 1e-4), (torch.float16, 0.2)]
)
@pytest.mark.parametrize("name", ["result 0", "gradient of a0"])
def test_one_wrong_element_is_seen(dtype, error, name):
    program = Program(
        (Input("a0", (40, 50), dtype, trained=True),), (Statement("v0 = a0.sin()", False),), ("v0",)
    )
    got, want = (observe(program, program.function(), Call()) for _ in range(2))
    got.tensors[name][3, 4] += error
    with pytest.raises(AssertionError, match=name):
        compare(got, want, program, Call())


def test_shrinking_leaves_what_matters():
    def fails(program):
        return ".sum(" in program.source

    large = next(p for p in map(generate, range(1000)) if fails(p) and len(p.statements) > 4)
    small = shrink(large, fails)
    assert len(small.statements) == 1 and max(small.inputs[0].shape) <= 2
