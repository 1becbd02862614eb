import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

from support import assert_padded, assert_same, compile_whole, counting, with_gradients


def branches(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.flip(0) * x.shape[0], (x,))


def branches_in_python(x, w):
    return (x @ w).sin() if x.sum() > 0 else x.flip(0) * x.shape[0]


def recurrence(x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, state * 2

    # torch 2.11 drops the carry's gradient unless the first carry requires one.
    last, history = scan(step, w[0] * 0, x)
    return history + last


def recurrence_in_python(x, w):
    states = [x.new_zeros(w.shape[0])]
    for row in x:
        states.append((states[-1] @ w + row).tanh())
    return torch.stack(states[1:]) * 2 + states[-1]


def doubling(x, w):
    def step(count, x):
        return count + 1, torch.cond(count % 2 == 0, lambda: x * 2, lambda: x + w[0].abs() * x.sign())

    count, x = while_loop(lambda _, x: x.abs().sum() < 500, step, (x.new_zeros((), dtype=torch.int64), x))
    return x + count


def doubling_in_python(x, w):
    count = 0
    while x.abs().sum() < 500:
        count, x = count + 1, x * 2 if count % 2 == 0 else x + w[0].abs() * x.sign()
    return x + count


PROGRAMS = {
    "cond": (branches, branches_in_python),
    "scan": (recurrence, recurrence_in_python),
    "while_loop": (doubling, doubling_in_python),
    "map": (lambda x, w: map_rows(lambda row, w: row @ w, x, w), torch.mm),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_runs_as_one_executable(name, dynamic):
    function, reference = PROGRAMS[name]
    compiled, x, w = compile_whole(function, dynamic=dynamic), torch.randn(5, 7), torch.randn(7, 7) / 3
    with counting() as change:
        for scale in (1, -1, 1000):
            assert_same(compiled(x * scale, w), reference(x * scale, w), rtol=1e-4, atol=1e-3)
    assert (change.executions, change.tiers["bucket" if dynamic else "exact"]) == (3, 3)


@pytest.mark.parametrize("name", ["cond", "scan", "map"])
def test_gradients(name):
    function, reference = PROGRAMS[name]
    x, w = torch.rand(3, 4), torch.randn(4, 4) / 3
    assert_same(with_gradients(compile_whole(function), x, w), with_gradients(reference, x, w))


def test_a_python_counter_that_indexes():
    def function(x, end):
        def step(i, total, rows):
            rows = rows.clone()
            rows.select(0, i).copy_(total)
            return i + 1, total + x.select(0, i) * i, rows

        return while_loop(lambda i, *_: end > i, step, (0, torch.zeros(4), torch.zeros(3, 4)))

    compiled, x = compile_whole(function), torch.randn(3, 4)
    for end in torch.arange(4):
        assert_same(compiled(x, end), function(x, end))
    with pytest.raises(IndexError):
        compiled(x, torch.tensor(4))


def test_a_number_read_inside_a_branch():
    def function(x, i):
        return torch.cond(x.sum() > 0, lambda: x.roll(i.item()) * i.item(), lambda: -x)

    assert_same(compile_whole(function)(torch.arange(4.0), torch.tensor(2)), torch.tensor([4.0, 6, 0, 2]))


def test_a_loop_body_keeps_the_guards_against_float_algebra():
    def rows(row, w):
        return (
            (row * 41 / 41).floor(),
            F.layer_norm(row, (3,)) @ w,
            F.conv1d(row[None, None], w[None, :1, :2]),
        )

    x, w = torch.arange(1.0, 13).view(4, 3), torch.randn(3, 3)
    got = compile_whole(lambda x, w: map_rows(rows, x, w))(x, w)
    assert_same(got, [torch.stack(column) for column in zip(*(rows(row, w) for row in x), strict=True)])


def test_a_size_as_the_predicate():
    assert_padded(lambda x: torch.cond(x.shape[0] > 6, lambda: x + 1, lambda: x - 1), torch.randn(7))


def test_only_the_branch_taken_can_fail():
    def function(x, i, taken):
        return torch.cond(taken, lambda: x[i], lambda: x[:1] * 0)

    compiled, x, bad = compile_whole(function), torch.ones(3), torch.tensor([3])
    assert compiled(x, bad, torch.tensor(False)).item() == 0
    with pytest.raises(IndexError):
        compiled(x, bad, torch.tensor(True))


def test_a_bad_index_ends_a_loop_that_would_never_end():
    def function(x):
        return while_loop(lambda i: x[i].sum() > 0, lambda i: (i + 1,), (torch.zeros(1, dtype=torch.int64),))

    with pytest.raises(IndexError):
        compile_whole(function)(torch.ones(3))
