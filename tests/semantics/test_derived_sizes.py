"""A size that is a formula may be 1, or equal to another that is spelled, and so padded, differently."""

import pytest
import torch
import torch.nn.functional as F

from support import assert_same, compile_whole, with_gradients


def halves(x, axis):
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half), x.narrow(axis, half, x.shape[axis] - half)


def crossed(x):
    first, second = halves(x.view(x.shape[0], 64, 4, 32).transpose(1, 2), 0)
    return F.scaled_dot_product_attention(second, first, first)


def filtered(x):
    first, second = halves(x, 1)
    return F.conv1d(second, first[..., :3])


# Each with its input's shape, and the values of n.
PROGRAMS = {
    "left": (lambda x: x[:, ::8] * x, lambda n: (3, n), (6, 5, 8)),
    "right": (lambda x: x + x[:, ::8], lambda n: (3, n), (6, 8)),
    "gate": (lambda x: x * F.avg_pool2d(x, 7).sigmoid(), lambda n: (2, 3, n, n), (7, 13)),
    "expand": (lambda x: x[: x.shape[0] // 8].expand_as(x) + 1, lambda n: (n, 3), (9, 15)),
    "attention": (crossed, lambda n: (n, 8192), (8, 6)),
    "convolution": (filtered, lambda n: (2, n, 11), (16, 14)),
}


@pytest.mark.parametrize(("function", "shape", "sizes"), PROGRAMS.values(), ids=PROGRAMS)
def test_values_and_gradients(function, shape, sizes):
    compiled = compile_whole(function, dynamic=True)
    for n in sizes:
        x = torch.randn(shape(n))
        assert_same(with_gradients(compiled, x), with_gradients(function, x), rtol=1e-4, atol=1e-4)


def test_distances_between_slices_that_fill_their_bucket():
    def distances(x):
        half = x.shape[1] // 2
        return torch.cdist(x[:, half + 1 :], x[:, 1:half], p=1)

    x = torch.randn(500, 128)
    assert_same(compile_whole(distances, dynamic=True)(x), distances(x), rtol=1e-4, atol=1e-3)
