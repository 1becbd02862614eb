"""Linear layers alone, as a share of the processor's multiply-add peak."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import nn

from bench import report, speed, workloads
from bench.isolation import isolated
from bench.suite import Settings, Suite

WIDTHS = ((384, 1536), (768, 3072), (2048, 5632))
ROWS = (1, 32, 128, 1024)
WEIGHTS = 1 << 24  # in each case, so that they overflow the caches, as a model's do

_SIZES = {f"{rows}x{narrow}x{wide}": (rows, narrow, wide) for narrow, wide in WIDTHS for rows in ROWS}


def layers(rows: int, narrow: int, wide: int) -> workloads.Inference:
    """Pairs of layers, up to the wide size and down again."""
    pairs = -(-WEIGHTS // (2 * narrow * wide))
    model = nn.Sequential(*(nn.Linear(*sizes) for sizes in [(narrow, wide), (wide, narrow)] * pairs))
    for layer in model:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")  # or the input would fade away
    return workloads.Inference(model.eval(), (torch.randn(rows, narrow),))


def _run(case: str, settings: Settings) -> report.Results:
    return isolated(speed.compare, f"linear-{case}", functools.partial(layers, *_SIZES[case]), settings)


def _report(cases: report.Results) -> Iterator[str]:
    names = speed.contenders_in(cases)
    rows = [
        [
            case,
            *(f"{row[name]['share_of_peak']:.0%}" if speed.ran(row, name) else "" for name in names),
            speed.times(speed.speedup(row, "disc", speed.PEERS)),
        ]
        for case, row in cases.items()
    ]
    yield report.table(
        ["share of the peak, rows x narrow x wide", *names, "disc over the fastest peer"], rows
    )
    yield from speed.peak(cases)
    yield from speed.failures(cases)


SUITE = Suite(tuple(_SIZES), _run, _report, concurrent=True)
