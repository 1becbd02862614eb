"""What can be checked of the cuda accelerator without a GPU."""

import importlib.metadata
import types

import pytest
import torch
from torch.nn import functional as F

import torch_disc
from support import assert_same, compile_whole, counting
from torch_disc import MemoryKind, annotate, get_accelerator
from torch_disc.errors import CompileError
from torch_disc.runtime import accelerators as registry
from torch_disc.runtime.accelerators import cuda
from torch_disc.runtime.accelerators.cpu import Cpu
from torch_disc.runtime.cache import executables
from torch_disc.runtime.compilers.xla import XlaCompiler
from torch_disc.runtime.xla import pjrt
from torch_disc.runtime.xla.device_link import DlpackLink


class RecordingStreams:
    def __init__(self):
        self.calls = []

    def signal(self, handle):
        self.calls.append(("signal", handle))
        return 77

    def synchronize(self):
        self.calls.append(("synchronize",))


@pytest.fixture
def gpu_like(monkeypatch):
    """Serve CPU tensors as the cuda accelerator serves its own, with XLA's CPU client for the plugin's."""
    streams, device = RecordingStreams(), pjrt.cpu_device(1)
    from_dlpack, to_dlpack = device.from_dlpack, pjrt.to_dlpack

    def without_stream(name, function):
        return lambda x, stream: streams.calls.append((name, stream)) or function(x, None)

    monkeypatch.setattr(device, "ready_stream", lambda: 55)
    monkeypatch.setattr(device, "from_dlpack", without_stream("import", from_dlpack))
    monkeypatch.setattr(pjrt, "to_dlpack", without_stream("export", to_dlpack))

    class GpuLike(Cpu):
        name, compilers, live_traits = "gpu_like", cuda.Cuda.compilers, cuda.Cuda.live_traits
        shared = DlpackLink(device, {}, pjrt.HOST_ALIGNMENT, streams)

        def link(self, device):
            return self.shared

    monkeypatch.setattr(registry, "_BUILT_IN", (GpuLike(),))
    executables.loaded.clear()
    return types.SimpleNamespace(streams=streams, link=GpuLike.shared)


def test_dlpack_shares_inputs_of_every_kind(gpu_like):
    def function(*xs):
        return [x + x for x in xs]

    x = torch.randn(4, 6, dtype=torch.float64)
    xs = [
        x,
        x.t(),
        x[0, 0],
        x.bfloat16(),
        x > 0,
        x.to(torch.complex64),
        torch.tensor([2**40]),
        torch.empty(0, 3),
    ]
    with counting() as change:
        assert_same(compile_whole(function)(*xs), function(*xs), check_stride=True)
    assert change.input_copies == 0
    misaligned = torch.randn(9)[1:].requires_grad_()
    assert_same(compile_whole(function)(misaligned), function(misaligned))


def test_streams_are_joined_and_inputs_are_imported_once(gpu_like):
    compiled, x, y = compile_whole(torch.add), torch.randn(3), torch.randn(3)
    assert_same(compiled(x, y), x + y)
    gpu_like.streams.calls.clear()
    x.neg_()
    assert_same(compiled(x, y), x + y)
    assert gpu_like.streams.calls[:3] == [("signal", 55), ("import", 55), ("export", 77)]


def test_stored_code_with_another_signature_is_rebuilt(gpu_like, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    with monkeypatch.context() as older:
        older.setattr(DlpackLink, "convention", "")
        older.setattr(DlpackLink, "module", lambda self, program: program.stablehlo)
        torch_disc.export(model, (x,), tmp_path / "model.disc")
    monkeypatch.setattr(registry, "_BUILT_IN", (type(registry._BUILT_IN[0])(),))
    with counting() as change:
        assert_same(torch_disc.load(tmp_path / "model.disc")(x), model(x).detach())
    assert change.compiles == 1


def test_a_pinned_result_owns_its_memory(gpu_like):
    compiled = compile_whole(lambda x: annotate(x * 2, memory="pinned_host"))
    results = [compiled(torch.full((100,), float(i))) for i in range(4)]
    assert [x.unique().item() for x in results] == [0, 2, 4, 6]
    assert MemoryKind.of(results[0]) is MemoryKind.PINNED_HOST


@pytest.fixture
def tf32_settings():
    settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = [setting.fp32_precision for setting in settings]
    yield settings
    settings[0].fp32_precision, settings[1].fp32_precision = before


def test_tf32_settings_reach_the_module_at_call_time(gpu_like, tf32_settings, monkeypatch, tmp_path):
    modules, compile = [], XlaCompiler.compile
    monkeypatch.setattr(
        XlaCompiler, "compile", lambda self, p: modules.append(p.stablehlo) or compile(self, p)
    )
    compiled = compile_whole(lambda x, w: F.conv2d(x, w) @ x[0, 0, :6, :6], cache_dir=tmp_path)
    for matmul, convolution in [("ieee", "tf32"), ("ieee", "ieee"), ("tf32", "ieee")]:
        tf32_settings[0].fp32_precision, tf32_settings[1].fp32_precision = matmul, convolution
        compiled(torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3))
        for op, setting in [("dot_general", matmul), ("convolution", convolution)]:
            (line,) = [line for line in modules[-1].splitlines() if f"= stablehlo.{op}" in line]
            assert ("HIGHEST" in line) == (setting == "ieee")


@pytest.mark.generic
def test_a_missing_plugin_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **_: [])
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(CompileError) as caught:
        cuda.Cuda().compiler("xla", torch.device("cuda", 0))
    assert f'pip install "jax[cuda12]=={pjrt.VERSION}"' in str(caught.value)


@pytest.mark.generic
def test_the_client_opens_one_gpu_and_preallocates_nothing(monkeypatch):
    requests = []
    monkeypatch.setattr(cuda, "_plugin", lambda: "a plugin")
    monkeypatch.setattr(pjrt, "jax_plugin_client", lambda *a: requests.append(a) or pjrt.cpu_device(1).client)
    cuda.Cuda().link(torch.device("cuda", 3))
    ((name, options),) = requests
    assert (name, options["preallocate"], options["visible_devices"]) == ("cuda", False, [3])


@pytest.mark.generic
def test_a_mixed_graph_is_split_at_its_transfers():
    from torch_disc.execution.compiled_graph import CompiledGraph
    from torch_disc.lowering.ir.graph import Graph, Node, TensorType, Var
    from torch_disc.options import Options

    aten, host, gpu = torch.ops.aten, torch.device("cpu"), torch.device("cuda", 1)
    x, a, b, c, d = (
        Var("v", TensorType(torch.float32, (4,), (1,), on)) for on in (host, host, gpu, gpu, host)
    )
    scale = Var("scale", TensorType(torch.float32, (), (), host))
    nodes = (
        Node(aten.sin.default, (x,), {}, a),
        Node(aten._to_copy.default, (a,), {"device": gpu}, b),
        Node(aten.mul.Tensor, (scale, b), {}, c),
        Node(aten._to_copy.default, (c,), {"device": host}, d),
    )
    steps = CompiledGraph(Graph((x, scale), nodes, (d,)), Options(fallback=False)).plan().steps.nodes
    places = [step.op.site.device if hasattr(step.op, "site") else step.name for step in steps]
    assert places == [host, "aten._to_copy", gpu, "aten._to_copy"]
    assert steps[2].op.site.accelerator is get_accelerator("cuda")
