"""Which executable serves a call, and which ones are built."""

import dataclasses
import random
import re
import sys
import warnings

import pytest
import torch
from torch import nn

import torch_disc
from support import assert_same, compile_whole, counting
from torch_disc import events
from torch_disc.errors import CompileError
from torch_disc.execution import building, executables, tiers
from torch_disc.execution.region import Region
from torch_disc.lowering.ir.graph import Size, leaves
from torch_disc.specs import Program
from torch_disc.traits import Trait

LOOSE = {"rtol": 1e-4, "atol": 1e-4}


def built(change):
    return change.compiles + change.disk_hits + change.memory_hits


def tiers_of(compiled, function, shapes):
    found = []
    for shape in shapes:
        x = torch.randn(shape)
        with counting() as change:
            assert_same(compiled(x), function(x), **LOOSE)
        found += change.tiers
        assert torch_disc.wait_for_compiles(300)
    return found


def test_a_larger_executable_serves_smaller_sizes():
    def f(x):
        return x.softmax(0).sum(1) / x.shape[1]

    with counting() as change:
        found = tiers_of(
            torch.compile(f, backend="disc", dynamic=True), f, [(40, 30), (2, 3), (9, 32), (48, 5)]
        )
    assert found == ["bucket"] * 4 and built(change) == 1


def test_it_stands_in_only_while_that_is_cheap():
    def f(x):
        return x.cos().softmax(0).flip(0).softmax(0).flip(0).softmax(0).sin().sum() * 0

    shapes = [2**20, 2**19, 2**19, 10, 11]
    with counting() as change:
        found = tiers_of(torch.compile(f, backend="disc", dynamic=True), f, shapes)
    assert found == ["bucket", "bucket", "bucket", "aten", "bucket"] and built(change) == 3


def test_sizes_that_shrink_as_a_symbol_grows_keep_their_own_buckets():
    def f(x):
        return torch.cat([x, x.new_ones(64 - x.shape[0]), x.new_ones(60 // (x.shape[0] // 5))]).softmax(0)

    with counting() as change:
        found = tiers_of(compile_whole(f, dynamic=True), f, [40, 33, 10, 16])
    assert found == ["bucket"] * 4 and built(change) == 2


def test_a_large_input_is_never_copied_into_a_bucket(monkeypatch):
    monkeypatch.setattr(tiers, "LARGE_COPY_BYTES", 4000)

    def f(x):
        return x.amax()

    with counting() as change:
        found = tiers_of(torch.compile(f, backend="disc", dynamic=True), f, [1100, 1101, *[1102] * 4])
    assert found == ["exact", *["aten"] * 4, "exact"] and change.input_copies == 0


class Encoder(nn.Module):
    def __init__(self, width=384, heads=12, layers=6):
        super().__init__()
        self.tokens, self.heads, self.layers = nn.Embedding(10, width), heads, layers
        self.mix, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 4 * width)
        self.down, self.norm = nn.Linear(4 * width, width), nn.LayerNorm(width)

    def forward(self, ids):
        x = self.tokens(ids)
        for _ in range(self.layers):
            q, k, v = self.mix(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            x = self.norm(x + nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            x = self.norm(x + self.down(nn.functional.gelu(self.up(x))))
        return x


@pytest.fixture(scope="module")
def encoder():
    """Its one region, traced and never compiled."""
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), events.collecting() as graphs:
        patch.setattr(Region, "run", Region.run_in_aten)
        compile_whole(Encoder(), dynamic=True)(torch.zeros(3, 7, dtype=torch.int64))
    (region,) = (node.op for node in graphs[0].plan().steps.nodes if isinstance(node.op, Region))
    return region


def simulate(region, shapes, has_kernels=True):
    """The limits of what a policy has built, and how many calls it left to ATen."""
    capabilities = dataclasses.replace(region.site.capabilities, traits={Trait.GENERATED_KERNELS})
    skipping = [label for label in region.body.labels().values() if has_kernels and "embedding" not in label]
    program = Program("", "", (), (), skipping=tuple(skipping))
    axes = region.body.nodes[0].outputs[0].tensor.shape[:2]
    order = [axes.index(symbol) for symbol in leaves(region.body.inputs, Size)]
    policy, loaded, missed = tiers.Policy(region.body, capabilities), [], 0
    for shape in shapes:
        values = [shape[axis] for axis in order]
        if policy.exact(values) not in loaded:
            serving, wanted = policy.choose(values, (), False)
            missed += serving is None
            if wanted:
                loaded.append(policy.revised(wanted, values, program))
                policy.note_loaded(loaded)
    return [tuple(variant.limits[order.index(axis)] for axis in range(2)) for variant in loaded], missed


@pytest.mark.parametrize("seed", range(5))
def test_two_changing_axes_share_a_few_wide_buckets(encoder, seed):
    sizes = random.Random(seed)
    limits, missed = simulate(encoder, [(sizes.randint(2, 32), sizes.randint(5, 256)) for _ in range(5000)])
    assert ((2, 32), (2, 256)) in limits and len(limits) <= 4 and missed <= 4


def test_longer_requests_grow_one_bucket(encoder):
    limits, _ = simulate(encoder, [(8, 100), (8, 500), (60, 100), (60, 500), (40, 300)])
    assert limits == [((2, 32), (2, 256)), ((2, 32), (2, 512)), ((2, 64), (2, 512))]


def test_a_closer_fit_is_built_only_where_it_pays(encoder):
    assert len(simulate(encoder, [(30, 200)] * 1000)[0]) == 1
    sizes = random.Random(0)
    limits, missed = simulate(encoder, [(8, 100), *((3, sizes.randint(20, 60)) for _ in range(1000))])
    assert ((2, 3), (2, 64)) in limits and len(limits) <= 3 and missed == 1


def test_small_calls_halve_a_bucket_that_would_take_too_much_memory(encoder, monkeypatch):
    monkeypatch.setattr(tiers, "ROOMY_BYTES", 8 << 20)
    assert simulate(encoder, [(2, 5), (3, 20), (8, 30)]) == ([((2, 8), (2, 64))], 1)


def test_a_wide_bucket_computes_the_true_sizes_alone():
    model = Encoder(width=128, heads=2, layers=2).requires_grad_(False)
    compiled = compile_whole(model, dynamic=True)
    with counting() as change:
        for shape in [(12, 100), (5, 256), (7, 201), (32, 40)]:
            ids = torch.randint(10, shape)
            assert_same(compiled(ids), model(ids), **LOOSE)
    assert change.tiers == {"bucket": 4} and built(change) == 1


def test_without_its_kernels_a_region_takes_narrow_buckets(encoder):
    assert simulate(encoder, [(8, 40)], has_kernels=False)[0] == [((2, 8), (2, 48))]


@pytest.mark.parametrize(("dtype", "buckets"), [(torch.float32, 1), (torch.float64, 2)], ids=str)
def test_the_lowering_tells_which_work_skips_padding(dtype, buckets):
    """No kernel takes a float64 convolution."""
    model = (
        nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 1)).to(dtype).requires_grad_(False)
    )
    compiled = compile_whole(model, dynamic=None)
    with counting() as change:
        for batch in (6, 14):
            torch._dynamo.mark_dynamic(x := torch.randn(batch, 64, 10, 10, dtype=dtype), 0)
            assert_same(compiled(x), model(x), **LOOSE)
    assert built(change) == buckets


def test_a_region_outlives_its_compilers_up_to_a_bound(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path))

    def f(x):
        return x.tanh() * 5

    compiled, python = torch.compile(f, backend="disc", dynamic=True), sys.executable
    compiled(torch.ones(10))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with warnings.catch_warnings(action="error", category=torch_disc.DiscWarning):
        assert tiers_of(compiled, f, [100] * (executables.MAX_CRASHES - 1)) == ["aten"] * 2
    monkeypatch.setattr(sys, "executable", python)
    assert tiers_of(compiled, f, [100, 100]) == ["aten", "bucket"]

    monkeypatch.setenv("PYTHONHOME", str(tmp_path))  # where Python finds no library, and ends at once
    with pytest.warns(torch_disc.DiscWarning, match="ended with status") as warned:
        assert tiers_of(compiled, f, [1000] * 5) == ["aten"] * 5
    assert len(warned) == 1


def test_a_failed_region_is_named_by_a_line_that_it_has(monkeypatch):
    def reject(*arguments):
        raise CompileError("No.")

    compiled = compile_whole(lambda x: x.t().sin().sum() * 3)
    result = compiled(torch.ones(2, 3, requires_grad=True))
    monkeypatch.setattr(building, "fetch", reject)
    with pytest.raises(torch_disc.UnsupportedError, match=re.escape(f"ends at {__file__}")):
        result.backward()
