import math

import pytest
import torch
import torch.nn.functional as F
from kernel_support import (
    HOST,
    assert_kernels,
    at_any_size,
    each_processor,
    loaded_on,
    needs_kernels,
    program_of,
    run_on,
)

from support import assert_gradients_lowered, compile_whole
from torch_disc.lowering.kernels import calls
from torch_disc.lowering.kernels.match import winograd

pytestmark = needs_kernels

KINDS = {"WinogradTransform", "WinogradGemm", "WinogradGradient"}
INPUTS, OUTPUTS, IMAGE = 67, 37, (19, 18)


@pytest.fixture(params=[2, 4])
def tile(request, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    monkeypatch.setattr(winograd, "cheapest_tile", lambda *_: request.param)
    return request.param


def layer(x, weight, bias, grad):
    """The result, and the gradients of the input and the weight."""
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    gradients = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [True, True, False])
    return torch.ops.aten.convolution(x, weight, bias, *geometry), *gradients[:2]


def operands():
    shapes = (3, INPUTS, *IMAGE), (OUTPUTS, INPUTS, 3, 3), (OUTPUTS,), (3, OUTPUTS, *IMAGE)
    return list(map(torch.randn, shapes))


def plain(x, weight, bias, grad):
    pass


def fill_under_a_masked_loss(x, weight, bias, grad):
    x[..., 10:], grad[..., 9:] = -1e9, 0


def fill_under_one_tap(x, weight, bias, grad):
    x[..., 10:, :], grad[..., 10:, :] = -9999, 0


def outliers(x, weight, bias, grad):
    x[0, 66, 5, 6], x[2, 0, 18, 17], grad[1, 36, 7, 3] = 1e5, -3e30, 1e7


def fill_that_is_alone_in_its_channel(x, weight, bias, grad):
    x[:, :20][torch.rand(3, 20, *IMAGE) < 0.01] = -9999
    x[0, 34, 0, 5], x[1, 50, 9, 9] = -9999, -9999
    grad.relu_()


def tiny_values(x, weight, bias, grad):
    x *= 1e-20
    x[..., 10:], grad[..., 9:], bias[:] = 1e-14, 0, 0


def islands(x, weight, bias, grad):
    x *= torch.rand(3, 1, *IMAGE) < 0.05
    grad *= torch.rand(3, 1, *IMAGE) < 0.05


def fill_that_a_masked_weight_ignores(x, weight, bias, grad):
    x[..., 11:, :], weight[:, :, 2] = 1e8, 0


def fill_in_a_channel_of_small_values(x, weight, bias, grad):
    x[:, 0], weight[:, 0] = 1e7, weight[:, 0] * 1e-7
    x[:, 1:, :, 10:] = 1e6


def specials(x, weight, bias, grad):
    x[0, 66, 5, 6], x[1, 3, 8, 8], x[1, 4, 9, 9], x[2, :, :9] = math.nan, math.inf, -math.inf, math.nan
    grad[0, 5, 12, 12], grad[1, 36, 3, 4] = math.inf, math.nan


CHANGES = [
    plain,
    fill_under_a_masked_loss,
    fill_under_one_tap,
    outliers,
    tiny_values,
    islands,
    fill_that_a_masked_weight_ignores,
    fill_in_a_channel_of_small_values,
    specials,
]


@each_processor
@pytest.mark.parametrize("tile", [pytest.param(2, marks=pytest.mark.exhaustive), 4], indirect=True)
def test_each_error_follows_the_terms_of_its_own_sum(processor, tile):
    assert_errors_are_local(processor)


@pytest.mark.parametrize("tile", [2], indirect=True)
def test_small_tiles_on_the_host(tile):
    assert_errors_are_local(HOST)


def assert_errors_are_local(processor):
    program = program_of(layer, *operands())
    assert {kind for spec in program.kernels for kind in spec.kind.split("+")} >= KINDS
    run = loaded_on(processor, program)
    for change in CHANGES:
        change(*(inputs := operands()))
        wanted = layer(*(x.double() for x in inputs))
        sizes = layer(*(x.double().abs() for x in inputs))
        for got, want, size in zip(run(*inputs), wanted, sizes, strict=True):
            is_finite = want.isfinite()
            torch.testing.assert_close(got[~is_finite].double(), want[~is_finite], equal_nan=True)
            # The sum of a few terms may have the error of the typical one at its pixel.
            size = torch.maximum(size, size.nan_to_num(0, 0).median(1, keepdim=True).values)
            assert ((got - want).abs() <= 1e-5 * size)[is_finite].all(), change.__name__


@pytest.mark.parametrize("tile", [4], indirect=True)
def test_a_lone_outlier_in_a_transposed_layers_input(tile):
    def of_weight(grad, weight, x):
        geometry = [1, 1], [1, 1], [1, 1], True, [0, 0], 1
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [False, True, False])[1]

    grad, weight, _, x = operands()
    x[0, 3, 0, 5], x[1, 9, 7, 7], x[2, 20, 9, 3] = -9999, -9999, -9999
    program, inputs = program_of(of_weight, grad, weight, x), (grad, weight, x)
    assert "WinogradGradient" in {spec.kind for spec in program.kernels}
    want, size = of_weight(*(x.double() for x in inputs)), of_weight(*(x.double().abs() for x in inputs))
    assert ((run_on(HOST, program, *inputs)[0] - want).abs() <= 1e-6 * size).all()


def test_a_window_of_zeros_gives_exactly_the_bias(tile):
    islands(*(inputs := operands()))
    result, *_ = run_on(HOST, program_of(layer, *inputs), *inputs)
    is_empty = F.max_pool2d(inputs[0].abs().amax(1), 3, 1, 1) == 0
    assert is_empty.any() and (result.movedim(1, 3)[is_empty] == inputs[2]).all()


@pytest.mark.parametrize("tile", [4], indirect=True)
def test_ordinary_activations_are_not_summed_directly(tile):
    """A direct sum of small integers is exact, whereas the transforms round."""
    x, *others = ((x * 3).round() for x in operands())
    results = run_on(HOST, program_of(layer, x, *others), x.relu(), *others)
    assert all((got != got.round()).any(1).all() for got in results)


@pytest.mark.parametrize("tile", [4], indirect=True)
def test_the_number_of_threads_changes_no_bit(tile, monkeypatch):
    inputs = operands()
    fill_under_a_masked_loss(*inputs)
    shared = run_on(HOST, program_of(layer, *inputs), *inputs)
    emit = calls.Call.emit
    monkeypatch.setattr(calls.Call, "emit", lambda call, stage, _, *rest: emit(call, stage, 0, *rest))
    torch.testing.assert_close(run_on(HOST, program_of(layer, *inputs), *inputs), shared, rtol=0, atol=0)


@pytest.mark.parametrize(("tile", "padding"), [(2, (0, 2)), (4, (3, 0))], ids=str, indirect=["tile"])
def test_other_paddings(tile, padding):
    def function(x, weight):
        result = F.conv2d(x, weight, padding=padding)
        geometry = [1, 1], padding, [1, 1], False, [0, 0], 1
        gradients = torch.ops.aten.convolution_backward(
            result, x, weight, None, *geometry, [True, True, False]
        )
        return result.relu(), *gradients[:2]

    assert_kernels(HOST, function, *operands()[:2], calls=KINDS, tolerance=1e-5)


@pytest.mark.parametrize(("tile", "special"), [(2, math.inf), (4, math.nan), (4, 2e37)], indirect=["tile"])
def test_eagers_infinities(tile, special):
    x, weight = torch.randn(1, 8, 11, 10), torch.randn(8, 8, 3, 3) / 9
    x[0, 3, 5, 4:6] = torch.tensor([special, -special if special < math.inf else 1])
    with at_any_size():
        assert_gradients_lowered(lambda x, w: F.conv2d(x, w, padding=1), x, weight, rtol=1e-3, atol=1e-4)


def test_about_as_accurate_as_eager(tile):
    x, weight = torch.randn(1, 64, 12, 12), torch.randn(64, 64, 3, 3) / 24
    exact = F.conv2d(x.double(), weight.double(), padding=1)
    eager, compiled = (
        f(x, weight, padding=1) for f in (F.conv2d, compile_whole(lambda *a, **k: F.conv2d(*a, **k)))
    )
    assert (compiled - exact).std() < {2: 2, 4: 4}[tile] * (eager - exact).std()
