import math

import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_lowered, assert_padded, joined

aten = torch.ops.aten


def losses(x, target, weight):
    weight, results = weight.detach(), []
    for number, reduction in enumerate(("none", "mean", "sum")):
        results += [
            F.nll_loss(x, target, weight, ignore_index=2, reduction=reduction),
            F.nll_loss(x[:, :, 0, 0], target[:, 0, 0], reduction=reduction),
            F.nll_loss(x[0, :, 0, 0], target[0, 0, 0], weight, reduction=reduction),
            aten.binary_cross_entropy(x[0, :, 0, 0].sigmoid(), weight, weight, number),
        ]
    return results


@pytest.mark.parametrize("check", [assert_gradients_lowered, assert_padded])
def test_losses(check):
    check(joined(losses), torch.randn(5, 6, 7, 9), torch.randint(6, (5, 7, 9)), torch.rand(6))


def test_ignored_targets_hide_nan_and_may_be_all_there_is():
    def function(x, target):
        return F.nll_loss(x, target), F.nll_loss(x[:1], target[:1]), F.nll_loss(x[:0], target[:0])

    assert_lowered(function, torch.tensor([[math.nan, math.inf], [1.0, 2.0]]), torch.tensor([-100, 1]))


@pytest.mark.parametrize("width", [5, 4096])
def test_largest_distance_with_nan(width):
    x = torch.randn(16, width)
    x[3, 2] = x[5] = math.nan
    assert_lowered(lambda x: (torch.cdist(x, x[:4], math.inf), F.pdist(x, math.inf)), x)


def test_distances():
    def function(x, y):
        powers = (0, 0.5, 1, 2, 3, math.inf)
        return [
            *(torch.cdist(x, y, p) for p in powers),
            *(F.pdist(y, p) for p in powers),
            torch.cdist(y, x[:0], 1),
        ]

    x, y = torch.randn(2, 3, 5), torch.randn(4, 5)
    y[0] = y[1] = x[0, 0]  # distances of zero, where the gradient is defined by convention
    assert_gradients_lowered(joined(function), x, y, rtol=1e-4, atol=1e-4)
