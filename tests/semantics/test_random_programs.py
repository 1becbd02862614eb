"""Random programs against eager, and the tools that find and shrink the wrong ones."""

import collections
import contextlib
import json
import os
import sys

import pytest
from kernel_support import HOST
from random_programs import __main__ as command
from random_programs.generator import generate
from random_programs.judge import Verdict
from random_programs.kernels import KINDS
from random_programs.shrinking import shrink
from random_programs.sweep import report, shrunk, sweep
from worker import Worker, WorkerLost


@pytest.mark.timeout(0)  # the worker has its own
@pytest.mark.parametrize(
    ("seeds", "kinds"),
    [(range(30), []), pytest.param(range(30, 5000), KINDS, marks=pytest.mark.exhaustive)],
    ids=["quick", "rest"],
)
def test_random_programs_match_eager(seeds, kinds):
    cases = list(sweep(seeds))
    failures = [(seed, program, verdict) for seed, program, verdict in cases if verdict.status == "failed"]
    assert not failures, "\n".join(report(*failure) for failure in shrunk(failures, seconds=60))
    assert collections.Counter(verdict.status for *_, verdict in cases)["right"] >= 0.95 * len(seeds)
    assert not HOST or {kind for *_, verdict in cases for kind in verdict.kernels}.issuperset(kinds)


def test_a_crash_fails_one_job():
    with contextlib.closing(Worker(os._exit)) as worker:
        for code in (3, 4):
            with pytest.raises(WorkerLost, match=f"ended with code {code}"):
                worker(code)


def test_a_sweep_resumes_and_counts_kernels(tmp_path, monkeypatch, capsys):
    tried, path = [], tmp_path / "verdicts.jsonl"

    def pretend(seeds, processes, device):
        for seed in seeds:
            tried.append(seed)
            yield seed, None, Verdict("failed" if tried == [0, 1] else "right", "", ("RowReduction",))

    monkeypatch.setattr(command, "sweep", pretend)
    for seeds, status in (("0-2", 1), ("0-3", 0)):
        monkeypatch.setattr(sys, "argv", ["random_programs", seeds, "--results", str(path)])
        assert command.main() == status
    assert tried == [0, 1, 2, 1, 3] == [json.loads(line)["seed"] for line in path.read_text().splitlines()]
    assert {"4 RowReduction", "0 Scatter", "4 right"} <= set(
        map(str.strip, capsys.readouterr().out.splitlines())
    )


def test_shrinking_leaves_what_matters():
    def fails(program):
        return ".sum(" in program.source

    large = next(p for p in map(generate, range(1000)) if fails(p) and len(p.statements) > 4)
    small = shrink(large, fails)
    assert len(small.statements) == 1 and max(small.inputs[0].shape) <= 2


def test_shrinking_stops_when_its_time_is_spent():
    failure = 0, generate(0), Verdict("failed", "Wrong.")
    assert list(shrunk([failure], seconds=0)) == [failure]
