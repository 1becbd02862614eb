import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_disc
from support import assert_same, compile_whole, counting
from torch_disc import DiscWarning, hlo
from torch_disc.cli import main
from torch_disc.execution.verify import reproducer
from torch_disc.execution.verify.comparison import difference
from torch_disc.lowering import hlo as primitives

aten = torch.ops.aten
pytestmark = [
    pytest.mark.usefixtures("restored_rules"),
    pytest.mark.filterwarnings("error::torch_disc.DiscWarning"),
]


@pytest.fixture(autouse=True)
def reproducers_stay_here(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def model(x, w):
    y = (x @ w).cos()
    return y.tanh().sum(-1) * 2


def mismatch(compiled, *inputs):
    with pytest.warns(DiscWarning, match="differs from PyTorch") as caught:
        result = compiled(*inputs)
    (message,) = [str(warning.message) for warning in caught if warning.category is DiscWarning]
    return result, message, message.rpartition("torch-disc replay ")[2]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1.001), (torch.bfloat16, 1.2)])
def test_a_wrong_lowering_is_named_and_atens_result_is_used(dtype, error):
    torch_disc.register_lowering(aten.tanh)(lambda x: hlo.tanh(x) * error)
    x, w = torch.randn(6, 4, dtype=dtype), torch.randn(4, 5, dtype=dtype)
    compiled = compile_whole(model, verify=True)
    result, message, _ = mismatch(compiled, x, w)
    line = model.__code__.co_firstlineno + 2
    assert re.search(
        rf"first op that differs is aten\.tanh\.default \(.*test_verify\.py:{line}, in model\)", message
    )
    assert torch.equal(result, model(x, w))
    with counting() as change:  # and no second warning
        assert torch.equal(compiled(x + 1, w), model(x + 1, w))
    assert change.executions == 0


def test_the_first_of_two_wrong_ops_is_blamed():
    torch_disc.register_lowering(aten.tanh)(lambda x: x)
    torch_disc.register_lowering(aten.cos)(lambda x: x)
    _, message, _ = mismatch(compile_whole(model, verify=True), torch.randn(6, 4), torch.randn(4, 5))
    assert "aten.cos" in message


def test_every_call_is_compared():
    torch_disc.register_lowering(aten.abs)(lambda x: x)
    compiled = compile_whole(lambda x: x.abs() + 1, verify=True)
    compiled(torch.arange(4))
    result, message, _ = mismatch(compiled, torch.tensor([1, -2, 3, 4]))
    assert "1 of 4 elements differ, such as -2 instead of 2 at [1]" in message
    assert result.tolist() == [2, 3, 4, 5]


def test_a_wrong_backward_is_caught():
    torch_disc.register_lowering(aten.cos)(lambda x: x)
    x = torch.randn(5, requires_grad=True)
    loss = compile_whole(lambda x: x.sin().sum(), verify=True)(x)
    _, message, _ = mismatch(loss.backward)
    assert "backward" in message and "aten.cos" in message
    assert_same(x.grad, x.detach().cos())


def test_a_wrong_view_is_blamed_and_not_its_user():
    torch_disc.register_lowering(aten.permute)(lambda x, dims: x)
    _, message, _ = mismatch(compile_whole(lambda x: x.permute(1, 0).exp(), verify=True), torch.randn(3, 3))
    assert "aten.permute" in message


def test_a_rule_that_is_wrong_only_when_padded_is_caught_and_replayed(capsys):
    def sum_with_padding(x, dim, keepdim, *, dtype):
        return primitives.sum(primitives.as_stored(x), dim)

    torch_disc.register_lowering(aten.sum.dim_IntList)(sum_with_padding)
    x = torch.randn(7)
    result, message, path = mismatch(compile_whole(lambda x: x.exp().sum(0), verify=True, dynamic=True), x)
    assert "aten.sum" in message
    assert_same(result, x.exp().sum(0))
    assert main(["replay", path]) == 1
    assert "differs   result 0" in capsys.readouterr().out


def test_an_error_that_only_compiled_code_raises_is_a_mismatch(capsys):
    def suspicious(x):
        primitives.check(x > 0, IndexError, "spurious")
        return hlo.exp(x)

    torch_disc.register_lowering(aten.exp)(suspicious)
    x = -torch.ones(2)
    result, message, path = mismatch(compile_whole(torch.exp, verify=True), x)
    assert "spurious" in message and torch.equal(result, x.exp())
    assert main(["replay", path]) == 1
    assert "it raises IndexError" in capsys.readouterr().out


def test_a_fault_that_needs_the_whole_region_is_reported(monkeypatch):
    from torch_disc.execution.region import Region

    def miscompiled(self, inputs, run=Region.run):
        return [x + ("probe" not in self.name) for x in run(self, inputs)]

    monkeypatch.setattr(Region, "run", miscompiled)
    x, w = torch.randn(6, 4), torch.randn(4, 5)
    result, message, _ = mismatch(compile_whole(model, verify=True), x, w)
    assert "Each op is right alone" in message and torch.equal(result, model(x, w))


def test_bad_input_raises_eagers_error():
    with pytest.raises(IndexError):
        compile_whole(lambda x, i: x[i] + 1, verify=True)(torch.ones(3), torch.tensor([3]))


def test_the_reproducer_holds_one_op_and_replays_without_the_rule(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_DUMP_DIR", str(tmp_path / "dumps"))
    torch_disc.register_lowering(aten.tanh)(hlo.exp)
    x, w = torch.randn(6, 4), torch.randn(4, 5)
    *_, path = mismatch(compile_whole(model, verify=True), x, w)
    assert path.startswith(str(tmp_path / "dumps"))
    torch_disc.register_lowering(aten.tanh)(hlo.tanh)

    saved = reproducer.read(path)
    assert_same(saved.inputs, [(x @ w).cos()])
    assert main(["replay", path]) == 1
    assert re.search(
        r"aten\.tanh.*compiled .*ran .* ms.*differs   result 0: 30 of 30", capsys.readouterr().out, re.S
    )
    assert main(["replay", path, "--stablehlo"]) == 0
    assert re.findall(r"stablehlo\.\w+", capsys.readouterr().out) == ["stablehlo.exponential"]

    agreeing = reproducer.save("", saved.program, "xla", saved.inputs, [], [saved.inputs[0].exp()])
    assert main(["replay", agreeing]) == 0
    assert "matches   result 0" in capsys.readouterr().out


def test_a_reproducer_that_cannot_be_saved_does_not_stop_the_model(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    torch_disc.register_lowering(aten.tanh)(hlo.exp)
    result, message, _ = mismatch(compile_whole(torch.tanh, verify=True), torch.ones(2))
    assert "No reproducer was saved" in message and torch.equal(result, torch.ones(2).tanh())


def test_replay_refuses_other_files(tmp_path, capsys):
    (tmp_path / "file").write_text("hello")
    assert main(["replay", str(tmp_path / "file")]) == 2
    assert "not a file that torch-disc" in capsys.readouterr().err


class Mixed(nn.Module):
    """Holds what makes rounding look like a fault: masks, ties, and sums that cancel or are long."""

    def __init__(self, large):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 16, 3 if large else 1), nn.BatchNorm2d(16), nn.ReLU())
        self.layer = nn.LayerNorm(16)
        if large:
            self.image.append(nn.MaxPool2d(2))
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

    def forward(self, images, labels):
        logits = self.layer(self.image(images).flatten(2).mT).mean(1)
        return F.cross_entropy(logits, labels), logits.round().topk(5).indices


@pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_raises_no_false_alarm(dtype, large):
    network = Mixed(large).to(dtype)
    compiled = torch.compile(network, backend="disc", fullgraph=True, options={"verify": True})
    with counting() as change:
        for _ in range(10):
            loss, _ = compiled(torch.randn(4, 3, 10, 10, dtype=dtype), torch.randint(16, (4,)))
            loss.backward()
    assert change.executions >= 20 and change.tiers["aten"] == 0


def test_verifying_changes_neither_results_nor_random_numbers():
    network = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
    outcomes = []
    for verify in (False, True):
        twin = copy.deepcopy(network)
        torch.manual_seed(1)
        outcomes.append(
            (compile_whole(twin, verify=verify)(torch.randn(8, 4)), twin.state_dict(), torch.rand(1))
        )
    assert_same(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("got", "want", "differs"),
    [
        ([1.0, torch.nan, torch.inf], [1.0, torch.nan, torch.inf], False),
        ([1.0, 1e-7], [1.00001, 0.0], False),
        ([0.0], [1e-40], False),
        ([], [], False),
        ([torch.nan], [1.0], True),
        ([1.0], [torch.nan], True),
        ([-torch.inf], [torch.inf], True),
        ([1.0, 2.0, 3.0, -3e38], [1.0, 2.1, 3.0, -3e38], True),
        ([2e-20, 2e-20], [1e-20, 1e-20], True),
        ([1 + 1j], [1 - 1j], True),
        ([2**60], [2**60 + 1], True),
        (True, False, True),
    ],
)
def test_what_counts_as_a_difference(got, want, differs):
    assert bool(difference(torch.tensor(got), torch.tensor(want))) == differs
