"""The forms that rules choose for large tensors, which OpInfo's samples are too small to reach."""

import math

import pytest
import torch
from torch.nn import functional as F

from support import assert_gradients_lowered, assert_lowered, assert_same_error, compile_whole, joined
from torch_disc.lowering.ops import distances
from torch_disc.runtime.compilers.xla import XlaCompiler

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_the_first_extreme_wins(dtype, dynamic):
    x = torch.randint(-40, 40, (37, 523)).to(dtype)
    x[3], x[5, 100:] = (-math.inf, math.nan) if dtype.is_floating_point else (torch.iinfo(dtype).min, 40)
    assert_lowered(
        lambda x: (x.max(1), x.min(0, True), (x * 3 + 1).T.argmax(0), x.argmin()), x, dynamic=dynamic
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape", "axes"),
    [
        (torch.float32, (30, 3, 29, 27), (0, 2, 3)),
        (torch.float32, (9, 2, 45, 50), (0, 2, 3)),
        (torch.float64, (30, 29, 5, 12), (0, 1, 2, 3)),
        (torch.complex64, (30, 29, 27, 2), (0, 1, 2)),
    ],
)
def test_a_sum_over_many_short_axes_keeps_its_digits(dtype, shape, axes, dynamic):
    """Equal terms round the same way each time, so one long chain of additions drifts."""
    x = torch.full(shape, 0.7, dtype=dtype)
    assert_lowered(lambda x: x.sum(axes), x, dynamic=dynamic, rtol=12 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_expanded_index_moves_whole_slices(dynamic):
    def move(x, source, index):
        spread = index[None, :, None].expand_as(source)
        reduced = x.scatter_reduce(1, spread, source, "mean", include_self=False)
        return x.gather(1, spread), x.gather(1, spread[:1, :, 2:]), x.scatter_add(1, spread, source), reduced

    x, source, index = torch.randn(2, 6, 7), torch.randn(2, 9, 7), torch.randint(6, (9,))
    assert_gradients_lowered(joined(move), x, source, index, dynamic=dynamic)
    if not dynamic:
        assert_same_error(move, (x, source, index), (x, source, index + 6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_writes_along_the_last_axis(dynamic):
    def write(x, source, index):
        return x.index_add(2, index, source), x.scatter_add(2, index.expand_as(source) // 2, source)

    x, source = (torch.randint(9, (3, 11, length)).float() for length in (50, 2100))
    assert_lowered(write, x, source, torch.randint(50, (2100,)), dynamic=dynamic)


@pytest.mark.parametrize(("p", "dynamic"), [(0.0, False), (1.0, True), (2.5, False), (math.inf, False)])
def test_distances_a_run_at_a_time(monkeypatch, p, dynamic):
    def measure(x, y):
        return torch.cdist(x, y, p), F.pdist(x[0], p)

    monkeypatch.setattr(distances, "MOST_TERMS", 0)
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    assert_gradients_lowered(
        joined(measure), torch.randn(2, 11, 19), torch.randn(21, 19), dynamic=dynamic, **LOOSE
    )


def test_distances_never_hold_all_differences(monkeypatch):
    held, load = [], XlaCompiler.load
    monkeypatch.setattr(XlaCompiler, "load", lambda *a: held.append(load(*a)) or held[-1])
    x = torch.randn(200, 200, requires_grad=True)
    compile_whole(lambda x: torch.cdist(x, x, 1).sum() + F.pdist(x, 3).sum())(x).backward()
    assert len(held) == 2 and max(executable.temporary_bytes() for executable in held) < 30 * x.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_whole(dtype):
    exponents = torch.arange(-37, 38, dtype=dtype)
    tens = torch.tensor([float(f"1e{n}") for n in range(-37, 38)], dtype=dtype)
    logarithms = compile_whole(lambda x, y: (x.log2(), y.log10()))(2**exponents, tens)
    assert all(torch.equal(found, exponents) for found in logarithms)


@pytest.mark.parametrize("dynamic", [False, True])
def test_histograms(dynamic):
    def count(x, experts):
        return (
            x.histc(7),
            x.histc(10, -1, 1.5),
            experts.float().histc(8, 0, 7),
            torch.ones_like(x).histc(3),
            torch.full_like(x, 1e30).histc(3),
        )

    x, experts = torch.randn(301), torch.randint(8, (50,))
    assert_lowered(count, x, experts, dynamic=dynamic)
    assert_same_error(count, (x, experts), (x / 0, experts))


@pytest.mark.parametrize("length", [1 << 18, 100_003])
def test_a_long_line_keeps_its_digits(length):
    assert_lowered(lambda x: x.sum(1), torch.full((2, length), 0.7), rtol=5e-6, atol=0)
