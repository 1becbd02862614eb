import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_lowered, assert_padded, joined


def rearrangements(x):
    n = x.shape[0]
    return (
        torch.cat([x, x[1:] * 2, x[:1]]), torch.cat([x, x.new_empty(0), x.double()], -1),
        torch.stack([x, -x], 1), x.repeat(2, 1, 3, 1), x[0].repeat(n, 1), x.flip(0, -1), x.roll(3),
        x.roll((-9, n + 1), (1, 0)), x.tril(), x.triu(-2), x.rot90(), torch.diag_embed(x[0], 1),
    )  # fmt: skip


def paddings(x):
    n = x.shape[0]
    return (
        F.pad(x, (1, 2, 0, 3), value=2.5), F.pad(x, (-1, 2, 3, -2, 1, 1)), F.pad(x, (n, 0, 0, n)),
        *(
            F.pad(x[None], amounts, mode)
            for mode in ("reflect", "replicate")
            for amounts in [(2, 3, 1, 0), (1, -2, 0, 4, 2, 2)]
        ),
        F.pad(x, (3, 1), "reflect"), F.pad(x, (-1, 9), "replicate"), F.pad(x, (2, 1), "circular"),
    )  # fmt: skip


def unfoldings(x):
    return (
        F.unfold(x, (3, 2), (2, 1), (1, 2), (1, 3)),
        F.unfold(x[None], (3, 2), stride=(3, 2)),
        F.unfold(x, 1),
    )


@pytest.mark.parametrize("function", [rearrangements, paddings, unfoldings])
@pytest.mark.parametrize("check", [assert_lowered, assert_padded])
def test_values(function, check):
    check(function, torch.randn(5, 7, 6))


@pytest.mark.parametrize("function", [rearrangements, paddings])
def test_gradients(function):
    assert_gradients_lowered(joined(function), torch.randn(5, 7, 6))


def test_zero_dimensional_and_empty():
    def function(x, empty):
        return x.flip(0), x.roll(1), x.repeat(2, 3), torch.stack([x, x]), F.pad(empty, (1, 1, 2, 0), value=4)

    assert_lowered(function, torch.tensor(3.0), torch.empty(0, 2))
