import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_lowered, assert_padded, joined


def awkward(*shape):
    """Full of ties, with NaNs and a stretch of -inf."""
    x = torch.randint(3, shape).float()
    x.view(-1)[::17] = float("nan")
    x[0, 0] = float("-inf")
    return x


def maxima(x):
    samples = torch.linspace(0.05, 0.95, x.shape[0] * x.shape[1] * 2).reshape(*x.shape[:2], 2)
    return [
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (2, 3), dilation=2, ceil_mode=True, return_indices=True),
        F.max_pool2d(x, 6, 4, 2, ceil_mode=True, return_indices=True),
        F.max_pool1d(x[0], 2, return_indices=True),
        F.max_pool3d(x, 2, 1, 1, return_indices=True),
        F.adaptive_max_pool2d(x, (4, 1), return_indices=True),
        F.adaptive_max_pool3d(x, (2, 13, 3), return_indices=True),
        F.fractional_max_pool2d(x, 2, (5, 4), _random_samples=samples, return_indices=True),
    ]


def averages(x):
    return [
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (2, 3), 4, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool2d(x, 6, 1, divisor_override=5),
        F.avg_pool3d(x, 2, 1, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (4, 3)),
        F.adaptive_avg_pool3d(x, (2, 13, 2)),
    ]


def test_maxima_have_eagers_indices():
    assert_lowered(maxima, awkward(2, 3, 11, 9))


def test_gradients_of_maxima():
    assert_gradients_lowered(
        joined(lambda x: [pair[0] for pair in maxima(x)]), torch.randn(2, 3, 11, 9).round()
    )


def test_averages_and_their_gradients():
    assert_gradients_lowered(joined(averages), torch.randn(2, 3, 11, 9))


@pytest.mark.parametrize("size", [3, 6])
def test_any_image_size(size):
    def pool(x):
        return F.max_pool2d(x, size, 2, 1) + F.avg_pool2d(x, size, 2, 1, count_include_pad=False)

    assert_padded(pool, torch.randn(5, 2, 13, 18))
    assert_gradients_lowered(pool, torch.randn(5, 2, 13, 18), dynamic=True)
