"""A view that is returned is ATen's work, so these tests compute something from each."""

import pytest
import torch

from support import (
    assert_gradients_lowered,
    assert_lowered,
    assert_padded,
    assert_same,
    compile_whole,
    counting,
    joined,
)

aten = torch.ops.aten


def copied(function):
    def copies(*arguments):
        return [view.clone() for view in function(*arguments)]

    copies.__name__ = function.__name__
    return copies


@copied
def views(x):
    n, m, _ = x.shape
    return [
        x.view(n * m, -1), x.transpose(0, -1).reshape(-1), x.permute(2, 0, -2), x[0].t(), x[0, 0].t(),
        x[:, :1].squeeze(), x[:1, :, :1].squeeze((0, 2)), x.unsqueeze(-2).expand(2, n, m, 3, -1),
        x[1:-1], x[:, -3:], x[..., 1::2], x[-99:99], x[:, m // 2 :], x[-1], x[:, n - 4], x.detach(),
        *x.split([2, m - 2], 1), *x[:2].unbind(0), *x[:, :5].split(2, dim=-2),
        x.diagonal(), x.diagonal(2, -1, 0), x.diagonal(-1, 1, 2), x.unfold(1, 3, 2), x.unfold(-1, 2, 1),
    ]  # fmt: skip


@copied
def writes_through_views(x):
    results = []
    for view in (
        lambda y: y[1:3], lambda y: y[:, -4:], lambda y: y[..., 1::3], lambda y: y[:, -1], lambda y: y[2, 1:],
        lambda y: y.diagonal(1, 0, 2), lambda y: y.diagonal(-2), lambda y: y.transpose(0, 1)[1],
    ):  # fmt: skip
        y = x.clone()
        view(y).mul_(-2)
        results.append(y)
    return results


@pytest.mark.parametrize("function", [views, writes_through_views])
@pytest.mark.parametrize("check", [assert_lowered, assert_padded])
def test_views(function, check):
    check(function, torch.randn(5, 7, 11))


@pytest.mark.parametrize("function", [views, writes_through_views])
def test_gradients(function):
    assert_gradients_lowered(joined(function), torch.randn(5, 7, 6))


def test_zero_dimensional_and_empty():
    @copied
    def function(x, empty):
        return [
            x.t(),
            x.transpose(0, -1),
            x.unfold(0, 1, 1),
            x.squeeze(0),
            x.view(1, 1),
            x.expand(2),
            *empty.split(1, 1),
        ]

    assert_lowered(function, torch.tensor(3.0), torch.empty(0, 2))


def test_positions_that_are_arguments_share_one_executable():
    def function(x, i):
        y = x.clone()
        y.select(1, i).fill_(7)
        return x[i] * 2, x.narrow(1, i, 2) * 2, y, x.roll(i, 1), x.tril(i)

    x, compiled = torch.randn(9, 12), compile_whole(function, dynamic=None)
    for i in (2, 3):  # Dynamo makes the argument symbolic when it sees a second value
        compiled(x, i)
    with counting() as change:
        for i in range(2, 9):
            assert_same(compiled(x, i), function(x, i))
    assert (change.lowerings, change.executions) == (0, 7)
    for i in (-3, -9, -4):
        assert_same(compiled(x, i), function(x, i))


def test_complex_views():
    @copied
    def function(z, pairs):
        return [z.conj(), z.real, z.conj().imag, torch.view_as_real(z), torch.view_as_complex(pairs), z.mH]

    assert_lowered(function, torch.randn(3, 2, dtype=torch.complex64), torch.randn(3, 2))


def test_reinterpreted_bits():
    @copied
    def function(x, flags):
        wider = [x.view(dtype) for dtype in (torch.int64, torch.complex64, torch.complex128)]
        narrower = [x.view(dtype) for dtype in (torch.int32, torch.int16, torch.uint8)]
        return [
            *wider,
            *narrower,
            wider[1].view(torch.int16),
            flags.view(torch.int32),
            flags.byte().view(torch.bool),
        ]

    assert_lowered(function, torch.randn(3, 4), torch.randn(2, 8) > 0, rtol=0, atol=0)


@copied
def strided(x):
    y = x.t() * 2  # lies in memory as x does
    windows = [
        ((2, 3), (1, 2), 3),
        ((4,), (0,), 5),
        ((3, 3), (2, 1), None),
        ((), (), 19),
        ((5, 4), (1, 5), 0),
    ]
    return [*(y.as_strided(*window) for window in windows), y.t()[1:].as_strided((4,), (2,))]


def test_as_strided_within_the_tensor_is_compiled():
    with counting() as change:
        assert_lowered(strided, torch.randn(4, 5))
    assert change.executions == 1


def test_as_strided_gradients():
    assert_gradients_lowered(joined(strided), torch.randn(4, 5))


def test_as_strided_reaches_memory_outside_a_view():
    def function(x):
        y = x * 2
        return y[2].as_strided((9,), (1,), 1) + 1, y[:, 0].as_strided((3,), (1,)) + 1

    assert_lowered(function, torch.randn(4, 5))


def test_storage_offsets_are_those_of_each_call():
    """Dynamo does not guard on an input's offset, and `as_strided` counts from the storage's start."""

    def function(x):
        part = torch.full((2,), -1.0)
        return (
            x.as_strided((3,), (1,), 6) + 0,
            x.as_strided_scatter(part, (2,), (2,), 5),
            x[1:].as_strided((2,), (1,), 7) * 2,
        )

    storage, compiled = torch.arange(20.0), compile_whole(function)
    for start in (2, 0, 4):
        assert_same(compiled(storage[start : start + 10]), function(storage[start : start + 10]))


def test_as_strided_scatter_and_resize():
    def function(x, gapped, src):
        return (
            x.t().as_strided_scatter(src, (2, 2), (3, 1), 2),
            gapped.as_strided_scatter(src, (2, 2), (4, 2)),
            aten.resize(x.t() * 2, (2, 3)),
            aten.resize(x * 2, (30,))[:12],
        )

    assert_lowered(function, torch.randn(3, 4), torch.randn(3, 8)[:, ::2], torch.randn(2, 2))
