"""Stages that are computed inside the stage that reads them."""

import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_support import (
    HOST,
    assert_kernels,
    each_processor,
    loaded_on,
    needs_kernels,
    program_of,
    run_on,
    with_specials,
)

from torch_disc.kernel_ir import cost
from torch_disc.lowering.kernels.match import winograd

pytestmark = needs_kernels


@pytest.fixture
def eagerly(monkeypatch):
    """Small tensors are fused too, so that their ragged edges show."""
    monkeypatch.setattr(cost, "round_trip", lambda size, cache_bytes: 1e12)


def apart(function, *inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch_disc.lowering.kernels.selection.fuse", lambda *_: None)
        return program_of(function, *inputs)


def assert_fused(processor, function, *inputs, kind):
    """It is right, and has the very bits of its stages run one after another."""
    program = assert_kernels(processor, function, *inputs, calls={kind})
    if processor == HOST:
        fused, plain = (run_on(HOST, each, *inputs) for each in (program, apart(function, *inputs)))
        torch.testing.assert_close(fused, plain, rtol=0, atol=0, equal_nan=True)


def last(x):
    return x.movedim(-1, 1)


def inverted_residual(**geometry):
    def block(x, expand, filters, project):
        hidden = F.hardtanh(F.conv2d(last(x), expand), 0, 6)
        hidden = F.conv2d(hidden, filters, groups=len(filters), **geometry).relu()
        return F.conv2d(hidden, project).movedim(1, -1)

    return block


def weights(inputs, hidden, outputs, size=3):
    return (
        torch.randn(hidden, inputs, 1, 1),
        torch.randn(hidden, 1, size, size),
        torch.randn(outputs, hidden, 1, 1),
    )


@each_processor
def test_an_inverted_residual(processor, eagerly):
    inputs = with_specials(torch.randn(2, 19, 13, 11), random.Random(0)), *weights(11, 37, 13)
    assert_fused(processor, inverted_residual(padding=1), *inputs, kind="Gemm+Depthwise+Gemm")


@pytest.mark.parametrize(
    "geometry",
    [
        {"stride": 2, "padding": 1},
        {"stride": (4, 1)},
        {"dilation": (3, 2), "padding": (7, 0)},
        {"padding": (0, 4)},
    ],
    ids=str,
)
def test_each_tile_gets_the_rows_under_its_windows(geometry, eagerly):
    inputs = torch.randn(3, 23, 10, 8), *weights(8, 16, 8)
    assert_fused(HOST, inverted_residual(**geometry), *inputs, kind="Gemm+Depthwise+Gemm")


def test_a_stem_and_its_pooling(eagerly):
    def stem(x, weight):
        return F.max_pool2d(F.conv2d(x, weight, stride=2, padding=3).relu(), 3, 2, 1).movedim(1, -1)

    assert_fused(HOST, stem, torch.randn(2, 3, 90, 70), torch.randn(24, 3, 7, 7), kind="Gemm+MaxPool")


def test_two_windows_in_a_row(eagerly):
    def layers(x, first, second, third):
        hidden = F.conv1d(F.conv1d(last(x), first, padding=2).tanh(), second, stride=2, groups=2)
        return F.conv1d(hidden, third, dilation=3, padding=3).movedim(1, -1)

    inputs = (
        torch.randn(2, 301, 17),
        torch.randn(36, 17, 5) / 9,
        torch.randn(20, 18, 4),
        torch.randn(9, 20, 3),
    )
    assert_fused(HOST, layers, *inputs, kind="Gemm+Gemm+Gemm")


def mlp(x, gain, up, gate, down):
    normed = gain * (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def mlp_weights(width, hidden):
    return torch.randn(width), *torch.randn(2, hidden, width) / 4, torch.randn(width, hidden)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norm_and_an_mlp(dtype, eagerly):
    inputs = [x.to(dtype) for x in (torch.randn(203, 37), *mlp_weights(37, 801))]
    program = program_of(mlp, *inputs)
    assert any(spec.kind.endswith("Gemm+Gemm") for spec in program.kernels)
    assert torch.equal(*(run_on(HOST, each, *inputs)[0] for each in (program, apart(mlp, *inputs))))


def test_every_thread_computes_a_small_norm_for_itself():
    inputs = torch.randn(2, 1100), *mlp_weights(1100, 70)
    assert_fused(HOST, mlp, *inputs, kind="RowReduction+Gemm")


def test_quantizing_is_computed_inside_its_product():
    def linear(x, weight):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return torch._int_mm((x / scale).round().clamp(-127, 127).to(torch.int8), weight.T) * scale

    x, weight = torch.randn(7, 322), torch.randint(-128, 128, (45, 322), dtype=torch.int8)
    program = program_of(linear, x, weight)
    assert [spec.kind for spec in program.kernels] == ["RowReduction+Gemm"]
    torch.testing.assert_close(run_on(HOST, program, x, weight)[0], linear(x, weight), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (hidden := (x @ w).relu(), hidden @ w),
        lambda x, w: (x @ w).relu().T @ x,
        lambda x, w: (hidden := (x @ w).relu()) @ hidden.T,
        lambda x, w: (x @ w).relu().flip(0) @ w,
        lambda x, w: (x @ w).relu()[1:] @ w,
        lambda x, w: (x @ w).relu().reshape(80, -1)[:, :40] @ w,
        lambda x, w: (hidden := (x @ w).relu()) @ w + hidden[:1],
    ],
)
def test_what_is_read_elsewhere_or_across_rows_is_stored(function, eagerly):
    program = assert_kernels(HOST, function, torch.randn(160, 40), torch.randn(40, 40), calls={"Gemm"})
    assert all("+" not in spec.kind for spec in program.kernels)


def test_the_cost_fuses_wide_activations_but_not_large_weights():
    def kinds(rows, width, hidden):
        processor = dataclasses.replace(
            HOST, blocking=dataclasses.replace(HOST.blocking, cache_bytes=1 << 20)
        )
        inputs = torch.empty(rows, width), torch.empty(hidden, width), torch.empty(width, hidden)
        program = program_of(lambda x, up, down: F.gelu(x @ up.T) @ down.T, *inputs, processor=processor)
        return [spec.kind for spec in program.kernels]

    assert kinds(4096, 32, 256) == ["Gemm+Gemm"]
    assert kinds(128, 768, 3072) == ["Gemm", "Gemm"]


def test_a_changing_batch(eagerly, lowered):
    block, parameters = inverted_residual(padding=1, stride=2), weights(24, 72, 16)
    compiled = torch.compile(block, backend="disc", options={"fallback": False})
    for batch in (5, 7):
        torch._dynamo.mark_dynamic(x := torch.randn(batch, 20, 18, 24), 0)
        torch.testing.assert_close(compiled(x, *parameters), block(x, *parameters), atol=1e-3, rtol=1e-4)
    [program] = lowered
    assert "Gemm+Depthwise+Gemm" in {spec.kind for spec in program.kernels}


def test_a_producer_computes_none_of_the_padding_that_its_reader_asks_for(eagerly, lowered):
    def block(x, filters, mask):
        hidden = F.conv1d(x.mT, filters, padding=3, groups=128).mT
        return F.layer_norm(hidden, (128,)).masked_fill(mask[..., None], 0)

    inputs = torch.randn(1, 900, 128), torch.randn(128, 1, 7), torch.rand(1, 900) > 0.8
    for x in inputs[::2]:
        torch._dynamo.mark_dynamic(x, 1)
    result = torch.compile(block, backend="disc", options={"fallback": False})(*inputs)
    torch.testing.assert_close(result, block(*inputs), atol=1e-4, rtol=1e-4)
    [program] = lowered
    assert "Depthwise+RowReduction" in {spec.kind for spec in program.kernels}
    # A rehearsal's sizes are all 0, which are no divisors.
    zeros = [torch.zeros(spec.stored_shape, dtype=spec.dtype) for spec in program.inputs]
    assert loaded_on(HOST, program)(*zeros)[0].shape == program.outputs[0].shape


def test_a_register_tile_reads_no_row_past_those_that_are_held():
    def layers(x, weight, filters):
        return F.conv1d(F.linear(x, weight).relu().mT, filters, stride=5000, groups=256).mT

    inputs = torch.randn(1, 100000, 8), torch.randn(256, 8), torch.randn(256, 1, 32)
    program = program_of(layers, *inputs)
    assert [spec.kind for spec in program.kernels] == ["Gemm+Depthwise"]
    torch.testing.assert_close(run_on(HOST, program, *inputs)[0], layers(*inputs), atol=1e-3, rtol=1e-4)


@each_processor
@pytest.mark.parametrize(("tile", "inputs", "outputs"), [(4, 19, 37), (2, 70, 70)])
def test_winograds_transform_runs_inside_its_products(eagerly, processor, tile, inputs, outputs, monkeypatch):
    monkeypatch.setattr(winograd, "cheapest_tile", lambda *_: tile)
    x = torch.randn(3, 29, 34, inputs)
    x[0, 5, 6, 1], x[2, 28, 33, 0] = 1e5, torch.nan  # the pixels around these are summed directly
    assert_fused(
        processor, lambda x, w: F.conv2d(last(x), w, padding=1).relu().movedim(1, -1),
        x, torch.randn(outputs, inputs, 3, 3), kind="WinogradTransform+WinogradGemm",
    )  # fmt: skip
