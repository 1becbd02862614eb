"""Annotations, and what the planner makes of them."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_disc
from support import assert_same, compile_whole, counting, with_gradients
from torch_disc import MemoryKind, PlacementError, annotate
from torch_disc.execution.compiled_graph import CompiledGraph
from torch_disc.execution.region import Region
from torch_disc.planning.placement import Kind
from torch_disc.planning.virtual_device import UNCONSTRAINED, Constraint, VirtualDevice, join

pytestmark = pytest.mark.cpu
needs_iree = pytest.mark.needs(compiler="iree")


@pytest.fixture
def plans(monkeypatch):
    made, make = [], CompiledGraph._make_plan
    monkeypatch.setattr(CompiledGraph, "_make_plan", lambda self: made.append(make(self)) or made[-1])
    return made


def compilers_of(plan, *names):
    return [d.device.compiler for node, d in plan.decisions.items() if node.name in names]


def regions(plan):
    return [node.op for node in plan.steps.nodes if isinstance(node.op, Region)]


def three_layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1},"


@pytest.mark.generic
class TestVirtualDevice:
    def test_equal_ones_are_one_object(self):
        pinned = VirtualDevice("cpu", memory="pinned_host")
        assert VirtualDevice() is UNCONSTRAINED
        assert VirtualDevice(torch_disc.get_accelerator("cpu"), memory=MemoryKind.PINNED_HOST) is pinned
        assert pickle.loads(pickle.dumps(pinned)) is copy.deepcopy(pinned) is pinned

    def test_joins_field_by_field(self):
        parts = [VirtualDevice(index=0), VirtualDevice(compiler="iree", index=0), UNCONSTRAINED]
        joined = join([Constraint.at(f"line {i}", part) for i, part in enumerate(parts)], "it")
        assert joined.device is VirtualDevice(index=0, compiler="iree")
        assert joined.origins == {"index": "line 0", "compiler": "line 1"}

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"accelerator": MemoryKind.PINNED_HOST}, "memory kind, not an accelerator"),
            ({"accelerator": "pinned_host"}, "memory kind, not an accelerator"),
            ({"accelerator": 0}, "Give its name"),
            ({"memory": "cpu"}, "no memory kind"),
            ({"index": -1}, "integer from 0"),
            ({"index": True}, "integer from 0"),
            ({"compiler": len}, "Give its name"),
        ],
    )
    def test_bad_fields(self, fields, message):
        with pytest.raises(torch_disc.ConfigurationError, match=message):
            annotate(torch.ones(1), **fields)


@pytest.mark.generic
def test_eager_is_unchanged():
    x, model = torch.randn(2, 8), three_layers()
    want, keys, signature = model(x), list(model.state_dict()), inspect.signature(model[2].forward)
    assert annotate(x, compiler="iree", memory="pinned_host") is x
    assert annotate(model[2], accelerator="cuda") is model[2]
    assert torch.equal(model(x), want)
    assert (list(model.state_dict()), inspect.signature(model[2].forward)) == (keys, signature)
    with pytest.raises(torch_disc.ConfigurationError, match="not a list"):
        annotate([x])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_the_annotation_and_uses_its_own_weights(duplicate, plans):
    original = annotate(nn.Linear(8, 8), compiler="aten")
    model, x = duplicate(original), torch.randn(2, 8)
    nn.init.zeros_(model.weight)
    assert_same(compile_whole(model)(x), model.bias.expand(2, 8))
    assert compilers_of(plans[0], "aten.addmm") == ["aten"]


@pytest.mark.parametrize("compiler", ["aten", pytest.param("iree", marks=needs_iree)])
def test_one_layer_is_pinned_forward_and_backward(compiler, plans):
    model, x = three_layers(), torch.randn(4, 8)
    annotate(model[2], compiler=compiler)
    with counting() as change:
        assert_same(with_gradients(compile_whole(model), x), with_gradients(model, x))
    forward, backward = plans
    assert compilers_of(forward, "aten.addmm") == ["xla", compiler, "xla"]
    assert compilers_of(backward, "aten.mm") == ["xla", "xla", compiler, compiler, "xla", "xla"]
    expected = ["xla", "xla"] if compiler == "aten" else ["xla", "iree", "xla"]
    assert [region.site.compiler for region in regions(forward)] == expected
    assert change.executions == len(regions(forward)) + len(regions(backward))
    assert not change.fallback_ops


class Broken(nn.Module):
    def forward(self, x):
        x = x.sin() * 2
        torch._dynamo.graph_break()
        return x.cos()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="Dynamo leaves such a module to eager")
def test_a_module_stays_pinned_across_a_graph_break_and_its_twin_does_not(plans):
    pinned, free, x = annotate(Broken(), compiler="aten"), Broken(), torch.randn(4)
    with counting() as change:
        assert_same(torch.compile(pinned, backend="disc")(x), free(x))
    assert [compilers_of(p, "aten.sin", "aten.mul", "aten.cos") for p in plans] == [["aten"] * 2, ["aten"]]
    assert change.executions == 0
    with counting() as change:
        torch.compile(free, backend="disc")(x)
    assert change.executions == 2


def test_annotating_a_compiled_model_takes_effect(plans):
    model, x = three_layers(), torch.randn(4, 8)
    compiled = compile_whole(model)
    compiled(x)
    annotate(model[0], compiler="aten")
    compiled(x)
    assert compilers_of(plans[-1], "aten.addmm") == ["aten", "xla", "xla"]


def test_a_checkpointed_module_stays_pinned(plans):
    model, x = three_layers(), torch.randn(4, 8)
    annotate(model[2], compiler="aten")
    compiled = compile_whole(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_same(with_gradients(compiled, x), with_gradients(model, x))
    assert [compilers_of(plan, "aten.addmm") for plan in plans] == [["xla", "aten", "xla"], ["xla", "aten"]]


def test_wrappers_and_containers_pass_an_annotation_on(plans):
    model, x = three_layers(), torch.randn(4, 8)
    annotate(nn.ModuleList([model[0], model[4]]), compiler="aten")
    compile_whole(model)(x)
    annotate(compile_whole(model[2]), compiler="aten")(x)
    assert [compilers_of(plan, "aten.addmm") for plan in plans] == [["aten", "xla", "aten"], ["aten"]]


def test_a_constraint_flows_back_to_the_previous_annotation(plans):
    def function(x):
        first = annotate(x.sin().exp(), compiler="xla")
        second = annotate(first.cos().t().tanh(), compiler="aten")
        return second.sigmoid()

    x = torch.randn(3, 4)
    assert_same(compile_whole(function)(x), function(x))
    names = ["aten.sin", "aten.exp", "aten.cos", "aten.tanh", "aten.sigmoid"]
    assert compilers_of(plans[0], *names) == ["xla", "xla", "aten", "aten", "xla"]
    filled = {d.device for node, d in plans[0].decisions.items() if node.name in names}
    assert filled == {VirtualDevice("cpu", 0, compiler, "device") for compiler in ("xla", "aten")}


def test_flow_stops_at_an_annotated_module(plans):
    model = three_layers()
    annotate(model[2], compiler="xla")
    compile_whole(lambda x: annotate(model(x), compiler="aten"))(torch.randn(4, 8))
    assert compilers_of(plans[0], "aten.addmm") == ["xla", "xla", "aten"]


def test_a_shared_op_in_conflict_names_both_lines():
    def function(x):
        shared = x.exp()
        left = annotate(shared.sin(), compiler="aten")
        right = annotate(shared.cos(), compiler="xla")
        return left + right

    with pytest.raises(PlacementError, match=r"disagree about aten\.exp") as caught:
        compile_whole(function)(torch.randn(4))
    first = function.__code__.co_firstlineno
    assert f"compiler='aten' at {__file__}:{first + 2}," in str(caught.value)
    assert f"compiler='xla' at {__file__}:{first + 3}," in str(caught.value)


@pytest.mark.parametrize(
    ("name", "one", "other"), [("compiler", "aten", "xla"), ("memory", "device", "pinned_host")]
)
def test_nested_modules_in_conflict_name_both_lines(name, one, other):
    model = three_layers()
    outer = next_line()
    annotate(model, **{name: one})
    inner = next_line()
    annotate(model[2], **{name: other})
    with pytest.raises(PlacementError) as caught:
        compile_whole(model)(torch.randn(4, 8))
    assert f"{one!r} at {outer}" in str(caught.value)
    assert f"{other!r} at {inner}" in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"accelerator": "abacus"}, "Unknown accelerator 'abacus'"),
        ({"compiler": "tvm"}, "no compiler 'tvm'"),
        ({"index": 3}, "has 1 cpu device"),
        ({"memory": "tape"}, "no memory kind"),
    ],
)
def test_a_place_that_does_not_exist_names_the_line(fields, message):
    line = next_line()
    compiled = compile_whole(lambda x: annotate(x.sin(), **fields))
    with pytest.raises(PlacementError, match=message) as caught:
        compiled(torch.randn(4))
    assert line in str(caught.value)


def test_fallback_is_a_decision_of_the_same_planner(plans):
    torch.compile(lambda x: torch.linalg.eigvals(x + 1), backend="disc")(torch.randn(3, 3))
    (fallback,) = [d for d in plans[0].decisions.values() if d.kind is Kind.FALLBACK]
    assert fallback.device is VirtualDevice("cpu", 0, "aten", "device")


@pytest.mark.parametrize("compiler", [None, "aten", pytest.param("iree", marks=needs_iree)])
def test_a_value_is_kept_in_pinned_memory(compiler, plans):
    def function(x):
        kept = annotate(x.sin().t(), memory=MemoryKind.PINNED_HOST, compiler=compiler)
        return kept, kept.cos()

    x = torch.randn(3, 4)
    kept, other = compile_whole(function)(x)
    assert_same((kept, other), function(x), check_stride=True)
    assert (MemoryKind.of(kept), MemoryKind.of(other)) == (MemoryKind.PINNED_HOST, MemoryKind.DEVICE)
    assert compilers_of(plans[0], "aten.sin") == [compiler or "xla"]
    *_, transfer, consumer = regions(plans[0])
    assert transfer.body.outputs[0] in consumer.body.inputs


def test_pinned_values_of_any_size():
    compiled = torch.compile(lambda x: annotate(x + 1, memory="pinned_host"), backend="disc", dynamic=True)
    for length in (6, 7, 6):
        x = torch.randn(2, length)
        assert_same(kept := compiled(x), x + 1)
        assert MemoryKind.of(kept) is MemoryKind.PINNED_HOST


def test_a_module_keeps_its_saved_activations_in_pinned_memory():
    model, x = three_layers(), torch.randn(4, 8)
    want = with_gradients(model, x)
    annotate(model, memory="pinned_host")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = with_gradients(compile_whole(model), x)
    assert_same(got, want)
    activations = [t for t in saved if t.shape == x.shape and not torch.equal(t, x)]
    assert {MemoryKind.of(t) for t in [*activations, got[0]]} == {MemoryKind.PINNED_HOST}
    assert len(activations) >= 2
    assert MemoryKind.of(got[1][0]) is MemoryKind.DEVICE


@pytest.mark.parametrize("fields", [{"compiler": "aten"}, {"memory": "pinned_host"}])
def test_an_annotated_value_still_aliases(fields):
    def function(x):
        h = x * 2
        annotate(h, **fields).add_(1)
        annotate(x, **fields).mul_(3)
        return h + 0, annotate(x, **fields)

    x, eager_x = torch.arange(4.0), torch.arange(4.0)
    got = compile_whole(function)(x)
    assert_same((got, x), (function(eager_x), eager_x))
    assert got[1].data_ptr() == x.data_ptr()
