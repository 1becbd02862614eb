"""The sweep is worth something only if it notices faults."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opinfo import __main__ as command
from opinfo.judge import Verdict, judge
from torch_disc.lowering import hlo
from torch_disc.lowering.registry import rules

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")


@pytest.mark.parametrize(
    ("entry", "sweep", "op", "wrong"),
    [
        ("sin", "float32", aten.sin.default, lambda x: hlo.sin(x) + 1e-4),
        ("sin", "bfloat16", aten.sin.default, lambda x: hlo.sin(x) * 1.05),
        ("sin", "gradients", aten.cos.default, hlo.sin),
        ("abs", "edges", aten.abs.default, lambda x: hlo.where(x > 0, x, hlo.where(x < 0, -x, 0))),
        ("sin", "float32", aten.sin.default, lambda x: 1 / 0),
    ],
    ids=["value", "half precision", "gradient", "NaN", "crash"],
)
def test_a_wrong_rule_fails(monkeypatch, entry, sweep, op, wrong):
    monkeypatch.setitem(rules(), op, dataclasses.replace(rules()[op], function=wrong))
    assert judge(entry, sweep, 1).status == "failed"


def test_a_missing_rule_is_a_fallback(monkeypatch):
    monkeypatch.delitem(rules(), aten.sin.default)
    verdict = judge("sin", "float32", 1)
    assert (verdict.status, verdict.fallback_ops) == ("fallback", ["aten.sin"])


@pytest.mark.parametrize(
    ("limit", "compared", "asked", "due"),
    [(2, 2, 2, False), (2, 2, 5, True), (2, 2, None, True), (5, 3, None, False), (None, 9, 20, False)],
)
def test_resuming_repeats_only_what_would_go_deeper(limit, compared, asked, due):
    verdict = Verdict("sin", "float32", limit, "compiled", compared)
    assert command.is_due(verdict, argparse.Namespace(rerun=None, samples=asked)) == due


CRASH_ON_COS = """
import os, sys
from opinfo import __main__ as command
judge = command.judge
command.judge = lambda entry, *rest: os._exit(9) if entry == "cos" else judge(entry, *rest)
sys.exit(command.main())
"""


def test_the_command_survives_a_crashing_entry(tmp_path):
    results, tests = tmp_path / "results.jsonl", Path(__file__).parents[1]
    options = ["cos", "sin", "--sweep", "float32", "--samples", "1", "--results", str(results)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tests.parent), str(tests)])}
    run = subprocess.run([sys.executable, "-c", CRASH_ON_COS, *options], env=environment, capture_output=True)
    assert run.returncode == 1, run.stderr
    statuses = {v["entry"]: v["status"] for v in map(json.loads, results.read_text().splitlines())}
    assert statuses == {"cos": "failed", "sin": "compiled"}
