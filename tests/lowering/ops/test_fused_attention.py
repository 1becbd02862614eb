"""CUDA's attention kernels. Compiled code can run them on the CPU, where ATen cannot."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_same, compile_whole, counting, with_gradients
from torch_disc.lowering.ops import attention
from torch_disc.planning import library
from torch_disc.runtime.accelerators import cuda
from torch_disc.runtime.accelerators.cpu import Cpu

aten = torch.ops.aten

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def efficient(query, key, value, mask=None, dropout=0.0):
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, dropout, True)[0]


def flash(query, key, value, dropout=0.0):
    return aten._scaled_dot_product_flash_attention(query, key, value, dropout, True)[0]


def cudnn(query, key, value, mask=None, dropout=0.0):
    return aten._scaled_dot_product_cudnn_attention(query, key, value, mask, True, dropout, True)[0]


def weights(kernel, query, key, mask=0):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT / math.sqrt(query.shape[-1]) + mask
    diagonal = key.shape[2] - query.shape[2] if kernel is flash else 0
    return scores.masked_fill(torch.ones_like(scores).triu(diagonal + 1).bool(), -math.inf).softmax(-1)


def reference(kernel, factor=1):
    def attend(query, key, value, *mask):
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return weights(kernel, query, key, *mask) * factor @ value

    return attend


def operands(kernel, features=8):
    key_heads = 4 if kernel is efficient else 2
    mask = [torch.randn(2, 4, 11, 13)] if kernel is efficient else []
    return torch.randn(2, 4, 11, features), *torch.randn(2, 2, key_heads, 13, features), *mask


@pytest.fixture
def cuda_traits(monkeypatch):
    capabilities = dataclasses.replace(Cpu.compilers["xla"], traits=cuda.XLA_TRAITS)
    monkeypatch.setitem(Cpu.compilers, "xla", capabilities)


@pytest.mark.parametrize(("kernel", "dynamic"), [(efficient, True), (flash, True), (cudnn, False)])
def test_results_and_gradients(kernel, dynamic, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    monkeypatch.setattr(attention, "MAX_SCORES", 0)
    monkeypatch.setattr(attention, "MIN_BLOCK", 8)
    arguments = operands(kernel)
    with counting() as change:
        got = with_gradients(compile_whole(kernel, dynamic=dynamic), *arguments)
    assert change.tiers == {"bucket" if dynamic else "exact": 2}
    assert_same(got, with_gradients(reference(kernel), *arguments), **CLOSE)


@pytest.mark.usefixtures("cuda_traits")
def test_half_types_are_multiplied_as_they_are():
    arguments = [x.half() for x in operands(flash)]
    got, gradients = with_gradients(compile_whole(flash), *arguments)
    want = with_gradients(reference(flash), *(x.float() for x in arguments))
    assert_same((got, gradients), want, rtol=5e-3, atol=5e-3, check_dtype=False)
    image, kernel, bias = (torch.randn(shape).half() for shape in [(2, 3, 6, 6), (4, 3, 3, 3), (4,)])
    assert_gradients_lowered(lambda *xs: F.conv2d(*xs), image, kernel, bias, rtol=5e-3, atol=2e-2)


@pytest.mark.parametrize("kernel", [efficient, flash, cudnn])
def test_the_backward_drops_what_the_forward_dropped(kernel):
    query, key, value, *mask = operands(kernel, features=13)
    identity = torch.eye(13).expand_as(value).contiguous()  # so the result is the weights that were kept
    arguments = query, key, identity, *mask
    got = with_gradients(compile_whole(lambda *xs: kernel(*xs, dropout=0.25)), *arguments)
    kept, visible = got[0] != 0, weights(kernel, query, key, *mask) != 0
    assert kept[visible].float().mean() == pytest.approx(0.75, abs=0.07)
    assert_same(got, with_gradients(reference(kernel, kept / 0.75), *arguments), **CLOSE)


@pytest.mark.usefixtures("cuda_traits")
@pytest.mark.parametrize(("dropout", "counter"), [(0.0, "library_ops"), (0.5, "fallback_ops")])
def test_large_attention_is_left_to_the_kernel(dropout, counter, monkeypatch):
    monkeypatch.setattr(library, "FUSED_ATTENTION_SCORES", 1000)
    compiled = torch.compile(flash, backend="disc", dynamic=False)
    query, key, value = operands(flash)
    assert compiled(query[:1], key[:1], value[:1], dropout).isfinite().all()
    with counting() as change, pytest.raises(NotImplementedError, match="'CPU' backend"):
        compiled(query, key, value, dropout)
    assert getattr(change, counter) == {"aten._scaled_dot_product_flash_attention": 1}
