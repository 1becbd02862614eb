import random

import pytest
import torch
import torch.nn.functional as F
from kernel_support import (
    HOST,
    assert_kernels,
    at_any_size,
    each_processor,
    needs_kernels,
    program_of,
    stages_of,
    with_specials,
)

from support import assert_padded, compile_whole
from torch_disc.kernel_ir.stages import Gemm

pytestmark = needs_kernels

aten = torch.ops.aten


def with_gradients(geometry):
    def function(x, weight, bias):
        result = aten.convolution(x, weight, bias, *geometry)
        positions = torch.arange(result.numel()).view(result.shape)
        grad = (positions * 7 % 13 - 6).to(x.dtype)
        gradients = aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])
        return (result * 2).relu(), *gradients[:2]

    return function


def random_convolution(processor, seed):
    rng = random.Random(f"{processor.name} {seed}")
    rank, kind = rng.choice([1, 2, 2, 3]), seed % 4
    groups = [1, 1, rng.randint(2, 3), rng.choice([5, 37])][kind]
    inputs = [rng.randint(1, 5), rng.choice([19, 100]), rng.randint(2, 20), 1][kind]
    outputs = rng.randint(1, 2) if kind == 3 else rng.randint(2, 40)
    size, stride = ([rng.randint(1, top) for _ in range(rank)] for top in (4, 3))
    size[-1], dilation = size[-1] + 1, [rng.choice([1, 1, 1, 2]) for _ in range(rank)]
    padding, is_transposed = [rng.randint(0, n // 2) for n in size], rng.random() < 0.3
    x = torch.randn(2, groups * inputs, *(rng.randint(9, 36 // rank) for _ in size))
    weight = torch.randn(
        *((groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)), *size
    )
    weight = weight.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.3 else weight
    function = with_gradients((stride, padding, dilation, is_transposed, [0] * rank, groups))
    calls = {"Depthwise"} if kind == 3 else {"Gemm"}
    program = assert_kernels(processor, function, x, weight, torch.randn(groups * outputs), calls=calls)
    assert "stablehlo.convolution" not in program.stablehlo


@each_processor
@pytest.mark.parametrize("seed", range(4))
def test_random_geometry(processor, seed):
    random_convolution(processor, seed)


@pytest.mark.exhaustive
@each_processor
@pytest.mark.parametrize("seed", range(4, 60))
def test_many_random_geometries(processor, seed):
    random_convolution(processor, seed)


@each_processor
@pytest.mark.parametrize(("group", "groups", "stride"), [(2, 37, 1), (4, 5, 2), (8, 7, 1)])
def test_small_groups(processor, group, groups, stride):
    function = with_gradients(([stride, 1], [1, 0], [1, 1], False, [0, 0], groups))
    x, weight = torch.randn(2, group * groups, 9, 11), torch.randn(group * groups, group, 3, 2)
    kinds = {"Depthwise", "DepthwiseGradient"}
    assert_kernels(processor, function, x, weight, torch.randn(group * groups), calls=kinds)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_depthwise_reads_half_types_as_they_are(dtype):
    function = with_gradients(([2, 1], [1, 0], [1, 1], False, [0, 0], 37))
    inputs = (torch.randn(shape).to(dtype) for shape in ((2, 37, 9, 11), (37, 1, 3, 2), (37,)))
    program = assert_kernels(HOST, function, *inputs, calls={"Depthwise", "DepthwiseGradient"})
    assert all(f"torch.{each.stage.x.dtype}" == str(dtype) for each in stages_of(program))


def test_a_special_value_stays_in_its_group():
    x, weight = with_specials(torch.randn(1, 32, 9, 8), random.Random(0)), torch.randn(32, 4, 3, 3)
    assert_kernels(HOST, lambda x, w: F.conv2d(x, w, padding=1, groups=8), x, weight, calls=["Depthwise"])


@each_processor
def test_a_weights_gradient_is_summed_in_runs_of_pixels(processor):
    function = with_gradients(([1, 1], [0, 0], [1, 1], False, [0, 0], 2))
    x, weight = torch.randn(3, 10, 41, 32), torch.randn(14, 5, 2, 3)
    program = assert_kernels(processor, function, x, weight, torch.randn(14), calls={"Gemm"})
    assert any(each.schedule.split for each in stages_of(program, Gemm))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 1, 0)], ids=str)
def test_a_weight_is_read_where_it_lies(order):
    def layer(x, weight, residual):
        weight = weight.permute([order.index(axis) for axis in range(4)])
        return (F.conv2d(x.movedim(3, 1), weight, stride=2, padding=1).movedim(1, 3) + residual).relu()

    weight = torch.randn(21, 100, 3, 3).permute(order).contiguous()
    x = with_specials(torch.randn(2, 9, 8, 100), random.Random(0))
    program = assert_kernels(HOST, layer, x, weight, torch.randn(2, 5, 4, 21), calls=["Gemm"])
    assert "stablehlo.transpose" not in program.stablehlo and "aten.relu" in program.kernel_ops


@each_processor
def test_the_longest_window_fits_the_scratch_memory(processor):
    assert_kernels(processor, F.conv1d, torch.randn(1, 16, 1030), torch.randn(64, 16, 1024), calls=["Gemm"])


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((1, 1, 1, 10_010), (16, 1, 1, 5000), {"dilation": 2}),
        ((1, 4, 8192, 8192), (64, 1, 2, 2), {"groups": 4, "stride": 8}),
    ],
    ids=["taps", "repeated channels"],
)
def test_what_is_too_large_for_a_kernel_is_left_to_xla(image, weight, options):
    program = program_of(
        lambda x, w: F.conv2d(x.expand(image), w, **options), torch.ones(1), torch.ones(weight)
    )
    assert not any("window" in spec.graph for spec in program.kernels)


def test_changing_batch_and_image_size(monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    network = torch.nn.Sequential(
        torch.nn.Conv2d(3, 20, 3, stride=2, padding=1),
        torch.nn.Conv2d(20, 20, 3, padding=1, groups=20),
        torch.nn.ConvTranspose2d(20, 4, 3, stride=2),
    )
    with at_any_size(), torch.no_grad():
        assert_padded(network, torch.randn(5, 3, 27, 22), rtol=1e-4, atol=1e-4)
    with at_any_size():
        x = torch.randn(5, 3, 27, 22)
        want = torch.autograd.grad(network(x).square().sum(), list(network.parameters()))
        got = torch.autograd.grad(
            compile_whole(network, dynamic=True)(x).square().sum(), list(network.parameters())
        )
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)


@each_processor
@pytest.mark.parametrize(
    ("channels", "size", "stride", "dilation"),
    [(3, (11, 11), (1, 1), (1, 1)), (2, (2, 5), (3, 1), (2, 3)), (5, (2, 3, 4), (2, 1, 1), (1, 1, 2))],
)
def test_a_filter_of_few_channels_runs_along_their_rows(processor, channels, size, stride, dilation):
    geometry = list(stride), [n // 2 for n in size], list(dilation), False, [0] * len(size), channels
    x = with_specials(torch.randn(2, channels, *[9] * (len(size) - 2), 14, 37), random.Random(0))
    inputs = x, torch.randn(channels, 1, *size), torch.randn(channels)
    program = assert_kernels(
        processor, lambda *x: aten.convolution(*x, *geometry), *inputs, calls=["Depthwise"]
    )
    assert [each.stage.branch.n > channels for each in stages_of(program)] == [True]
    assert_kernels(
        processor, with_gradients(geometry), x.nan_to_num(0, 0, 0), *inputs[1:], calls={"Depthwise"}
    )


def test_a_filter_of_a_very_wide_plane():
    x, weight = torch.randn(1, 1, 2, 160_000), torch.randn(1, 1, 1, 5)
    result = compile_whole(lambda x, weight: torch.conv2d(x, weight, padding=(0, 2)))(x, weight)
    torch.testing.assert_close(result, torch.conv2d(x, weight, padding=(0, 2)))


@each_processor
@pytest.mark.parametrize(
    ("group", "channels", "size", "dtype"), [(1, 333, 5, torch.float32), (4, 260, 3, torch.bfloat16)], ids=str
)
def test_a_large_depthwise_weight_is_packed_by_its_kernel(processor, group, channels, size, dtype):
    def function(x, weight):
        return F.conv2d(x.movedim(-1, 1), weight, groups=channels // group).movedim(1, -1)

    inputs = torch.randn(2, 7, 9, channels).to(dtype), torch.randn(channels, group, size, size).to(dtype)
    program = assert_kernels(processor, function, *inputs, calls=["Depthwise"])
    assert "stablehlo.transpose" not in program.stablehlo


def test_tiles_of_a_channels_last_image_are_read_where_they_lie():
    def function(x, weight):
        return F.conv2d(x.movedim(-1, 1), weight, stride=2).movedim(1, -1)

    program = assert_kernels(
        HOST, function, torch.randn(2, 9, 12, 24), torch.randn(40, 24, 2, 2), calls=["Gemm"]
    )
    assert "stablehlo.transpose" not in program.stablehlo


@pytest.mark.parametrize(
    ("channels", "groups", "stride", "border", "padding"),
    [(24, 24, 2, (0, 1, 0, 1), 0), (24, 1, 2, (5, 0, 1, 6), 1), (64, 1, 1, (0, 4, 5, 1), 1)],
    ids=["depthwise", "dense", "winograd"],
)
def test_a_border_of_zeros_is_the_windows_own(channels, groups, stride, border, padding):
    def function(x, weight):
        return F.conv2d(F.pad(x, border), weight, None, stride, padding, 1, groups)

    x = torch.randn(2, 29, 34, channels).permute(0, 3, 1, 2)
    program = assert_kernels(HOST, function, x, torch.randn(channels, channels // groups, 3, 3), calls=set())
    assert program.kernels and "stablehlo.pad" not in program.stablehlo


@pytest.mark.parametrize(
    ("border", "value"), [((1, 1, 1, 1), 2.0), ((1, -2, -1, 0), 0), ((1, 0, 0, 1, 2, 1), 0)]
)
def test_other_borders_are_kept(border, value):
    x = torch.randn(2, 24, 29, 34)
    weight = torch.randn(32, F.pad(x, border).shape[1], 3, 3)
    assert_kernels(
        HOST, lambda x, w: F.conv2d(F.pad(x, border, value=value), w, None, 2, 1), x, weight, calls={"Gemm"}
    )


@each_processor
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"),
    [([3, 3], [1, 1], [1, 1], [1, 1]), ([2, 5], [2, 1], [0, 3], [1, 2]), ([7], [1], [0], [1])],
    ids=str,
)
def test_few_outputs_share_a_vector_with_their_taps(processor, size, stride, padding, dilation):
    def function(x, weight):
        return aten.convolution(x, weight, None, stride, padding, dilation, False, [0] * len(size), 1)

    x = with_specials(torch.randn(9, 40, *[23, 131][-len(size) :]), random.Random(0))
    program = assert_kernels(processor, function, x, torch.randn(2, 40, *size), calls={"Gemm"})
    assert [each.stage.branches[0].n for each in stages_of(program, Gemm)] == [2 * size[-1]]


def test_few_outputs_with_changing_batch_and_height():
    x, layer = torch.randn(5, 64, 21, 30), torch.nn.Conv2d(64, 3, 3, padding=1).requires_grad_(False)
    torch._dynamo.mark_static(x, 3)
    assert_padded(lambda x: layer(x).sum((0, 2)), x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(4, 60))]
)
def test_few_pixels_are_transposed_by_one_product(seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 3])
    size, stride, dilation, lengths = ([rng.randint(1, top) for _ in range(rank)] for top in (4, 3, 2, 5))
    size[-1] += 1
    spans = [
        (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(lengths, stride, size, dilation, strict=True)
    ]
    padding, extra = [rng.randrange((n + 1) // 2) for n in spans], [rng.randrange(s) for s in stride]

    def function(x, weight):
        return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, 1)

    x = with_specials(torch.randn(2, 400, *lengths), rng)
    program = assert_kernels(HOST, function, x, torch.randn(400, 200, *size), calls={"Gemm"})
    assert not any(each.stage.window for each in stages_of(program, Gemm))


@pytest.mark.parametrize(
    ("shape", "weight", "groups"),
    [
        ((4, 1, 30, 300), (100, 1, 4, 300), 1),
        ((4, 8, 64, 50), (16, 1, 64, 1), 8),
        ((3, 6, 40, 9), (40, 3, 40, 2), 2),
    ],
    ids=["words", "electrodes", "groups"],
)
def test_the_gradient_under_a_window_as_long_as_an_axis(shape, weight, groups):
    x, weight = torch.randn(shape), torch.randn(weight)

    def function(grad, x, weight):
        geometry = [1, 1], [0, 0], [1, 1], False, [0, 0], groups
        return aten.convolution_backward(grad, x, weight, None, *geometry, [True, False, False])[0]

    grad = torch.randn_like(F.conv2d(x, weight, groups=groups))
    program = assert_kernels(HOST, function, grad, x, weight, calls=set())
    assert not any(each.stage.window for each in stages_of(program, Gemm))
    assert "stablehlo.convolution" not in program.stablehlo
