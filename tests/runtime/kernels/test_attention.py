import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from kernel_support import (
    HOST,
    assert_kernels,
    each_processor,
    needs_kernels,
    stages_of,
    with_narrow_products,
)

from support import assert_lowered
from torch_disc.kernel_ir.schedule import Form
from torch_disc.kernel_ir.stages import Attention

pytestmark = needs_kernels

attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def reference(query, key, value, mask=None, is_causal=False):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT / math.sqrt(query.shape[-1]) + (0 if mask is None else mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, -math.inf)
    is_hidden = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(is_hidden, 0)
    return weights @ value, scores.logsumexp(-1).masked_fill(is_hidden[..., 0], 0)


def random_attention(processor, seed):
    rng = random.Random(f"{processor.name} {seed}")
    queries = rng.randint(1, 4) if seed % 3 == 0 else rng.choice([rng.randint(5, 40), rng.randint(41, 300)])
    keys, depth, heads = rng.randint(2, 250), rng.choice([5, 24, 64, 67]), rng.choice([1, 2])
    dtype, is_causal = rng.choice([torch.float32] * 3 + [torch.bfloat16]), seed % 4 == 1
    query = torch.randn(2, queries, heads * rng.choice([1, 3]), depth).to(dtype)
    inputs = [query, *torch.randn(2, 2, heads, keys, depth).to(dtype)]
    if seed % 2 == 0:
        mask = torch.randn(2, 1, rng.choice([1, queries]), keys).to(dtype)
        mask[torch.rand(mask.shape) < 0.3] = mask[1, 0, -1] = -math.inf
        inputs.append(mask)
    assert_kernels(
        processor,
        lambda q, k, v, mask=None: attention(q.transpose(1, 2), k, v, 0.0, is_causal, attn_mask=mask),
        *inputs,
        calls=["Attention"],
        reference=lambda q, *rest: reference(q.transpose(1, 2), *rest, is_causal=is_causal),
    )


@each_processor
@pytest.mark.parametrize("seed", range(6))
def test_random_sizes(processor, seed):
    random_attention(processor, seed)


@pytest.mark.exhaustive
@each_processor
@pytest.mark.parametrize("seed", range(6, 60))
def test_many_random_sizes(processor, seed):
    random_attention(processor, seed)


@pytest.mark.parametrize("queries", [2, 37])
@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("operand", range(3))
def test_nan_and_infinity_spread_as_in_the_formula(queries, special, operand):
    inputs = [torch.randn(1, 2, length, 16) for length in (queries, 120, 120)]
    inputs[operand][0, 1, 1, 3] = special
    assert_kernels(
        HOST, lambda *x: attention(*x)[0], *inputs, calls=["Attention"], reference=lambda *x: reference(*x)[0]
    )


@pytest.mark.parametrize("queries", [1, 37])
def test_a_row_masked_by_the_lowest_float_is_an_average(queries):
    query, key, value = (torch.randn(1, 2, length, 16) for length in (queries, 120, 120))
    mask = torch.full((1, 1, queries, 120), torch.finfo(torch.float32).min)
    assert_kernels(
        HOST,
        lambda q, k, v, mask: attention(q, k, v, attn_mask=mask)[0],
        *(query, key, value, mask),
        calls=["Attention"],
        reference=lambda q, k, v, mask: v.mean(2, keepdim=True).expand_as(q),
    )


def test_repeated_heads_are_read_where_they_lie():
    def grouped(query, both):
        key, value = (x[:, :, None].expand(1, 2, 3, 50, 16).reshape(1, 6, 50, 16) for x in both)
        return attention(query, key, value)[0]

    program = assert_kernels(
        HOST, grouped, torch.randn(1, 6, 1, 16), torch.randn(2, 1, 2, 50, 16), calls=["Attention"]
    )
    assert "stablehlo.broadcast" not in program.stablehlo and "stablehlo.slice" not in program.stablehlo


@each_processor
@pytest.mark.parametrize(
    ("queries", "keys", "used"), [(1, 1500, 1500), (3, 1500, 70), (1, 65, 64), (2, 300, 0)]
)
def test_a_long_cache_is_split_and_read_once_for_a_group_of_heads(processor, queries, keys, used):
    mask = torch.randn(2, 6, queries, keys).masked_fill(torch.arange(keys) >= used, -math.inf)
    inputs = torch.randn(2, 6, queries, 21), *torch.randn(2, 2, 2, keys, 21), mask
    program = assert_kernels(
        processor, lambda q, k, v, mask: attention(q, k, v, attn_mask=mask), *inputs, calls=["Attention"],
        reference=reference,
    )  # fmt: skip
    [each] = stages_of(program)
    assert each.stage.group == 3 and each.schedule.workspace is not None


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotary_attention(query, key, value, cos, sin, attend=attention):
    query, key = (rotated(x.transpose(1, 2), cos[-x.shape[1] :], sin[-x.shape[1] :]) for x in (query, key))
    return attend(query, key, value)[0]


def assert_rotary(processor, queries, keys, width, dtype=torch.float32, group=1):
    """Returns whether the kernel computes its queries, and its keys."""
    shapes = (2, queries, 2 * group, width), (2, keys, 2, width), (2, 2, keys, width), *[(keys, width)] * 2
    inputs = [(torch.randn(shape) / 1.5).to(dtype) for shape in shapes]
    wanted = functools.partial(rotary_attention, attend=reference)
    program = assert_kernels(processor, rotary_attention, *inputs, calls={"Attention"}, reference=wanted)
    [each] = stages_of(program, Attention)
    is_computed = [len(factor.terms) > 1 for factor in (each.stage.query, each.stage.key)]
    assert program.stablehlo.count("stablehlo.concatenate") == is_computed.count(False)
    return is_computed


@each_processor
@pytest.mark.parametrize(
    ("queries", "width", "dtype"), [(1, 64, torch.float32), (37, 32, torch.float32), (37, 96, torch.bfloat16)]
)
def test_rotary_embeddings_are_computed_as_they_are_read(processor, queries, width, dtype):
    assert assert_rotary(processor, queries, 50, width, dtype) == [True, True]


def test_keys_that_many_tasks_read_are_rotated_once():
    assert assert_rotary(HOST, 300, 300, 32, group=4) == [True, False]


@pytest.mark.parametrize("width", [16, 40])
def test_halves_that_are_not_whole_vectors_are_stored(width):
    assert assert_rotary(HOST, 20, 20, width) == [False, False]


@pytest.mark.parametrize("kept", [torch.float32, torch.int8], ids=str)
def test_keys_are_computed_from_a_cache_that_is_written_in_place(kept):
    def step(query, rows, keys, values, positions):
        keys.index_copy_(2, positions, (rows * 20).to(kept))
        return F.scaled_dot_product_attention(query, keys.float() / 32 * values[:, :, :1], values)

    query, rows = torch.randn(2, 2, 4, 2, 64)
    keys, values = (torch.randn(2, 4, 300, 64) * 20).to(kept), torch.randn(2, 4, 300, 64)
    assert_lowered(step, query, rows, keys, values, torch.tensor([5, 9]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("queries", "keys", "width"), [(5, 2, 32), (70, 131, 64), (33, 97, 90)])
def test_bfloat16_in_pairs(queries, keys, width, monkeypatch):
    processor, uses = with_narrow_products(monkeypatch)
    inputs = [torch.randn(2, 2, length, width).bfloat16() for length in (queries, keys, keys)]
    inputs[0][1, 1, 1, 3] = math.nan
    program = assert_kernels(
        processor, lambda q, *x: attention(q.relu(), *x, 0.0, True)[0], *inputs, calls=["Attention"],
        reference=lambda q, *x: reference(q.relu(), *x, is_causal=True)[0],
    )  # fmt: skip
    assert uses and [each.schedule.form for each in stages_of(program)] == [Form.PAIRS]
