"""ATen's quantized products, and torchao's models as `quantize_` leaves them."""

import pytest
import torch
from kernel_support import HOST
from torch import nn

import torch_disc
from support import assert_lowered, assert_padded, assert_same, compile_whole


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize("check", [assert_lowered, assert_padded])
def test_int_mm(check):
    check(lambda x, y: torch._int_mm(x, y), int8(7, 1203), int8(1203, 9))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="ATen takes uint8 from 2.12")
def test_int_mm_of_unsigned_rows():
    assert_lowered(lambda x, y: torch._int_mm(x, y), int8(7, 24).view(torch.uint8), int8(24, 9))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_weight_with_scales(dtype):
    inputs = torch.randn(6, 64).to(dtype), int8(24, 64), (torch.rand(24) / 500).to(dtype)
    assert_padded(lambda *x: torch._weight_int8pack_mm(*x), *inputs)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("features", [16, 176])  # ATen packs a narrow last block in another way
def test_int4_weight_as_aten_packs_it(kernels, features):
    def product(x, packed, scales):
        return torch._weight_int4pack_mm_for_cpu(x, packed, 32, scales)

    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (features, 1024)).int(), 1)
    inputs = torch.randn(3, 1024), packed, torch.randn(32, features, 2) / 100
    assert_same(compile_whole(product, kernels=kernels)(*inputs), product(*inputs), rtol=0, atol=1e-4)


def quantized(name, dtype):
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "int8": ao.Int8WeightOnlyConfig,
        "by group": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int8 activations": ao.Int8DynamicActivationInt8WeightConfig,
        "int4": lambda: pytest.importorskip(
            "torchao.prototype.quantization.int4"
        ).PrototypeInt4WeightOnlyConfig(32),
    }
    model = nn.Sequential(nn.Linear(320, 224), nn.ReLU()).to(dtype)
    ao.quantize_(model, configs[name]())
    return model


@pytest.mark.parametrize("name", ["int8", "by group", "int8 activations", "int4"])
@pytest.mark.parametrize(
    ("check", "rows", "dtype", "error"),
    [(assert_lowered, 1, torch.bfloat16, 2e-2), (assert_padded, 21, torch.float32, 1e-5)],
)
@torch.no_grad()
def test_a_torchao_weight_is_read_as_it_is_stored(lowered, name, check, rows, dtype, error):
    check(quantized(name, dtype), torch.randn(1, rows, 320).to(dtype), rtol=0, atol=error)
    assert lowered  # a bucket is lowered again if its padding proves dearer than was thought
    widened = [
        f"{shape}x{kind}>" for shape in ("224x320", "320x224", "224x10x32") for kind in ("f32", "bf16", "i32")
    ]
    assert not HOST or not any(text in program.stablehlo for text in widened for program in lowered)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torchao takes this path from torch 2.12")
@pytest.mark.parametrize("is_exported", [False, True])
@torch.no_grad()
def test_torchaos_path_for_vnni_reads_the_weight_once(lowered, monkeypatch, tmp_path, is_exported):
    model = quantized("int8 activations", torch.float32)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: True)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    x = torch.randn(2, 320)
    if is_exported:
        torch_disc.export(model, (x,), tmp_path / "model.disc")
        torch.testing.assert_close(torch_disc.load(tmp_path / "model.disc")(x), model(x))
    else:
        assert_lowered(model, x)
    [program] = lowered
    assert "ui8" not in program.stablehlo and "aten.sum" not in program.stablehlo
