import gc
import inspect
import weakref

import pytest
import torch
from torch import nn

from support import assert_same, compile_whole, counting

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 64, 3, bias=False),
            nn.BatchNorm2d(64),
            nn.Conv2d(64, 72, 3, padding=1),
            nn.Conv2d(72, 72, 3, groups=72),
            nn.BatchNorm2d(72, affine=False),
        )
        self.gain = nn.Parameter(torch.randn(10))
        for norm in self.body[1], self.body[4]:
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        return self.body(x) * self.gain[None].exp().T


def test_weights_are_prepared_once_and_again_after_a_change():
    model, x = Network(), torch.randn(1, 3, 14, 14)
    compiled = compile_whole(model, freeze=True)
    assert_same(compiled(x), model(x), **CLOSE)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert not {"aten::exp", "aten::rsqrt"} & {event.name for event in profile.events()}

    model.load_state_dict(Network().state_dict())
    with counting() as change:
        assert_same(compiled(x), model(x), **CLOSE)
    assert (change.compiles, change.executions) == (0, 1)


def test_work_on_weights_leaves_the_compiled_code(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_DUMP_DIR", str(tmp_path))
    compile_whole(Network(), freeze=True)(torch.randn(1, 3, 14, 14))
    text = "".join(path.read_text() for path in tmp_path.rglob("*.mlir"))
    assert "convolution" in text and "rsqrt" not in text and "exponential" not in text


def test_instances_that_share_a_graph_keep_their_own_weights_and_free_them():
    models, x = [Network(), Network()], torch.randn(1, 3, 14, 14)
    compiled = compile_whole(lambda model, x: model(x), freeze=True)
    for index in (0, 1, 0):
        assert_same(compiled(models[index], x), models[index](x), **CLOSE)
    weight = weakref.ref(models.pop().gain)
    gc.collect()
    assert weight() is None


def test_a_result_is_never_a_prepared_weight():
    weight = nn.Parameter(torch.ones(4))
    compiled = compile_whole(lambda: (weight * 2)[1:], freeze=True)
    compiled().zero_()
    assert_same(compiled(), torch.full((3,), 2.0))


def train_a_step(model, x, **optimizer):
    with torch.enable_grad():
        model.train()(x).sin().sum().backward()
    torch.optim.AdamW(model.eval().parameters(), lr=0.1, **optimizer).step()


def step_one_element(model, x):
    weight = model.body[2].weight
    weight.grad = torch.zeros_like(weight)
    weight.grad.view(-1)[1] = 1
    torch.optim.SGD([weight], lr=5.0, fused=True).step()


def through_a_vector(model, x):
    vector = nn.utils.parameters_to_vector(model.parameters()) * 2
    nn.utils.vector_to_parameters(vector, model.parameters())
    yield
    vector[model.body[2].weight.storage_offset() + 1] += 5


CHANGES = {
    "fused step": lambda model, x: train_a_step(model, x, fused=True),
    "fused step of one element": step_one_element,
    "statistics": lambda model, x: (model.train()(x), model.eval()),
    "vector": through_a_vector,
    "data in place": lambda model, x: model.body[2].weight.data.mul_(2),
    "one element of a small weight": lambda model, x: model.gain.data[3].add_(1),
    "numpy": lambda model, x: model.body[2].weight.detach().numpy().fill(0.01),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_that_no_version_counts_is_seen(change):
    model, x = Network(), torch.randn(1, 3, 14, 14)
    compiled = compile_whole(model, freeze=True)
    seen = [compiled(x)]
    steps = change(model, x)
    for _ in steps if inspect.isgenerator(steps) else [None]:
        assert_same(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    assert_same(compiled(x), model(x), rtol=1e-3, atol=1e-3)
    assert not torch.allclose(model(x), seen[0], rtol=1e-2, atol=1e-2)


@torch.inference_mode()
def test_weights_that_were_made_in_inference_mode_are_watched():
    model, x = Network(), torch.randn(1, 3, 14, 14)
    compiled = compile_whole(model, freeze=True)
    compiled(x)
    model.load_state_dict(Network().state_dict())
    assert_same(compiled(x), model(x), **CLOSE)


def test_neither_nan_nor_another_models_step_folds_again():
    weight, other = nn.Parameter(torch.tensor([1.0, torch.nan])), nn.Parameter(torch.ones(1))
    compiled = compile_whole(lambda x: x * weight.exp(), freeze=True)
    compiled(torch.ones(2))
    other.grad = torch.ones(1)
    optimizer = torch.optim.SGD([other], lr=0.1)
    optimizer.step()
    torch.compile(lambda: optimizer.step(), backend="disc")()
    with torch.profiler.profile() as profile:
        compiled(torch.ones(2))
    assert "aten::exp" not in {event.name for event in profile.events()} and other.item() == pytest.approx(
        0.8
    )
