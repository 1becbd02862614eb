"""Looks for cliffs: small programs that run much slower compiled than in eager."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_disc
from bench import measure, report
from bench.isolation import isolated
from bench.pace_programs import FAMILIES, Program
from bench.suite import Settings, Suite

# Nothing that takes eager this long may be this many times slower.
LONG_SECONDS, LIMIT = 1e-3, 1.5
ROUNDS, CALLS, TURN_SECONDS, PAUSE_SECONDS = 2, 4, 0.1, 0.02

Step = Callable[[], list[torch.Tensor]]


def _step(function: Callable[..., Any], program: Program, device: str) -> Step:
    inputs = [
        x.to(device).detach().requires_grad_(program.trains and x.is_floating_point()) for x in program.inputs
    ]
    if not program.trains:
        return lambda: tree_leaves(function(*inputs))
    trained, cotangent = [x for x in inputs if x.requires_grad], []

    def step() -> list[torch.Tensor]:
        result = function(*inputs)
        if not cotangent:
            cotangent.append(torch.arange(result.numel()).reshape(result.shape).sin().to(result))
        return [result.detach(), *torch.autograd.grad(result, trained, cotangent)]

    return step


def _check(name: str, eager: Step, compiled: Step) -> None:
    """Where eager's two results differ, as random numbers do, only shapes are compared."""
    results = tree_map_only(torch.Tensor, torch.Tensor.cpu, (compiled(), eager(), eager()))
    for got, want, again in zip(*results, strict=True):
        size, tolerance = want.double().norm(), 0.1 if want.dtype.itemsize == 2 else 1e-3
        error, noise = ((x.double() - want.double()).norm() for x in (got, again))
        if got.shape != want.shape or not (noise > tolerance * size or error <= tolerance * size):
            raise AssertionError(f"{name} differs from eager by {error / size:.1e} of its norm")


def compare(program: Program, device: str) -> dict[str, Any]:
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *inputs: program.function(*inputs), backend="disc", dynamic=program.dynamic
    )
    steps = {"eager": _step(program.function, program, device), "disc": _step(compiled, program, device)}
    before = torch_disc.stats()
    _check(program.name, *steps.values())
    after = torch_disc.stats()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            time.sleep(PAUSE_SECONDS)  # the other's idle threads spin for a while
            turn = [measure.seconds(step)]
            while len(turn) <= CALLS and sum(turn) < TURN_SECONDS:
                turn.append(measure.seconds(step))
            times[name] += turn[1:] or turn
    in_aten = {kind: sorted(after[kind] - before[kind]) for kind in ("library_ops", "fallback_ops")}
    return {name: statistics.median(seen) for name, seen in times.items()} | in_aten


def sweep(family: str, device: str) -> report.Results:
    torch.manual_seed(0)
    return {program.name: compare(program, device) for program in FAMILIES[family]()}


def _ratio(row: dict[str, Any]) -> float:
    return row["disc"] / row["eager"]


def _is_cliff(row: dict[str, Any]) -> bool:
    return row["eager"] >= LONG_SECONDS and _ratio(row) > LIMIT


def _report(cases: report.Results) -> Iterator[str]:
    header = [
        "time over eager's",
        "programs",
        "with library calls",
        "with fallbacks",
        "geometric mean",
        "cliffs",
    ]
    yield report.table(
        header,
        [
            [
                family,
                str(len(rows)),
                *(
                    str(sum(bool(row[kind]) for row in rows.values()))
                    for kind in ("library_ops", "fallback_ops")
                ),
                f"{statistics.geometric_mean(map(_ratio, rows.values())):.2f}x",
                str(sum(map(_is_cliff, rows.values()))),
            ]
            for family, rows in cases.items()
        ],
    )
    cliffs = [
        [name, f"{row['eager'] * 1e3:.1f}", f"{row['disc'] * 1e3:.1f}", f"{_ratio(row):.1f}x"]
        for rows in cases.values()
        for name, row in rows.items()
        if _is_cliff(row)
    ]
    if cliffs:
        title = f"cliffs: over {LIMIT}x, where eager takes {LONG_SECONDS * 1e3:.0f} ms or more"
        yield report.table([title, "eager ms", "disc ms", "slower by"], cliffs)


def _run(family: str, settings: Settings) -> report.Results:
    return isolated(sweep, family, settings.device)


SUITE = Suite(tuple(FAMILIES), _run, _report)
