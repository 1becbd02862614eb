import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_lowered, assert_padded
from torch_disc.lowering.ops import attention

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def heads(queries=11, keys=13, key_heads=4):
    return torch.randn(2, 4, queries, 8), *torch.randn(2, 2, key_heads, keys, 8).unbind()


def mask(*shape):
    allowed = torch.rand(shape) > 0.3
    allowed[..., 0, :] = shape[-2] == 1  # the first query sees no key at all
    return allowed


@pytest.fixture(params=["whole", "in blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    if request.param == "in blocks":
        monkeypatch.setattr(attention, "MAX_SCORES", 0)
        monkeypatch.setattr(attention, "MIN_BLOCK", 4)


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("dynamic", [False, True])
def test_causal_grouped_queries(dynamic):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True, scale=0.3)

    assert_gradients_lowered(attend, *heads(key_heads=2), dynamic=dynamic, **CLOSE)


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("shape", [(11, 13), (2, 1, 1, 13), (2, 4, 11, 13)])
def test_masks(shape):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands)

    assert_gradients_lowered(attend, *heads(), mask(*shape), **CLOSE)


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("shape", [(11, 13), (2, 1, 1, 13), (11, 1)])
def test_any_length(shape):
    assert_padded(lambda *xs: F.scaled_dot_product_attention(*xs), *heads(), mask(*shape), **CLOSE)


@pytest.mark.usefixtures("blocks")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_shared_bias_whose_exponential_overflows(dynamic):
    def attend(query, key, value):
        bias = torch.arange(key.shape[2]) / 4 + 100
        return F.scaled_dot_product_attention(query, key, value, bias.view(1, 1, 1, -1))

    assert_gradients_lowered(attend, *heads(), dynamic=dynamic, rtol=1e-3, atol=1e-4)


def test_an_infinite_query_does_not_see_the_padding():
    query, key, value = heads()
    query[0, 0, 0, 0], key[..., 0] = float("inf"), -key[..., 0].abs()
    assert_padded(lambda *xs: F.scaled_dot_product_attention(*xs), query, key, value, **CLOSE)


def test_nan_reaches_the_queries_that_see_it():
    query, key, value = heads(64, 64)
    key[0, 0, 40, 0], query[1, 1, 3, 3] = float("nan"), float("nan")

    def attend(*operands):
        return [F.scaled_dot_product_attention(*operands, is_causal=causal) for causal in (False, True)]

    assert_lowered(attend, query, key, value, **CLOSE)


@pytest.mark.usefixtures("blocks")
def test_a_single_key_may_be_masked():
    def masked(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, torch.arange(11)[:, None] > 3)

    assert_gradients_lowered(masked, *heads(keys=1), **CLOSE)


def test_a_batch_of_one():
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, enable_gqa=True)

    assert_gradients_lowered(attend, *(x[:1] for x in heads(key_heads=2)), mask(11, 13), **CLOSE)


def test_bfloat16():
    operands = [x.bfloat16() for x in heads()]
    assert_lowered(lambda *xs: F.scaled_dot_product_attention(*xs), *operands, rtol=0.02, atol=0.02)


def test_keys_that_the_model_repeats():
    def attend(query, key, value, allowed):
        key, value = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, allowed)

    assert_lowered(attend, *heads(key_heads=2), mask(2, 4, 11, 13), **CLOSE)
    assert_gradients_lowered(attend, *heads(key_heads=2), mask(11, 13), **CLOSE)
