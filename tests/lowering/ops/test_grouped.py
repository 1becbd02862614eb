import pytest
import torch
from kernel_support import assert_kernels, each_processor, needs_kernels

from support import assert_gradients_lowered, assert_lowered, assert_padded, assert_same, compile_whole

CLOSE = {"rtol": 2e-2, "atol": 5e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape).bfloat16()


def ends_of(*sizes):
    return torch.tensor(sizes).cumsum(0).int()


def by_rows(x, weights, ends):
    return torch._grouped_mm(x, weights.mT, ends)


def reference(x, weights, ends):
    parts = x.tensor_split(ends.clamp(0, len(x)).cummax(0)[0].tolist())
    return torch.cat([*map(torch.matmul, parts, weights.mT), x.new_zeros(len(parts[-1]), weights.size(1))])


@needs_kernels
@each_processor
def test_groups_of_every_height_and_rows_in_none(processor):
    inputs = random(420, 40), random(6, 301, 40), ends_of(1, 0, 400, 3, 9, 0)
    assert_kernels(processor, by_rows, *inputs, calls=["GroupedProduct"], reference=reference)


@pytest.mark.parametrize("kernels", [True, False])
def test_no_end_leads_out_of_the_rows(kernels):
    inputs = random(50, 16), random(5, 8, 16), torch.tensor([-3, 40, 7, 999, 45]).int()
    assert_same(compile_whole(by_rows, kernels=kernels)(*inputs), reference(*inputs), **CLOSE)


def test_a_changing_number_of_rows():
    def product(x, ends):
        return torch._grouped_mm(x, weights, ends)

    weights = torch.nn.Parameter(random(3, 16, 24), requires_grad=False)
    assert_padded(product, random(21, 16), ends_of(2, 0, 19), **CLOSE)


def test_gradients():
    assert_gradients_lowered(by_rows, random(64, 16), random(3, 24, 16), ends_of(48, 0, 16), **CLOSE)


def test_groups_of_columns_and_plain_batches():
    def both(x, y, z, ends):
        return torch._grouped_mm(x, y, ends), torch._grouped_mm(x, z)

    assert_lowered(both, random(2, 8, 16), random(16, 40), random(2, 16, 8), ends_of(8, 32), **CLOSE)


@torch.no_grad()
def test_a_mixture_of_experts_from_transformers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=8, num_hidden_layers=1, initializer_range=0.2, **sizes)
    experts = transformers.MixtralModel(config).eval().bfloat16().layers[0].mlp
    assert_lowered(experts, random(1, 5, 32), **CLOSE)
