import math

import pytest
import torch

from support import assert_lowered, assert_same, compile_whole, counting

HARD = torch.tensor([0.0, math.nan, -0.0, 2, -math.inf, -math.nan, 2, math.inf, -2, 0.0, 1e-3])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_order_of_ties_nan_and_signed_zeros(dtype, dynamic):
    def order(x):
        up = x.sort(stable=True)
        return (
            *up,
            up.values[:, :7].signbit(),
            *x.sort(dim=0, descending=True, stable=True),
            x.topk(4).values,
            x.topk(10, largest=False).values,
            x.kthvalue(3).values,
            *x.median(1),
            *x.nanmedian(1),
            x.argmax(1),
            x.argmin(),
        )

    x = torch.stack([HARD[torch.randperm(len(HARD))] for _ in range(6)]).to(dtype)
    x[0] = x[0].nan_to_num()
    with counting() as change:
        assert_lowered(order, x, dynamic=dynamic)
    assert set(change.tiers) == {"bucket" if dynamic else "exact"}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_limits_of_an_integer_type_sort_before_the_padding(dtype):
    info = torch.iinfo(dtype)
    x = torch.tensor([info.max, 0, info.min, info.max, -1, info.min, 5], dtype=dtype)
    assert_lowered(lambda x: (*x.sort(stable=True), *x.sort(descending=True, stable=True)), x, dynamic=True)


def test_search_for_edges_and_nan():
    def search(edges, x):
        return (
            torch.searchsorted(edges, x),
            torch.bucketize(x, edges, right=True),
            torch.searchsorted(edges, 2),
        )

    assert_lowered(search, torch.tensor([-math.inf, -2, 0, 0, 2, 2, 9]), HARD, dynamic=True)


def test_a_sorter_out_of_range_raises():
    search = compile_whole(lambda x, sorter: torch.searchsorted(x, x, sorter=sorter))
    with pytest.raises(RuntimeError, match="sorter index out of range"):
        search(torch.arange(3.0), torch.tensor([0, 1, 3]))


@pytest.mark.parametrize("largest", [True, False])
def test_the_first_few_of_short_lines_keep_ties_in_order(largest):
    x = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, 1.0])[torch.randint(5, (40, 8))]
    values, positions = x.sort(descending=largest, stable=True)
    assert_same(
        tuple(compile_whole(lambda x: x.topk(4, largest=largest))(x)), (values[:, :4], positions[:, :4])
    )
