"""What every accelerator and compiler must do. References are computed on the CPU.

A vendor runs these unchanged: pytest --hw-classification accelerator -k NAME
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import torch_disc
from support import assert_same, counting
from torch_disc import MemoryKind, annotate
from torch_disc.runtime.accelerators.base import STANDARD_DTYPES
from torch_disc.runtime.cache import executables

pytestmark = pytest.mark.accelerator


@pytest.fixture(autouse=True)
def no_tf32():
    convolution = torch.backends.cudnn.conv
    before, convolution.fp32_precision = convolution.fp32_precision, "ieee"
    yield
    convolution.fp32_precision = before


def moved(tree, device):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), tree)


def check(target, function, *arguments, compiled=None, **tolerances):
    compiled = compiled or target.compile(function)
    with torch.no_grad(), counting() as change:
        got = compiled(*moved(arguments, target.device))
    assert change.executions > 0
    tree_map_only(torch.Tensor, lambda x: assert_same(x.device == target.device, True), got)
    assert_same(moved(got, "cpu"), function(*arguments), **tolerances)
    return got


def sample(dtype):
    """Holds values that a narrower type would lose."""
    if dtype == torch.bool:
        return torch.tensor([True, False, True])
    if dtype.is_floating_point or dtype.is_complex:
        return torch.tensor([1 + torch.finfo(dtype).eps, -2.5, torch.finfo(dtype).max / 4], dtype=dtype)
    return torch.tensor([torch.iinfo(dtype).max - 1, torch.iinfo(dtype).min, 3], dtype=dtype)


def test_every_declared_dtype_keeps_all_its_bits(target):
    dtypes = sorted(target.capabilities.dtypes & STANDARD_DTYPES, key=str)

    def function(*xs):
        return [(torch.cat([x, x]), x.to(torch.float32) if not x.is_complex() else x * 2) for x in xs]

    check(target, function, *map(sample, dtypes), rtol=0, atol=0)


def test_integers(target):
    def function(x, y):
        return x * 3 + 1, x // y, x % y, x >> 2, (x > y) | (y < 0), x.sum(), x.argmax()

    check(target, function, torch.tensor([2**40 + 1, -7, 9]), torch.tensor([3, 2, -4]))


def test_elementwise_with_special_values(target):
    def function(x):
        unary = [x.exp(), x.log(), x.tanh(), x.sigmoid(), x.erf(), x.sin(), x.sqrt(), x.round(), x.expm1()]
        return *unary, F.gelu(x[:-3]), x.relu(), x.clamp(-1, 1), x.isnan(), x.amax(), x**3, 2**x, x.log1p()

    specials = torch.tensor([0.0, 1e-6, 0.5, 2.5, 100.0, -100.0, torch.inf, -torch.inf, torch.nan])
    check(target, function, torch.cat([torch.randn(16), specials]))


def test_functions_hold_over_their_whole_range(target):
    def function(x, y):
        return torch.pow(x, y), torch.atan2(x, y), x.clamp(-1e7, 1e7).sin(), x.clamp(-1e7, 1e7).cos()

    values = torch.tensor([0.0, -0.0, 0.5, -0.5, 1, -1, 2, -3, 1e5, torch.inf, -torch.inf, torch.nan])
    check(target, function, values[:, None], values[None], rtol=1e-5, atol=1e-6)
    check(target, torch.pow, torch.rand(200) * 9 + 0.2, torch.rand(200) * 70 - 35, rtol=1e-6, atol=0)


def test_reductions_and_scans(target):
    def function(x):
        return x.sum(0), x.var(1), x.max(1), x.softmax(-1), x.cumsum(1), (x > 0).any(0), x.logsumexp(0)

    check(target, function, torch.randn(5, 7))


def test_indexing(target):
    def function(x, i):
        added = x.index_add(0, i, x[:4])
        return x[i], x[:, i], added, x.flip(1)[1:, ::2] + 1, F.pad(x, (1, 2)), x.tril(), x.gather(1, i[None])

    check(target, function, torch.randn(5, 7), torch.tensor([4, 0, 2, 0]))


@pytest.mark.needs(feature="sort")
def test_sorting(target):
    x = torch.tensor([[2.0, torch.nan, -1.0, 2.0, 0.5], [0.0, -torch.inf, 7.0, 3.0, 1.0]])
    check(target, lambda x: (tuple(x.sort(stable=True)), x.topk(2).values), x)


def test_convolution_and_pooling(target):
    def function(x, weight):
        y = F.conv2d(x, weight, padding=1, stride=2)
        return F.max_pool2d(y, 2), F.avg_pool2d(y, 2)

    check(target, function, torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3), rtol=1e-4, atol=1e-4)


@pytest.mark.needs(feature="fft", dtype=torch.complex64)
def test_fft(target):
    check(target, torch.fft.rfft, torch.randn(3, 8))


def test_any_layout_goes_in(target):
    x = torch.randn(6, 8).to(target.device)

    def function(*views):
        return [view * 2 for view in views]

    def views(x):
        return x.t(), x[1:, 1:], x[0].expand(3, 8), x[2, 3], x[:0], x.view(-1)[1:]

    assert_same(moved(target.compile(function)(*views(x)), "cpu"), function(*views(x.cpu())))


def test_results_share_memory_with_nothing(target):
    def function(x):
        return x.clone(), x[8:].clone(), x + 1, x + 1, torch.ones(100, 100, device=x.device)

    x, compiled = torch.randn(200, 80), target.compile(function)
    on_device = x.clone().to(target.device)
    for _ in range(2):
        for got, want in zip(compiled(on_device), function(x), strict=True):
            assert_same(got.cpu(), want)
            got.copy_(torch.zeros(got.shape))
    assert_same(on_device.cpu(), x)


def test_a_changed_weight_is_seen(target):
    x, weight = moved((torch.ones(2, 4), torch.ones(4, 4)), target.device)
    compiled = target.compile(torch.mm)
    assert compiled(x, weight).cpu().eq(4).all()
    weight.data.copy_(torch.full((4, 4), 2.0))
    assert compiled(x, weight).cpu().eq(8).all()


@pytest.mark.parametrize(
    "function", [F.embedding, lambda i, x: x.index_put((i,), x[0])], ids=["read", "write"]
)
def test_a_bad_index_raises_and_touches_no_other_memory(target, function):
    compiled = target.compile(function, verify="device_asserts" in target.capabilities.traits)
    for index in (5, 2**30, -(2**40)):
        with pytest.raises(IndexError):
            compiled(*moved((torch.tensor([index]), torch.randn(5, 3)), target.device))


def test_gradients(target):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
    twin, x, labels = copy.deepcopy(model).to(target.device), torch.randn(6, 8), torch.randint(4, (6,))

    def loss(model, x, labels):
        return F.cross_entropy(model(x), labels)

    want = torch.autograd.grad(loss(model, x, labels), list(model.parameters()))
    with counting() as change:
        result = target.compile(loss)(twin, *moved((x, labels), target.device))
        got = torch.autograd.grad(result, list(twin.parameters()), torch.ones(()).to(target.device))
    assert change.executions == 2
    assert_same(moved(got, "cpu"), want)


def attend(ids, table, weight):
    x = F.layer_norm(F.embedding(ids, table), (16,))
    q, k, v = (x @ weight).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    return torch.cat([x, F.gelu(mixed)], 1)[:, ids[0] % 3].mean(1)


def run_lengths(target, lengths):
    weights, compiled = (torch.randn(20, 16), torch.randn(16, 48) / 4), target.compile(attend, dynamic=None)
    with counting() as change:
        for length in lengths:
            ids = torch.randint(20, (2, length)).to(target.device)
            torch._dynamo.mark_dynamic(ids, 1)
            got = compiled(ids, *moved(weights, target.device))
            assert_same(got.cpu(), attend(ids.cpu(), *weights), rtol=1e-4, atol=1e-4)
    return change


def test_nearby_lengths_share_an_executable(target):
    assert run_lengths(target, [13, 14, 15]).compiles <= 1


@pytest.mark.needs(unbounded_shapes=True)
def test_all_lengths_share_an_executable(target):
    change = run_lengths(target, [13, 3, 70, 257])
    assert change.tiers == {"unbounded": 4}
    assert change.compiles <= 1


@pytest.mark.needs(memory="pinned_host")
def test_pinned_host_memory(target):
    def function(x):
        kept = annotate(x * 2, memory="pinned_host")
        return kept, kept + 1

    kept, other = check(target, function, torch.randn(4, 5))
    assert (MemoryKind.of(kept), MemoryKind.of(other)) == (MemoryKind.PINNED_HOST, MemoryKind.DEVICE)


def test_an_executable_comes_back_from_the_disk(target, tmp_path):
    for compiles, disk_hits in [(1, 0), (0, 1)]:
        torch._dynamo.reset()
        executables.loaded.clear()
        with counting() as change:
            check(
                target, torch.mm, *torch.randn(2, 4, 4), compiled=target.compile(torch.mm, cache_dir=tmp_path)
            )
        assert (change.compiles, change.disk_hits) == (compiles, disk_hits)


def test_the_compile_backend_is_resolved_at_call_time(target, monkeypatch):
    accelerator, asked = target.accelerator, []
    compiler = accelerator.compiler
    monkeypatch.setattr(
        accelerator, "compiler", lambda name, device: asked.append(name) or compiler(name, device)
    )
    compiled = torch.compile(lambda x: x + 1, backend="disc")
    check(target, lambda x: x + 1, torch.randn(3), compiled=compiled)
    default = torch_disc.get_accelerator(accelerator.name).compile_backend
    monkeypatch.setattr(accelerator, "compile_backend", target.compiler)
    check(target, lambda x: x + 1, torch.randn(3), compiled=compiled)
    assert asked == [default, target.compiler]
