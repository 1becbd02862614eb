import copy

import pytest
import torch
import torch.nn.functional as F

from support import (
    assert_gradients_lowered,
    assert_lowered,
    assert_same,
    compile_whole,
    joined,
    with_gradients,
)

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize("dynamic", [False, True])
def test_softmax_and_layer_norm(dynamic):
    def norms(x, weight, bias):
        return [
            x.softmax(1),
            x.transpose(0, 2).log_softmax(-1),
            F.layer_norm(x, weight.shape, weight, bias),
            F.layer_norm(x, x.shape[1:]),
        ]

    operands = torch.randn(5, 7, 9), torch.randn(9), torch.randn(9)
    assert_gradients_lowered(joined(norms), *operands, dynamic=dynamic, **CLOSE)


@pytest.mark.parametrize("columns", [4, 4096])
def test_special_values(columns):
    x = torch.randn(4, columns)
    x[0, 1], x[1, 2], x[2] = float("nan"), float("inf"), float("-inf")
    x[3, 0] = float("-inf")
    assert_lowered(lambda x: (x.softmax(1), x.log_softmax(1), F.layer_norm(x, (columns,))), x)


def test_layer_norm_far_from_zero():
    assert_lowered(lambda x: F.layer_norm(x, (512,)), torch.randn(16, 512) + 1000, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training, dynamic):
    eager = torch.nn.BatchNorm2d(3, momentum=0.3).train(training)
    for tensor in (eager.weight, eager.bias, eager.running_mean, eager.running_var):
        tensor.data.uniform_(0.5, 2)
    ours, x = copy.deepcopy(eager), torch.randn(5, 3, 6, 7)
    got = with_gradients(compile_whole(lambda x: ours(x).sin(), dynamic=dynamic), x)
    assert_same(got, with_gradients(lambda x: eager(x).sin(), x), **CLOSE)
    assert_same(ours.state_dict(), eager.state_dict())
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in eager.parameters()], **CLOSE)
