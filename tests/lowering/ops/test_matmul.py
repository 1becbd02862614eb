import pytest
import torch
import torch.nn.functional as F

from support import assert_gradients_lowered, assert_lowered, assert_padded

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def layers(x, up, down, bias):
    hidden = F.linear(x, up, bias).relu()
    return F.layer_norm(x + F.linear(hidden, down), x.shape[-1:])


def weights(dtype=torch.float32):
    return [(torch.randn(shape) / 12).to(dtype) for shape in ((256, 128), (128, 256), (256,))]


@pytest.mark.parametrize("rows", [(1, 1), (2, 3), (1, 32), (5, 7), (3, 40)])
def test_linear_layers_of_few_and_many_rows(rows):
    assert_gradients_lowered(layers, torch.randn(*rows, 128), *weights(), **CLOSE)


@pytest.mark.parametrize("rows", [1, 20, 100])
def test_bfloat16_accumulates_in_float32(rows):
    x = torch.randn(rows, 128).bfloat16()
    assert_lowered(lambda x, up, _, bias: F.linear(x, up, bias), x, *weights(torch.bfloat16))


def test_any_number_of_rows():
    parameters = [torch.nn.Parameter(weight, requires_grad=False) for weight in weights()]
    assert_padded(layers, torch.randn(2, 11, 128), *parameters, **CLOSE)


def test_a_transposed_value_keeps_its_meaning_through_other_ops():
    def moves(x, y):
        z = x.permute(2, 0, 3, 1) * 2 + y
        joined = torch.cat([z[:, 1:], y], 1).flip(2)
        return (
            z.reshape(2, 2, 2, 5, 1, 3).sum((0, 3)),
            z.reshape(8, 15),
            F.pad(joined, (1, 0, 0, 2)).amax(1, keepdim=True),
            z.argmax(2),
            torch.where(z > 0, y, z).int(),
        )

    assert_lowered(moves, torch.randn(2, 3, 4, 5), torch.randn(4, 2, 5, 3))


SHALLOW = {
    "points": ((30_001, 3), (3, 3)),
    "points in columns": ((4, 4), (4, 20_001)),
    "a batch of points": ((5, 5_001, 3), (5, 3, 3)),
    "a shared matrix": ((5, 5_001, 3), (3, 3)),
    "tiny products": ((301, 4, 4), (301, 4, 4)),
    "short sums": ((301, 2, 20), (301, 20, 2)),
}


@pytest.mark.parametrize("shapes", SHALLOW.values(), ids=SHALLOW)
def test_many_short_sums_are_one_loop(lowered, shapes):
    assert_gradients_lowered(torch.matmul, *map(torch.randn, shapes), rtol=1e-4, atol=1e-3)
    assert not lowered[0].kernels and "dot_general" not in lowered[0].stablehlo


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_padding_reaches_no_short_sum(lowered, dtype):
    x = torch.randint(-3, 4, (301, 4, 4)).to(dtype)
    torch._dynamo.mark_static(x, [1, 2])
    assert_padded(lambda x: (x @ x.mT).amax(0), x, rtol=0, atol=0)
    assert "dot_general" not in lowered[-1].stablehlo


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("check", [assert_lowered, assert_padded])
@pytest.mark.parametrize(
    "shapes", [[(-1,), (-1,)], [(3, -1), (-1,)], [(-1,), (-1, 3)], [(1, -1), (-1, 1)]], ids=str
)
def test_a_few_long_sums_are_reductions(lowered, shapes, check, dtype):
    x, y = (torch.randint(-2, 3, [70_001 if n < 0 else n for n in shape]).to(dtype) for shape in shapes)
    check(torch.matmul, x, y, rtol=torch.finfo(dtype).eps, atol=0)
    assert "dot_general" not in lowered[-1].stablehlo


@pytest.mark.parametrize(
    "shapes", [[(70_001,), (70_001,)], [(3, 70_001), (70_001,)], *SHALLOW.values()], ids=str
)
def test_an_infinity_times_a_masks_zero_is_nan(shapes):
    x, mask = torch.ones(shapes[0]), torch.zeros(shapes[1], dtype=torch.bool)
    x.view(-1)[1] = torch.inf
    assert assert_lowered(lambda x, mask: x @ mask.float(), x, mask).isnan().any()


@pytest.mark.parametrize("shapes", SHALLOW.values(), ids=SHALLOW)
def test_a_sum_of_negative_zeros_is_positive(shapes):
    assert not assert_lowered(torch.matmul, torch.zeros(shapes[0]), -torch.ones(shapes[1])).signbit().any()
