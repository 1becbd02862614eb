import pytest
import torch

import torch_disc
from support import assert_lowered, assert_same, compile_whole, counting
from torch_disc import ConfigurationError, DiscWarning, UnsupportedError, hlo

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("restored_rules")


@torch.library.custom_op("extending::scaled", mutates_args=())
def scaled(x: torch.Tensor, b: torch.Tensor, factor: float = 2.0, *, out_shift: float = 1.0) -> torch.Tensor:
    return x * factor + b + out_shift


scaled.register_fake(lambda x, b, factor=2.0, *, out_shift=1.0: torch.empty_like(x))


@torch.library.custom_op("extending::mixture", mutates_args=())
def mixture(x: torch.Tensor, w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    y = torch.cat([x[:, 2:], x[:, :2].erf()], -1) @ w
    p = y.softmax(-1)
    return torch.where(p == p.amax(-1, keepdim=True), 0, p).T.reshape(-1), y.abs().sqrt().tanh().clamp(
        0.2, 0.8
    ).log()


mixture.register_fake(lambda x, w: (x.new_empty(x.shape[0] * 3), x.new_empty(x.shape[0], 3)))


@torch.library.custom_op("extending::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x += 1


def model(x):
    return scaled(x.sin(), x, out_shift=3.0).cos()


def rule(x, b, factor, *, out_shift):
    return x * factor + b + out_shift


def test_an_unknown_op_splits_the_region():
    with counting() as change:
        compile_whole(model, fallback=True)(torch.randn(4))
    assert (change.executions, change.fallback_ops) == (2, {"extending.scaled": 1})


@pytest.mark.parametrize("register", ["register_lowering", "register_decomposition"])
@pytest.mark.parametrize("op", [scaled, torch.ops.extending.scaled, "extending::scaled"], ids=type)
def test_a_registered_op_fuses(register, op):
    assert getattr(torch_disc, register)(op)(rule) is rule
    with counting() as change:
        assert_lowered(model, torch.randn(4))
    assert change.executions == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_public_operations(dynamic):
    @torch_disc.register_lowering(mixture)
    def _(x, w):
        parts = [hlo.narrow(x, -1, 2, 2), hlo.elementwise("chlo.erf", hlo.narrow(x, 1, 0, 2))]
        y = hlo.matmul(hlo.concatenate(parts, -1), w)
        e = hlo.exp(y - hlo.max(y, -1, keepdim=True))
        p = e / hlo.sum(e, [-1], keepdim=True)
        p = hlo.where(hlo.eq(y, hlo.max(y, -1, keepdim=True)), 0, p)
        bounded = hlo.minimum(hlo.maximum(hlo.tanh(hlo.sqrt(hlo.elementwise("abs", y))), 0.2), 0.8)
        return hlo.reshape(hlo.permute(p, [-1, 0]), [-1]), hlo.log(bounded)

    with counting() as change:
        assert_lowered(lambda x, w: mixture(x, w), torch.randn(7, 4), torch.randn(4, 3), dynamic=dynamic)
    assert change.tiers == {"bucket" if dynamic else "exact": 1}


@pytest.mark.parametrize(
    ("register", "first", "second"),
    [("register_lowering", hlo.exp, hlo.tanh), ("register_decomposition", torch.exp, torch.tanh)],
)
def test_a_rule_replaces_the_built_in_one_and_no_cache_hides_it(register, first, second):
    x = torch.randn(5)
    assert_lowered(torch.sin, x)
    for function, meaning in [(first, torch.exp), (second, torch.tanh)]:
        getattr(torch_disc, register)(aten.sin)(function)
        torch._dynamo.reset()
        assert_same(compile_whole(torch.sin)(x), meaning(x))


def test_a_lowering_replaces_a_built_in_decomposition():
    torch_disc.register_lowering("aten.bernoulli.default")(lambda p, *, generator: p + 1)
    assert_same(compile_whole(torch.bernoulli)(torch.full((3,), 0.5)), torch.full((3,), 1.5))


def test_a_registered_op_can_be_exported(tmp_path):
    torch_disc.register_lowering(scaled)(rule)
    x = torch.randn(4)
    torch_disc.export(model, (x,), tmp_path / "model")
    assert_same(torch_disc.load(tmp_path / "model")(x), model(x))


@pytest.mark.parametrize(
    ("op", "function", "message"),
    [
        (torch.sin, rule, "is not an operator"),
        ("aten.no_such_op", rule, "is not an operator"),
        ("sin", rule, "is not an operator"),
        (aten.add, rule, "several overloads.*aten.add.Tensor"),
        (aten.linear, rule, "never reaches the backend"),
        (bump, rule, "changes its arguments"),
        (scaled, lambda x: x, "cannot take the arguments of extending::scaled"),
        (scaled, 3, "not a function"),
    ],
)
def test_a_bad_registration_is_refused(op, function, message):
    for register in (torch_disc.register_lowering, torch_disc.register_decomposition):
        with pytest.raises(ConfigurationError, match=message):
            register(op)(function)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: None, "returned None instead of a Value"),
        (lambda x: hlo.sum(x, 0), r"shape \[\] instead of \[5\]"),
        (lambda x: hlo.sum(x, 3), "has no axes"),
        (lambda x: hlo.narrow(x, 0, 2, 5), "has no 5 elements from 2"),
    ],
)
def test_a_broken_rule_is_reported_and_pytorch_takes_over(function, message):
    torch_disc.register_lowering(aten.sin)(function)
    x = torch.randn(5)
    with pytest.warns(DiscWarning, match=f"aten.sin.*{message}"):
        assert_same(compile_whole(torch.sin, fallback=True)(x), x.sin())


@pytest.mark.parametrize("op", ["aten.tril", "aten::tril.default", aten.tril, aten.tril.default], ids=str)
def test_a_named_op_falls_back_though_it_has_a_rule_or_a_decomposition(op):
    def function(x):
        return torch.nn.functional.mish(x.cos().tril()) + 1

    x = torch.randn(3, 3)
    with counting() as change:
        assert_same(compile_whole(function, fallback=True, force_fallback=[op, "aten.mish"])(x), function(x))
    assert change.fallback_ops == {"aten.tril": 1, "aten.mish": 1}


def test_a_forced_op_inside_a_branch_takes_the_branch_with_it():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    with pytest.raises(
        UnsupportedError, match=r"contains aten\.sin, which is listed in the option force_fallback"
    ):
        compile_whole(function, force_fallback=["aten.sin"])(torch.ones(2))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("aten.sin", "Set it to a list"),
        (["aten.sine"], "not an operator"),
        (["aten.matmul"], "never reaches"),
    ],
)
def test_a_bad_list_of_forced_ops_is_refused(value, message):
    with pytest.raises(Exception, match=message):
        compile_whole(torch.sin, force_fallback=value)(torch.ones(2))


def test_a_later_lowering_leaves_a_traced_graph_alone():
    compiled = compile_whole(lambda x: x.sin(), dynamic=True)
    x = torch.randn(6, requires_grad=True)
    first = compiled(x)
    for op in (torch.ops.aten.sin.default, torch.ops.aten.cos.default):
        torch_disc.register_lowering(op)(lambda x: x * 0)
    first.sum().backward()  # lowered only now, as is the next bucket
    assert_same(x.grad, x.cos())
    larger = torch.randn(600, requires_grad=True)
    assert_same(compiled(larger), larger.sin())
    assert_same(compile_whole(lambda y: y.sin() + 1)(larger), torch.ones(600))
