import random

import pytest
import torch
from kernel_support import (
    HOST,
    assert_kernels,
    each_processor,
    needs_kernels,
    program_of,
    run_on,
    with_specials,
)

from support import assert_gradients_lowered, assert_same_error

pytestmark = needs_kernels


def messages(x, sources, targets, weights):
    return x.index_add(0, targets, x[sources] * weights[:, None])


def graph(rng, dtype=torch.int64):
    nodes, columns = rng.randint(3, 300), rng.choice([rng.randint(8, 40), rng.randint(41, 150)])
    edges = (1 << 16) // columns + rng.randint(1, 2000)
    return torch.randn(nodes, columns), *torch.randint(nodes, (2, edges), dtype=dtype), torch.rand(edges)


@each_processor
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_gathered_rows_are_never_stored(processor, dtype):
    rng = random.Random(f"{processor.name} {dtype}")
    x, *edges = graph(rng, dtype)
    program = assert_kernels(processor, messages, with_specials(x, rng), *edges, calls=["Scatter"])
    assert "stablehlo.gather" not in program.stablehlo


def test_a_gather_that_is_moved_is_read_as_moved():
    def mixed(x, index):
        rows = x[index]
        return x.index_add(0, index, rows + rows.T)

    assert_kernels(HOST, mixed, torch.randn(30, 256), torch.randint(30, (256,)), calls={"Scatter"})


def test_a_maximum():
    def largest(x, sources, targets, _):
        return x.index_reduce(0, targets, x[sources], "amax")

    rng = random.Random(0)
    x, *edges = graph(rng)
    assert_kernels(HOST, largest, with_specials(x, rng), *edges, calls=["Scatter"])


def test_an_embeddings_gradient_has_eagers_bits():
    def backward(grad, tokens):
        return torch.ops.aten.embedding_dense_backward(grad, tokens, 3000, 2, False)

    inputs = torch.randn(6, 50, 27), torch.randint(20, (6, 50)) * 157 + 2
    program = program_of(backward, *inputs)
    assert [spec.kind for spec in program.kernels] == ["Scatter"]
    assert torch.equal(run_on(HOST, program, *inputs)[0], backward(*inputs))


@pytest.mark.parametrize("bad", [-(1 << 40), 1 << 40])
def test_a_bad_position_touches_no_other_memory(bad):
    good = x, sources, targets, weights = graph(random.Random(0))
    sources, targets = sources.clone(), targets.clone()
    sources[5] = targets[7] = bad
    assert run_on(HOST, program_of(messages, *good), x, sources, targets, weights)[0].isfinite().all()
    assert_same_error(messages, good, (x, sources, good[2], weights))


def test_changing_sizes():
    assert_gradients_lowered(messages, *graph(random.Random(1)), dynamic=True, rtol=1e-4, atol=1e-4)
