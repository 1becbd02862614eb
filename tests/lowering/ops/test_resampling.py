import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd

import torch_disc
from support import assert_gradients_lowered, assert_lowered, assert_padded, assert_same, joined


@pytest.mark.parametrize("antialias", [False, True])
def test_interpolate(antialias):
    modes = ("bilinear", "bicubic") if antialias else ("nearest", "nearest-exact")

    def function(x):
        return [
            *(F.interpolate(x, (3, 13), mode=mode, antialias=antialias) for mode in modes),
            F.interpolate(x, scale_factor=(1.7, 0.6), mode="bilinear", antialias=antialias),
            F.interpolate(x, (4, 9), mode="bilinear", align_corners=True, antialias=antialias),
        ]

    assert_gradients_lowered(joined(function), torch.randn(2, 2, 8, 9), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("mode", "rank"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3)])
def test_grid_sample(mode, rank):
    settings = [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)]

    def function(x, grid):
        return [F.grid_sample(x, grid, mode, padding, align) for padding, align in settings]

    x, grid = torch.randn(2, 3, *(4, 5, 3)[:rank]), torch.randn(2, *(3, 4, 2)[:rank], rank) * 2
    assert_gradients_lowered(joined(function), x, grid, rtol=1e-4, atol=1e-4)


def test_symbolic_sizes():
    def function(x, grid):
        return F.grid_sample(x, grid, align_corners=False), F.interpolate(x, scale_factor=2.0)

    assert_padded(function, torch.randn(2, 3, 5, 7), torch.randn(2, 6, 9, 2))


def test_patches():
    def function(x):
        patches = F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=2)
        return patches, F.fold(patches, x.shape[2:], (2, 3), dilation=(2, 1), padding=1, stride=2)

    assert_gradients_lowered(joined(function), torch.randn(2, 2, 5, 6))


def test_pytorch_still_resizes_corner_by_corner():
    """Once it does not, torch_private/resizing.py can go."""
    traced = []
    backend = aot_autograd(fw_compiler=lambda graph, _: traced.append(graph.code) or graph)
    torch.compile(lambda x: F.interpolate(x, 4, mode="trilinear"), backend=backend)(torch.ones(1, 1, 2, 2, 2))
    assert traced[0].count("aten._unsafe_index.") == 8


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_linear_resizing_keeps_the_type_and_the_layout(dtype, dynamic):
    def resize(x):
        return F.interpolate(x, scale_factor=(2, 1.5, 0.5), mode="trilinear")

    x = torch.randint(8, (2, 3, 5, 6, 14)).to(dtype).contiguous(memory_format=torch.channels_last_3d)
    assert assert_lowered(resize, x, dynamic=dynamic, rtol=1e-2, atol=1e-5).stride() == resize(x).stride()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, pytest.param(torch.channels_last, marks=pytest.mark.exhaustive)]
)
def test_nearest_and_cubic_resizing(layout, dynamic):
    def resize(x):
        return [
            F.interpolate(x, scale_factor=(2, 4)),
            F.interpolate(x, scale_factor=(1, 2), mode="nearest-exact"),
            F.interpolate(x, scale_factor=2.1),
            F.interpolate(x[:, :, 0], scale_factor=2),
            F.interpolate(x, scale_factor=(2, 0.7), mode="bicubic"),
            F.interpolate(x, (9, 4), mode="bicubic", align_corners=True),
        ]

    x = torch.randn(2, 3, 11, 13).contiguous(memory_format=layout)
    got = assert_lowered(resize, x, dynamic=dynamic, rtol=1e-5, atol=1e-5)
    assert [y.stride() for y in got] == [y.stride() for y in resize(x)]
    assert_gradients_lowered(joined(resize), x, dynamic=dynamic, rtol=1e-4, atol=1e-4)


def test_a_scale_that_keeps_the_size_moves_no_pixel():
    def resize(x):
        return F.interpolate(x, scale_factor=(1.1, 1.5), mode="bilinear")

    assert_gradients_lowered(resize, torch.randn(1, 2, 5, 6))


def test_linear_resizing_keeps_an_infinity():
    x = torch.ones(1, 1, 8, 8)
    x[0, 0, 4, 4] = -torch.inf
    assert assert_lowered(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), x).isinf().sum() == 16


def test_resizing_by_one_makes_a_copy():
    x = torch.randn(1, 2, 3, 4)
    assert assert_lowered(lambda x: F.interpolate(x, scale_factor=1), x).data_ptr() != x.data_ptr()


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="eager then uses floats")
@pytest.mark.parametrize(
    ("channels", "dynamic"), [(3, False), pytest.param(5, True, marks=pytest.mark.exhaustive)]
)
def test_resizing_bytes_is_exact(channels, dynamic):
    def resize(x):
        settings = [
            {"size": (7, 40)},
            {"scale_factor": (1.7, 1.01)},
            {"size": (30, 9), "align_corners": True},
        ]
        return [F.interpolate(x, mode=mode, **own) for mode in ("bilinear", "bicubic") for own in settings]

    assert_lowered(resize, torch.randint(256, (2, channels, 19, 23), dtype=torch.uint8), dynamic=dynamic)


def test_an_export_resizes_as_eager_does(tmp_path):
    def resize(x):
        return F.interpolate(x, scale_factor=(1.1, 2), mode="bilinear")

    x = torch.randn(2, 1, 5, 8)
    x[1, 0, 0, 4] = -torch.inf
    torch_disc.export(resize, (x,), tmp_path / "resize.disc")
    got = torch_disc.load(tmp_path / "resize.disc")(x)
    assert_same(got[0], resize(x)[0])
    assert got[1, 0, 0].isinf().sum() == 4


@pytest.mark.parametrize(("size", "gathers"), [((23, 31), 2), ((3, 131), 1)])
def test_nearest_goes_by_axes_only_if_each_grows(lowered, size, gathers):
    assert_gradients_lowered(lambda x: F.interpolate(x, size), torch.randn(2, 3, 10, 12))
    assert lowered[0].stablehlo.count('"stablehlo.gather"') == gathers
