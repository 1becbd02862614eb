import random

import pytest
import torch
import torch.nn.functional as F
from kernel_support import HOST, assert_kernels, each_processor, needs_kernels, program_of, with_specials

from support import assert_lowered, assert_padded, compile_whole
from torch_disc.kernel_ir import cost

pytestmark = needs_kernels


def joined(*parts):
    return torch.cat(parts, -1)


@each_processor
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [((64, 32), torch.float32), ((1, 70, 3, 17), torch.bfloat16), ((33, 64, 2), torch.float16)],
    ids=str,
)
def test_every_element_reaches_its_place(processor, widths, dtype):
    parts = [with_specials(torch.randn(3, 251, width).to(dtype), random.Random(0)) for width in widths]
    assert_kernels(processor, joined, *parts, calls=["Concatenation"], tolerance=1e-30)


def test_views_and_an_axis_that_others_follow():
    def function(x, y):
        return torch.cat([x[:, 2:], y.transpose(0, 1), x[:, :1]], 1)

    inputs = torch.randn(400, 7, 24), torch.randn(3, 400, 24)
    assert_kernels(HOST, function, *inputs, calls=["Concatenation"], tolerance=1e-30)


def test_parts_are_computed_and_upsampled_as_they_are_read():
    def function(skip, small, bias):
        large = small[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1).reshape(2, 38, 26, 40)
        return joined((skip + bias).relu(), large)

    inputs = torch.randn(2, 38, 26, 21), torch.randn(2, 19, 13, 40), torch.randn(21)
    program = assert_kernels(HOST, function, *inputs, calls=["Concatenation"])
    assert "stablehlo.broadcast" not in program.stablehlo


def dense_layer(x, y, scale, weight):
    return F.linear((joined(x, y) * scale).relu(), weight)


def operands(rows):
    return torch.randn(rows, 70), torch.randn(rows, 26), torch.randn(96), torch.randn(40, 96)


@each_processor
def test_it_takes_an_epilogue_and_runs_inside_a_product(processor, monkeypatch):
    monkeypatch.setattr(cost, "round_trip", lambda size, cache_bytes: 1e12)
    assert_kernels(processor, dense_layer, *operands(3001), calls=["Concatenation+Gemm"])


def test_a_product_runs_inside_it(monkeypatch):
    def function(x, y, scale, weight):
        return joined(F.linear(x, weight[:, :70]).relu(), y)

    monkeypatch.setattr(cost, "round_trip", lambda size, cache_bytes: 1e12)
    assert_kernels(HOST, function, *operands(3001), calls=["Gemm+Concatenation"])


def test_padding_reaches_no_result():
    x, y, *weights = operands(1100)
    scale, weight = (torch.nn.Parameter(each, requires_grad=False) for each in weights)
    for part in (x, y):
        torch._dynamo.mark_static(part, 1)
    assert_padded(lambda x, y: dense_layer(x, y, scale, weight).mean(0), x, y, rtol=1e-4, atol=1e-4)


def test_one_that_xla_can_fuse_with_its_parts_is_left_to_it():
    assert not program_of(lambda x: joined(x.flip(0), x * 2), torch.randn(1000, 48)).kernels


def test_a_wide_one_takes_parts_that_xla_computes():
    assert_kernels(HOST, lambda x: joined(x.flip(0), x * 2), torch.randn(1000, 64), calls=["Concatenation"])


def test_bfloat16_parts_are_computed_as_they_are_read():
    parts = torch.randn(2, 1001, 70).bfloat16()
    assert_kernels(HOST, lambda x, y: joined(x.relu(), y * 2), *parts, calls=["Concatenation"])


def test_an_upsampled_first_part_keeps_the_others_order(lowered):
    def function(small, skip, weight):
        return F.conv2d(torch.cat([F.interpolate(small, scale_factor=2), skip], 1), weight)

    images = (torch.randn(2, 19 * n, 21 * n, 32).permute(0, 3, 1, 2) for n in (1, 2))
    inputs = *images, torch.randn(16, 64, 1, 1)
    assert_lowered(function, *inputs, rtol=1e-4, atol=1e-4)
    assert {kind for spec in lowered[0].kernels for kind in spec.kind.split("+")} == {"Concatenation", "Gemm"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("move", [lambda x: joined(x[:512], x[512:]), lambda x: x.T.contiguous()])
def test_a_copy_keeps_the_bits_of_every_nan(lowered, move, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(1024, 64)
    assert torch.equal(compile_whole(move)(x).view(torch.int16), move(x).view(torch.int16))
    assert lowered[0].kernels


@pytest.mark.parametrize("count", [20, 42, 48])
def test_parts_that_read_many_tensors_fit_a_call(count):
    def function(masks, xs, ys):
        return joined(*map(torch.where, masks, xs, ys))

    masks, xs, ys = ([torch.randn(201, 17) for _ in range(count)] for _ in range(3))
    assert_lowered(function, [x > 0 for x in masks], xs, ys)


def test_it_skips_the_padding_of_two_axes(lowered):
    x, y = torch.randn(37, 41, 70), torch.randn(37, 41, 26)
    for part in (x, y):
        torch._dynamo.mark_static(part, 2)
    assert_padded(joined, x, y)
    assert any(label.startswith("aten.cat") for label in lowered[-1].skipping)
