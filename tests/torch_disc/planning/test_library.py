"""Which ops are left to ATen because it is faster."""

import pytest
import torch

from support import assert_same, compile_whole, counting


def library_calls(function, *arguments, dynamic=False):
    with counting() as change:
        got = compile_whole(function, dynamic=dynamic, fallback=True)(*arguments)
    assert_same(got, function(*arguments))
    assert not change.fallback_ops
    return sorted(name.removeprefix("aten.") for name in change.library_ops)


def along(dim):
    def run(x):
        index = torch.arange(x.shape[dim]) // 2
        return x.cumsum(dim), x.index_add(dim, index, x), x.topk(2, dim).values, x.median(dim).values, x.max()

    return run


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_lines_go_to_aten(dynamic):
    x = torch.randint(9, (30, 20_000)).float()
    assert library_calls(along(1), x, dynamic=dynamic) == ["cumsum", "index_add", "median", "topk"]


@pytest.mark.parametrize(("dim", "shape"), [(1, (3, 50)), (0, (30, 20_000))])
def test_small_tensors_and_short_columns_stay_compiled(dim, shape):
    assert library_calls(along(dim), torch.randint(9, shape).float()) == []


@pytest.mark.parametrize(("dynamic", "calls"), [(False, []), (True, ["sort"])])
def test_a_steep_loss_is_not_risked_on_a_line_that_may_grow(dynamic, calls):
    assert library_calls(lambda x: (x + 1).sort().values, torch.randperm(20), dynamic=dynamic) == calls


@pytest.mark.parametrize("fallback", [True, False])
def test_library_calls_are_counted_apart_and_need_fallback(fallback):
    def sort(x):
        return (x * 2).sort().values + 1

    x = torch.randperm(20_000)
    with counting() as change:
        assert_same(compile_whole(sort, fallback=fallback)(x), sort(x))
    assert change.library_ops == ({"aten.sort": 1} if fallback else {}) and not change.fallback_ops
    assert change.executions == (2 if fallback else 1)


@pytest.mark.parametrize(("exponent", "calls"), [(2.2, ["pow"]), (torch.tensor(2.0), ["pow"]), (2.0, [])])
def test_a_large_power_goes_to_aten_unless_it_is_plain_arithmetic(exponent, calls):
    assert library_calls(lambda x: x**exponent + 1, torch.rand(400_000)) == calls


@pytest.mark.parametrize(("dtype", "calls"), [(torch.int64, ["mm"]), (torch.int32, [])])
def test_a_large_product_of_int64_goes_to_aten(dtype, calls):
    assert library_calls(lambda x: x @ x + 1, torch.ones(256, 256, dtype=dtype)) == calls


@pytest.mark.parametrize(
    ("rows", "side", "dtype", "calls"),
    [
        (256, 256, torch.cfloat, ["mm"]),
        (200_000, 3, torch.float, []),
        (200, 3, torch.float, []),
        (20_000, 8, torch.float, []),
    ],
)
def test_large_products_that_have_no_kernel_go_to_aten(rows, side, dtype, calls):
    x, y = torch.ones(rows, side, dtype=dtype), torch.ones(side, side, dtype=dtype)
    assert library_calls(lambda x, y: x @ y + 1, x, y) == calls


@pytest.mark.parametrize(("side", "calls"), [(5, ["_adaptive_avg_pool2d"]), (7, [])])
def test_large_uneven_windows_go_to_aten(side, calls):
    x = torch.ones(2, 64, 56, 56)
    assert library_calls(lambda x: torch.nn.functional.adaptive_avg_pool2d(x, side) + 1, x) == calls


@pytest.mark.parametrize(("columns", "calls"), [(3, ["argmax"]), (1, []), (64, [])])
def test_positions_down_a_few_columns(columns, calls):
    assert library_calls(lambda x: (x * 2).argmax(0), torch.randn(1_200_000 // columns, columns)) == calls
