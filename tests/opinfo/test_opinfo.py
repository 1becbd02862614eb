"""A seeded slice of the OpInfo sweep, and with --exhaustive all of it."""

import random

import pytest
import torch

from opinfo import statuses
from opinfo.judge import judge
from opinfo.sweeps import ENTRIES, SWEEPS

COMPILED_AT_LEAST = 520
# Tracing gradients costs twice as much as the rest, and symbolic sizes five times.
WEIGHTS = dict.fromkeys(SWEEPS, 2) | {"float32": 4, "gradients": 4, "dynamic": 1, "permuted": 0}

# Rules that neither the draw below nor a rule's own test is sure to reach.
_FUNCTIONAL_GRADIENTS = "gelu silu nll_loss layer_norm batch_norm avg_pool2d avg_pool3d pad.replicate"
PINNED = [
    *((name, "float32", 3) for name in ("addcdiv", "cholesky_solve", "fmin", "log2", "median", "take")),
    *((name, "float32", 3) for name in ("nonzero_static", "repeat_interleave", "digamma")),
    *((name, "gradients", 3) for name in ("sigmoid", "cdist", "masked_scatter", "view_as_complex")),
    *((name, "gradients", 1) for name in ("grid_sampler_2d", "grid_sampler_3d", "_upsample_bilinear2d_aa")),
    *((f"nn.functional.{name}", "gradients", 3) for name in _FUNCTIONAL_GRADIENTS.split()),
    ("conj_physical", "complex64", 1),
    ("view_copy", "permuted", 12),
]


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")


def sweeps_of(name):
    return [sweep for sweep in SWEEPS if SWEEPS[sweep].applies_to(ENTRIES[name])]


def drawn_sweep(name):
    sweeps = sweeps_of(name)
    return random.Random(name).choices(sweeps, [WEIGHTS[sweep] for sweep in sweeps])[0]


SLICE = [(name, drawn_sweep(name), 1) for name in ENTRIES if sweeps_of(name)]


@pytest.mark.parametrize(("entry", "sweep", "samples"), SLICE + PINNED)
def test_slice(entry, sweep, samples):
    verdict = judge(entry, sweep, samples)
    assert verdict.problems == []
    if torch.__version__.startswith(statuses.RELEASE):
        assert verdict.status == statuses.pinned(entry, sweep), "if that is meant, change statuses.py"


@pytest.mark.exhaustive
@pytest.mark.timeout(0)
@pytest.mark.parametrize("sweep", SWEEPS)
def test_every_sample(sweep):
    verdicts = [judge(name, sweep) for name in ENTRIES if sweep in sweeps_of(name)]
    assert {verdict.entry: verdict.problems for verdict in verdicts if verdict.problems} == {}
    if sweep == "float32":
        assert sum(verdict.status == "compiled" for verdict in verdicts) >= COMPILED_AT_LEAST
