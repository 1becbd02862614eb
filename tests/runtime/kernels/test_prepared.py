"""Weights that kernels pack once, under `freeze` and in a loaded export."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from kernel_support import HOST, each_processor, loaded_on, needs_kernels, program_of, registered, run_on

import torch_disc
from torch_disc.kernel_ir.graph import Memory, from_spec
from torch_disc.runtime.kernels import loader
from torch_disc.runtime.kernels.directory import new_directory

pytestmark = needs_kernels


def gated(x, up, gate, other):
    return F.linear(x, up) * F.linear(x, gate).tanh(), x @ other


CASES = {
    "products": (gated, (70, 801), (37, 801), (37, 801), (801, 21)),
    "groups": (lambda x, w: F.conv2d(x, w, stride=2, groups=2), (2, 38, 11, 10), (42, 19, 2, 3)),
    "winograd": (lambda x, w: F.conv2d(x, w, padding=1), (2, 99, 11, 10), (101, 99, 3, 3)),
    "depthwise": (lambda x, w: F.conv2d(x, w, groups=333), (2, 333, 7, 6), (333, 1, 5, 5)),
}


def prepares(program):
    buffers = (
        buffer for spec in program.kernels for each in from_spec(spec).stages for buffer in each.buffers
    )
    return any(buffer.memory is Memory.PREPARED for buffer in buffers)


def entries(directory):
    return int(directory[1:].count_nonzero())


@each_processor
@pytest.mark.parametrize("name", CASES)
def test_later_calls_read_the_packed_copy_and_get_the_same_bits(name, processor):
    function, *shapes = CASES[name]
    x, *weights = map(torch.randn, shapes)
    wanted = run_on(processor, program_of(function, x, *weights, processor=processor), x, *weights)
    program = program_of(function, x, *weights, processor=processor, frozen=range(1, len(shapes)))
    # With no guards, since those would move the directory.
    run, kept = loaded_on(processor, program, unguarded), new_directory()
    torch.testing.assert_close(run(x, *weights, kept), wanted, rtol=0, atol=0)
    assert entries(kept) == 1
    torch.testing.assert_close(run(x, *map(torch.zeros_like, weights), kept), wanted, rtol=0, atol=0)
    # A copy of a directory is never followed. Each of its calls packs again, with guards here.
    torch.testing.assert_close(run_on(processor, program, x, *weights, kept.clone()), wanted, rtol=0, atol=0)
    assert not run(x, *map(torch.zeros_like, weights), kept.clone())[0].any()


def unguarded(spec, processor):
    return registered(spec, processor, lambda run: run)


def test_a_weight_that_depends_on_an_input_is_not_prepared():
    x, weight = torch.randn(70, 40), torch.randn(40, 40)
    assert prepares(program_of(lambda x, w: x @ w.flip(0), x, weight, frozen=[1]))
    assert not prepares(program_of(lambda x, w: x @ (w.flip(0) * x[0]), x, weight, frozen=[1]))
    assert not prepares(program_of(lambda x, w: x @ w, x[:2], weight, frozen=[1]))


def test_parts_of_one_weight_are_kept_apart():
    def function(x, w):
        return ((x @ w[:40]).sin().flip(0) @ w[40:]).flip(0) @ w[:40].T

    x, weight = torch.randn(70, 40), torch.randn(80, 40) / 6
    run, kept = loaded_on(HOST, program_of(function, x, weight, frozen=[1]), unguarded), new_directory()
    for _ in range(2):
        torch.testing.assert_close(run(x, weight, kept)[0], function(x, weight), rtol=1e-4, atol=1e-4)


def layers():
    return torch.nn.Sequential(torch.nn.Linear(96, 800), torch.nn.GELU(), torch.nn.Linear(800, 96)).eval()


@torch.no_grad()
def test_freeze_prepares_each_instance_and_follows_its_changes(lowered, monkeypatch):
    released, release = [], loader.release_prepared
    monkeypatch.setattr(loader, "release_prepared", lambda at: released.append(at) or release(at))
    call = torch.compile(
        lambda model, x: model(x), backend="disc", options={"freeze": True, "fallback": False}
    )
    models, x = [layers(), layers()], torch.randn(70, 96)
    with ThreadPoolExecutor(3) as pool:
        call(models[0], x)
        for model, result in zip(
            models * 3, pool.map(torch.no_grad()(lambda m: call(m, x)), models * 3), strict=True
        ):
            torch.testing.assert_close(result, model(x))
    assert prepares(lowered[0]) and not released
    models[0][2].weight.data.neg_()
    torch.testing.assert_close(call(models[0], x), models[0](x))
    assert len(released) == 1
    del models[:], model
    gc.collect()
    assert len(released) == 3


@torch.no_grad()
def test_freeze_reads_the_weights_of_few_rows_where_they_lie(lowered):
    model, x = layers(), torch.randn(32, 96)
    compiled = torch.compile(model, backend="disc", options={"freeze": True})
    compiled(x)
    model[0].weight.data[1, 1] = 9
    torch.testing.assert_close(compiled(x), model(x))
    assert lowered[0].kernels and not prepares(lowered[0])


@torch.no_grad()
def test_by_default_nothing_is_kept(lowered):
    torch.compile(layers(), backend="disc")(torch.randn(70, 96))
    assert lowered[0].kernels and not prepares(lowered[0])


@torch.no_grad()
def test_the_executables_of_a_loaded_export_share_one_copy(tmp_path):
    model, length = layers(), torch.export.Dim("length", min=8, max=32)
    torch_disc.export(model, (torch.randn(20, 96),), tmp_path / "model.disc", dynamic_shapes=({0: length},))
    loaded = torch_disc.load(tmp_path / "model.disc")
    for x in map(torch.randn, [(30, 96), (9, 96), (30, 96)]):
        torch.testing.assert_close(loaded(x), model(x))
        assert entries(loaded._directory) == 2


@torch.no_grad()
def test_a_growing_batch_reads_no_weight_that_was_never_packed(lowered):
    weight = torch.nn.Parameter(torch.randn(4, 64, 64) / 8)
    compiled = torch.compile(
        lambda x: x @ weight, backend="disc", options={"freeze": True, "fallback": False}
    )
    for batch in (5, 7):
        torch._dynamo.mark_dynamic(x := torch.randn(batch, 4, 70, 64), 0)
        torch.testing.assert_close(compiled(x), x @ weight)
    assert len(lowered) == 1 and lowered[0].kernels


def test_a_weight_that_batches_share_is_not_repeated():
    x, weight = torch.randn(3, 4, 70, 64), torch.randn(4, 64, 64)
    assert prepares(program_of(torch.matmul, x[0], weight, frozen=[1]))
    assert not prepares(program_of(torch.matmul, x, weight, frozen=[1]))


@pytest.mark.parametrize("shape", [(768, 768), (256, 256), (512, 96)], ids=str)
@torch.no_grad()
def test_freeze_sees_a_head_that_was_pruned_through_data(shape):
    layer, x = torch.nn.Linear(*shape), torch.randn(70, shape[0])
    compiled = torch.compile(layer, backend="disc", options={"freeze": True, "fallback": False})
    compiled(x)
    for part in (*layer.weight.data.chunk(8, 1)[1::2], *layer.weight.data.chunk(8, 0)[1::2]):
        part.zero_()
        torch.testing.assert_close(compiled(x), layer(x))


@torch.no_grad()
def test_freeze_sees_a_tap_that_was_cleared_through_data():
    layer, x = torch.nn.Conv2d(256, 256, 3), torch.randn(1, 256, 5, 5)
    compiled = torch.compile(layer, backend="disc", options={"freeze": True, "fallback": False})
    compiled(x)
    for tap in layer.weight.data.flatten(2).unbind(2):
        tap.zero_()
        torch.testing.assert_close(compiled(x), layer(x), rtol=1e-4, atol=1e-4)
