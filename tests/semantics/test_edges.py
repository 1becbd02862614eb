"""Bad indices, repeated indices, empty tensors, and the edges of windows and masks."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_lowered, assert_same, assert_same_error, compile_whole

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a // b,
        lambda a, b: a % b,
        lambda a, b: a.fmod(b),
        lambda a, b: a.div_(b, rounding_mode="trunc"),
    ],
)
def test_integer_division_by_zero_raises(function):
    a = torch.tensor([6, -5, 0])
    assert_same_error(function, (a, torch.tensor([4, 2, 1])), (a, torch.tensor([4, 0, 1])))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda table, i: F.embedding(i, table), 5),
        (lambda table, i: F.embedding(i, table), -1),
        (lambda table, i: table[i], -6),
        (lambda table, i: table[i], 2**32 + 1),
        (lambda table, i: table[:, 0].scatter(0, i, 1.0), 5),
        (lambda table, i: table[i][:1] * 0, 5),  # the bad row reaches no result
    ],
)
def test_out_of_range_index_raises(function, bad):
    table = torch.randn(5, 3)
    assert_same_error(function, (table, torch.tensor([0, 4])), (table, torch.tensor([0, bad])))


@pytest.mark.parametrize("width", [3, 40_000])
def test_a_bad_index_leaves_a_cache_undamaged(width):
    def function(cache, i, rows):
        cache[i] = rows
        return cache.sum(0)

    cache, rows = torch.randn(4, width), torch.randn(2, width)
    assert_same_error(function, (cache, torch.tensor([0, -1]), rows), (cache, torch.tensor([0, 4]), rows))


def test_scatter_with_repeated_indices_and_broadcast_values():
    def function(x, i, row, source):
        wide = i[:, None].expand(-1, 3)
        return (
            x.index_put((i,), row, accumulate=True),
            x.index_add(0, i, source[:5], alpha=2),
            x.scatter_add(0, wide[:, :2], source),
            x.scatter_reduce(0, wide, source, "mean", include_self=False),
        )

    assert_lowered(
        function, torch.randn(4, 3), torch.tensor([3, 0, 3, 3, 0]), torch.randn(3), torch.randn(7, 3)
    )


def test_the_gradient_of_repeated_and_negative_indices_accumulates():
    def function(x, i):
        return x[i] + F.embedding(i % 4, x, padding_idx=0) + F.embedding(i % 4, x, scale_grad_by_freq=True)

    assert_gradients_lowered(function, torch.randn(4, 3), torch.tensor([3, -1, 0, -4, 3]))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_boolean_mask_count_changes_between_calls(fullgraph):
    def function(x, mask):
        chosen, y = x[mask] * 2, x + 1
        y[mask] = chosen
        return chosen, y, chosen.sum()

    compiled = torch.compile(function, backend="disc", fullgraph=fullgraph, options={"blocking": True})
    x = torch.randn(3, 4)
    for threshold in (0.0, 1.0, 9.0, -9.0):
        assert_same(compiled(x, x > threshold), function(x, x > threshold))


def test_zero_size_tensors():
    def function(empty, x, none):
        return (
            torch.cat([empty, x]), empty.T @ empty, empty @ x.T, empty.sum(0), empty.mean(), empty.prod(0),
            (empty > 0).all(), empty.index_select(0, none), x[none], empty.softmax(1), empty.cummax(0).values,
            x[2:1] + 1, x.index_add(0, none, empty), x.index_put((none,), empty),
            x.slice_scatter(empty, 0, 2, 1), x.masked_scatter(x > 99, empty), empty.logsumexp(0),
            empty.norm(dim=0), torch.cdist(x[:, :0], x[:, :0]),
        )  # fmt: skip

    assert_lowered(function, torch.empty(0, 3), torch.randn(2, 3), torch.empty(0, dtype=torch.long))


def test_zero_dimensional_tensors():
    def function(x, i):
        return x.cumsum(0), x.sort(0), x.max(0), x.argmin(), x.topk(1), x[None][i[None]], x.take(i)

    assert_lowered(function, torch.tensor(2.5), torch.tensor(-1))


def test_pooling_ceil_mode_and_ties():
    def function(x):
        maxima, places = F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
        means = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True)
        return torch.stack([maxima, means, places.float()])

    assert_gradients_lowered(function, torch.randint(-3, 0, (2, 2, 6, 7)).float())


def test_attention_row_with_every_key_masked():
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    arguments = *torch.randn(3, 1, 2, 5, 8), torch.ones(5, 5, dtype=torch.bool).tril(-2)
    assert compile_whole(function)(*arguments).isfinite().all()
    assert_gradients_lowered(function, *arguments, **LOOSE)


def test_dynamic_sizes_used_as_values():
    def function(x, shift):
        rows, columns = x.shape
        y = x + torch.arange(columns) / columns + torch.ones(rows, 1) * shift
        return y.softmax(1), y.mean(), y.amax(1), y[:, columns // 2 :].flatten() * 2, rows * columns

    compiled = compile_whole(function, dynamic=True)
    for *shape, shift in [(3, 5, -9), (3, 5, -20), (5, 3, -9), (2, 17, -9), (1, 4, -9), (3, 5, -9)]:
        x = torch.randn(shape)
        assert_same(compiled(x, shift), function(x, shift))
