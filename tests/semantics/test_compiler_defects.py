"""Programs that XLA gets wrong, or crashes on, unless a flag or a rule keeps it from that."""

import dataclasses
import math

import pytest
import torch
from torch._higher_order_ops import while_loop

import torch_disc
from support import assert_gradients_lowered, assert_lowered
from torch_disc import hlo
from torch_disc.traits import Defect

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def shift_rows(h, index):
    h[1:] = h[:-1].clone()


def shift_columns(h, index):
    h[:, 2:] = h[:, :-2] + 1


def reverse_a_row(h, index):
    h[2] = h[2].flip(0)


def reverse_an_indexed_row(h, index):
    h[index] = h[2:3].flip(1)


def copy_a_column_to_a_row(h, index):
    h.index_copy_(0, index, h[:5, 0][None].clone())


def reverse_the_diagonal(h, index):
    h.diagonal().copy_(h.diagonal().flip(0))


def shift_through_a_view(h, index):
    h.view(-1)[3:] = h.view(-1)[:-3].clone()


WRITES = [
    shift_rows, shift_columns, reverse_a_row, reverse_an_indexed_row, copy_a_column_to_a_row,
    reverse_the_diagonal, shift_through_a_view,
]  # fmt: skip


@pytest.mark.parametrize(("write", "dynamic"), [*((write, False) for write in WRITES), (shift_rows, True)])
def test_an_update_reads_the_old_elements(write, dynamic):
    def program(x, index):
        write(h := x * 2, index)
        return h.unsqueeze(0).clone()

    assert_lowered(program, torch.randn(6, 5), torch.tensor([2]), dynamic=dynamic)


@pytest.mark.parametrize("rows", [6, 600])
def test_an_update_in_a_loop_reads_the_old_elements(rows):
    def step(i, index, *states):
        changed = [state.view(rows, 5).clone() for state in states]
        for write, h in zip(WRITES, changed, strict=True):
            write(h, index)
        return i + 1, index.clone(), *(h.flatten() for h in changed)

    def program(x, index):
        states = [x * scale for scale in range(2, 2 + len(WRITES))]
        return while_loop(lambda i, *_: i < 3, step, (torch.tensor(0), index, *states))

    assert_lowered(program, torch.randn(rows * 5), torch.tensor([2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_product_summed_over_many_columns(dtype):
    m, p = torch.randn(3, 3, dtype=dtype), torch.randn(40_000, 3, dtype=dtype)
    assert_lowered(lambda m, p: (m @ p.T).square().sum(0), m, p, **LOOSE)


@pytest.mark.parametrize(
    ("left", "right", "axis"),
    [
        ((2, 1, 9, 8, 8, 12, 16), (2, 2, 9, 1, 1, 12, 16), 2),
        ((3, 1, 2, 2, 8, 8, 8), (3, 1, 2, 2, 8, 8, 8), 3),
        ((5, 4, 6, 1, 1, 1, 1, 1), (5, 4, 6, 5, 5, 5, 5, 5), 2),
    ],
)
def test_weighted_sums_of_high_rank(left, right, axis):
    assert_gradients_lowered(lambda w, v: (w * v).sum(axis), torch.rand(left), torch.randn(right), **LOOSE)


@pytest.mark.parametrize(
    ("shape", "dynamic"), [((41, 4, 131), False), ((70_001, 1, 1), False), ((6, 100, 100), True)]
)
def test_long_reductions_keep_nan(shape, dynamic):
    def reduce(x):
        axes = (0, 1, 2, (0, 2), (0, 1, 2))
        return [f(axis) for f in (x.amax, x.transpose(0, 2).amin, x.relu().sum, (x > 3).any) for axis in axes]

    x = torch.randn(shape)
    x.view(-1)[12_345] = math.nan
    assert_lowered(reduce, x, dynamic=dynamic, **LOOSE)


@pytest.mark.usefixtures("restored_rules")
@pytest.mark.parametrize("defects", [set(), {Defect.EXTREMES_SKIP_NAN}])
def test_the_public_maximum_keeps_nan(monkeypatch, defects):
    compilers = torch_disc.get_accelerator("cpu").compilers
    monkeypatch.setitem(compilers, "xla", dataclasses.replace(compilers["xla"], defects=defects))
    torch_disc.register_lowering(torch.ops.aten.amax.default)(
        lambda x, dim, keepdim: hlo.max(x, dim, keepdim)
    )
    x = torch.randn(64, 1000)
    x[3, 500] = math.nan
    assert_lowered(lambda x: (x.amax(1), torch.max_pool2d(x[None], 9), x.clamp_min(0).sum(1)), x, **LOOSE)
