"""Streams, memory and settings, on a GPU."""

import concurrent.futures
import copy
import gc
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torch_disc
from support import assert_same, compile_whole, counting
from torch_disc.errors import DiscError

pytestmark = pytest.mark.cuda

LONG_CYCLES = 200_000_000  # a tenth of a second, in which the host gets far ahead


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", **options)


def slow(x, weight):
    """Keeps XLA's stream busy, and reads x last. With the identity for a weight, it gives 2x and 3x."""
    y = x
    for _ in range(4):
        y = y @ weight
    return y + x, y * 2 + x


@pytest.fixture(params=["default", "side"])
def stream(request):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()):
        yield torch.cuda.current_stream()


def test_compiled_code_waits_for_the_stream_and_the_host_does_not(stream):
    compiled, x = compile_whole(lambda x: (x * 2, x + 2)), torch.zeros(1 << 20, device="cuda")
    for _ in range(3):
        compiled(x)
    x.fill_(0)
    torch.cuda._sleep(LONG_CYCLES * 5)
    doubled, raised = compiled(x.fill_(1))
    assert not stream.query()
    x.fill_(5)
    assert doubled.eq(2).all() and raised.eq(3).all()


def test_the_stream_waits_for_compiled_code(stream):
    compiled, identity = compile_whole(slow), torch.eye(4096, device="cuda")
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for i in range(1, 8):
        x = torch.full_like(identity, i)
        twice, thrice = compiled(x, identity)
        del x
        torch.full_like(identity, -1)  # takes the memory that x had
        wrong += twice.ne(2 * i).sum() + thrice.ne(3 * i).sum()
    assert wrong == 0


def test_a_result_does_not_overwrite_memory_that_is_still_to_be_read(stream):
    compiled, x = compile_whole(lambda x: (x + 1, x + 2)), torch.zeros(1 << 20, device="cuda")
    compiled(x)
    old = [torch.full_like(x, 7) for _ in range(2)]
    torch.cuda._sleep(LONG_CYCLES)
    total, addresses = old[0] + old[1], {y.data_ptr() for y in old}
    del old
    assert {y.data_ptr() for y in compiled(x)} & addresses
    assert total.eq(14).all()


def test_threads_with_streams_of_their_own():
    compiled, identity = compile_whole(slow), torch.eye(512, device="cuda")
    compiled(torch.zeros_like(identity), identity)
    torch.cuda.synchronize()

    def work(start):
        with torch.cuda.stream(torch.cuda.Stream()):
            numbers = range(start, start + 100)
            return sum(
                compiled(torch.full_like(identity, i), identity)[1].ne(3 * i).sum() for i in numbers
            ).item()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(0, 400, 100))) == [0] * 4


def test_results_are_written_into_torchs_memory_and_nothing_is_kept(monkeypatch):
    compiled = compile_whole(lambda x: (x.sin(), x.cos()))
    compiled(randn(1 << 20))
    gc.collect()
    monkeypatch.setattr(torch, "from_dlpack", lambda _: pytest.fail("a result was copied"))
    before = torch.cuda.memory_allocated()
    results = compiled(randn(1 << 20))
    assert torch.cuda.memory_allocated() - before == 8 << 20
    results[0].resize_(2 << 20)
    del results
    assert torch.cuda.memory_allocated() == before


FIRST_USE = """
import torch
x = torch.ones(8, device="cuda")
assert torch.compile(lambda x: x + 1, backend="disc", options={"fallback": False})(x).sum() == 16
from torch_disc import get_accelerator
print(get_accelerator("cuda").compiler("xla", x.device)._link.device.handle.memory_stats()["pool_bytes"])
import jax
assert jax.numpy.ones(8).sum() == 8 and jax.default_backend() == "gpu"
"""


def test_xla_takes_little_memory_and_leaves_jax_working(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # read by JAX's own client alone
    run = subprocess.run([sys.executable, "-c", FIRST_USE], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout) < 256 << 20


def test_a_capture_is_refused():
    compiled, x = compile_whole(torch.sin), randn(8)
    compiled(x)
    with pytest.raises(DiscError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        compiled(x + 1)
    assert_same(compiled(x), x.sin())


@pytest.mark.parametrize("op", ["matmul", "convolution"])
def test_tf32_follows_torchs_setting(op, monkeypatch):
    setting = torch.backends.cuda.matmul if op == "matmul" else torch.backends.cudnn.conv
    function = torch.mm if op == "matmul" else F.conv2d
    x, y = randn(2, 1024, 1024) if op == "matmul" else (randn(16, 128, 32, 32), randn(128, 128, 3, 3))
    compiled, exact = compile_whole(lambda x, y: function(x, y)), function(x.double(), y.double())
    for precision, least, most in [("ieee", 0, 1e-5), ("tf32", 1e-4, 2e-3), ("ieee", 0, 1e-5)]:
        monkeypatch.setattr(setting, "fp32_precision", precision)
        assert least < (compiled(x, y) - exact).norm() / exact.norm() < most


def test_an_index_check_does_not_make_the_host_wait(stream):
    compiled, table, rows = compile_whole(F.embedding), randn(5, 3), torch.tensor([4], device="cuda")
    compiled(rows, table)
    torch.cuda._sleep(LONG_CYCLES * 5)
    result = compiled(rows, table)
    assert not stream.query()
    assert_same(result, table[4:])


BAD_INDEX = """
import torch
lookup = torch.compile(torch.nn.functional.embedding, backend="disc", options={"fallback": False})
print(lookup(torch.tensor([5], device="cuda"), torch.ones(5, 3, device="cuda")).tolist())
"""


def test_the_host_never_sees_the_result_of_a_bad_index():
    """As in eager, the assertion ends the process's use of the GPU."""
    run = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True, timeout=300)
    assert run.returncode and "[[" not in run.stdout
    assert "device-side assert" in run.stderr and "index out of range" in run.stdout + run.stderr


def test_an_optimizer_runs_in_place():
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)).cuda()
    twin = copy.deepcopy(model)
    ours, eager = (torch.optim.AdamW(m.parameters()) for m in (model, twin))
    update = torch.compile(lambda: ours.step(), backend="disc", options={"fallback": False})
    for _ in range(4):
        for p, q in zip(model.parameters(), twin.parameters(), strict=True):
            p.grad = q.grad = torch.randn_like(p)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        update()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
        eager.step()
    assert allocations == 0
    assert_same(model.state_dict(), twin.state_dict())


def test_deterministic_algorithms(deterministic):
    compiled = compile_whole(lambda rows, x: x.new_zeros(16, 64).index_add(0, rows, x))
    rows, x = torch.randint(16, (100_000,), device="cuda"), randn(100_000, 64)
    want = compiled(rows, x)
    deterministic(True)
    first = compiled(rows, x)
    assert all(torch.equal(compiled(rows, x), first) for _ in range(5))
    assert_same(first, want, rtol=1e-3, atol=1e-2)


def test_a_thread_that_has_not_used_the_gpu():
    compiled, x = compile_whole(torch.sin), randn(8)
    compiled(x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(compiled, x).result(), x.sin())


def test_temporaries_that_do_not_fit_raise_torchs_error():
    """A terabyte is refused at once, and takes nothing from whoever shares the GPU."""
    compiled = compile_whole(lambda x: (x[:, None] * x).cumsum(1).cumsum(0).amax())
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory"):
        compiled(randn(1 << 19))
    assert compiled(torch.ones(4, device="cuda")) == 16


def test_new_sizes_are_compiled_in_the_background():
    def function(x, weight):
        return (x @ weight).softmax(0)

    compiled, weight = torch.compile(function, backend="disc", dynamic=True), randn(64, 32)
    for _ in range(2):
        with counting() as change:
            for rows in [9, 40, 300] * 20:
                x = randn(rows, 64)
                assert_same(compiled(x, weight), function(x, weight), rtol=1e-4, atol=1e-4)
        torch_disc.wait_for_compiles()
    assert "aten" not in change.tiers


def test_export(tmp_path):
    model, path = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).cuda().eval(), tmp_path / "m.disc"
    torch_disc.export(model, (randn(2, 9, 32),), path, dynamic_shapes=({0: torch.export.Dim("batch")},))
    loaded = torch_disc.load(path)
    for batch, compiles in [(2, 0), (5, 0), (20, 1)]:
        x = randn(batch, 9, 32)
        with counting() as change:
            assert_same(loaded(x), model(x).detach(), rtol=1e-4, atol=1e-4)
        assert change.compiles == compiles


def test_a_model_that_was_exported_on_the_cpu(tmp_path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(2, 8)
    torch_disc.export(model, (x,), tmp_path / "m.disc")
    assert_same(torch_disc.load(tmp_path / "m.disc", device="cuda")(x.cuda()).cpu(), model(x).detach())


@pytest.mark.parametrize(
    "settings",
    [{"mode": "max-autotune"}, {"options": {"verify": True}}, {"options": {"freeze": True}}],
    ids=str,
)
def test_modes_and_options(settings):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 4))
    model, x = model.double().cuda().eval(), randn(2, 3, 8, 8, dtype=torch.float64)
    with torch.no_grad(), counting() as change:
        assert_same(torch.compile(model, backend="disc", **settings)(x), model(x))
    assert change.executions > 0


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("current", [0, 1])
def test_two_gpus_share_their_code_and_keep_the_current_device(current):
    compiled = compile_whole(lambda x: x.sin() + current)
    with torch.cuda.device(current), counting() as change:
        for index in (1, 0, 1):
            x = torch.randn(8, device=torch.device("cuda", index))
            assert_same(compiled(x), x.sin() + current)
            assert torch.cuda.current_device() == current
    assert change.compiles == 1 or torch.cuda.get_device_name(0) != torch.cuda.get_device_name(1)


def test_a_mixed_graph():
    def function(x, scale):
        return (x.sin().cuda() * scale).cos().cpu() + 1

    arguments = torch.randn(8), torch.tensor(2.0)
    assert_same(compile_whole(function)(*arguments), function(*arguments))


def test_one_layer_of_a_cpu_model():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 8)
    torch_disc.annotate(model[0], accelerator="cuda")
    assert_same(compile_whole(model)(x), model(x))
