"""Calls that are replayed as CUDA graphs, against a stand-in for the driver."""

import contextlib
import ctypes
import gc
import shutil
import subprocess
import types
from pathlib import Path

import jaxlib
import pytest
import torch
from cuda_stand_ins import XLA_STREAM, CudaLibrary
from torch import nn
from torch.nn import functional as F

from support import assert_same, compile_whole, counting
from torch_disc.errors import CompileError, ConfigurationError, DiscError, DiscWarning
from torch_disc.runtime.accelerators import cuda
from torch_disc.runtime.cache import executables
from torch_disc.runtime.xla import capturing, pjrt, replay
from torch_disc.settings import Preview, cuda_previews

WARM = 3  # calls, of which the last is captured


def warmed(function, *arguments, **options):
    compiled = compile_whole(function, **options)
    for _ in range(WARM):
        compiled(*arguments)
    return compiled


def accumulate(total, x):
    return total.add_(x) * 2


def test_a_call_that_recurs_is_one_launch_on_the_current_stream(replaying):
    x, y = torch.randn(2, 16)
    with counting() as change:
        compiled = warmed(lambda x, y: (x + y, x * y), x, y)
    assert (change.captures, change.replays) == (1, 1)
    [launchable] = replaying.library.launchable
    for replaying.stream in (77, 78):
        replaying.calls.clear()
        replaying.library.calls.clear()
        x.neg_()
        with counting() as change:
            assert_same(compiled(x, y), (x + y, x * y))
        _, wait, launch, record = replaying.library.calls
        assert launch == ("cuGraphLaunch", launchable, replaying.stream)
        assert wait == ("cuStreamWaitEvent", replaying.stream, record[1], 0)
        assert record == ("cuEventRecordWithFlags", wait[2], replaying.stream, 0)
        assert replaying.calls == [("run",)]  # the graph's one node, with no signal, import or wait
        assert (change.captures, change.replays, change.input_copies) == (0, 1, 0)


def test_no_earlier_result_is_overwritten_and_other_inputs_are_read(replaying):
    xs = [torch.full((16,), float(i)) for i in range(3)]
    compiled = warmed(torch.neg, xs[0])
    with counting() as change:
        for _ in range(3):
            results = None
            results = [compiled(x) for x in xs]
            assert_same(results, [-x for x in xs])
    assert (change.captures, change.replays) == (2, 7)


def test_a_call_through_xla_takes_its_turn_too(replaying):
    compiled = warmed(torch.neg, x := torch.ones(16))
    replaying.library.calls = calls = replaying.calls
    calls.clear()
    compiled(x + 1)
    order = [call[0] for call in calls if call[0] != "import"]
    assert order[1:] == ["cuStreamWaitEvent", "signal", "run", "export", "cuEventRecordWithFlags"]


def test_numbers_and_random_keys_change_under_one_graph(replaying):
    compiled, x = compile_whole(lambda x, n: x * n + torch.rand(16), dynamic=None), torch.full((16,), 8.0)
    key, randint = torch.empty(2, dtype=torch.int32), torch.randint
    with counting() as change, pytest.MonkeyPatch.context() as patch:
        compiled(x, 1), compiled(x, 2)
        patch.setattr(torch, "randint", lambda *a, **k: key.copy_(randint(*a, **k)).detach())
        noise = [compiled(x, n) - 8 * n for n in range(3, 11)]
    assert change.captures == 1 and change.replays >= 5
    assert all(((each >= 0) & (each <= 1)).all() for each in noise)
    assert len({each[0].item() for each in noise}) == len(noise)


@pytest.mark.parametrize(
    "failing", ["cuStreamBeginCapture_v2", "cuStreamEndCapture", "cuGraphInstantiateWithFlags", "XLA"]
)
def test_a_failed_capture_warns_once_and_updates_once(replaying, failing):
    (replaying.runtime.errors if failing == "XLA" else replaying.library.failures[failing]).append(
        "INTERNAL: not permitted in a capture" if failing == "XLA" else 900
    )
    compiled, total, x = compile_whole(accumulate), torch.zeros(16), torch.ones(16)
    with counting() as change, pytest.warns(DiscWarning, match="STAND_IN|not permitted") as caught:
        assert [compiled(total, x)[0].item() for _ in range(6)] == [2, 4, 6, 8, 10, 12]
    assert len(caught) == 1 and change.replays == 0
    assert replaying.library.names().count("cuStreamBeginCapture_v2") == 1


def test_a_capture_that_lacked_memory_is_tried_again(replaying):
    replaying.library.failures["cuGraphInstantiateWithFlags"].append(2)
    compiled, total, x = compile_whole(accumulate), torch.zeros(16), torch.ones(16)
    with counting() as change, pytest.warns(DiscWarning, match="could not be captured"):
        assert [compiled(total, x)[0].item() for _ in range(5)] == [2, 4, 6, 8, 10]
    assert change.replays == 2


def test_a_failed_launch_raises(replaying):
    compiled = warmed(torch.neg, x := torch.ones(16))
    replaying.library.failures["cuGraphLaunch"].append(710)
    with pytest.raises(RuntimeError, match="cuGraphLaunch failed with CUDA_ERROR"):
        compiled(x)
    assert_same(compiled(x), -x)


def test_wandering_addresses_stop_being_captured_and_old_graphs_are_freed(replaying, monkeypatch):
    monkeypatch.setattr(replay, "REMEMBERED_GRAPHS", 2)
    monkeypatch.setattr(replay, "MOST_CREDIT", 4 * replay.CAPTURE_COST)
    rows = torch.randn(20, 16)
    compiled = compile_whole(torch.neg)
    with counting() as change:
        for x in [*rows, *rows, *rows]:
            assert_same(compiled(x), -x)
    assert 4 <= change.captures <= 6
    assert len(replaying.library.launchable) <= 3  # the last to go waits for the next capture
    names = replaying.library.names()
    assert names[names.index("cuGraphExecDestroy") - 1] == "cuEventSynchronize"


def test_an_executable_outlives_its_running_graphs(replaying):
    warmed(torch.neg, torch.ones(16))
    torch._dynamo.reset()
    executables.loaded.clear()
    gc.collect()
    [(launchable, loaded)] = replaying.pool.retired
    assert launchable in replaying.library.launchable and "negate" in pjrt.optimized_hlo(loaded)


def test_a_misaligned_input_and_a_thread_with_no_context(replaying):
    memory, x = torch.zeros(17), torch.ones(16)
    compiled = compile_whole(accumulate)
    for _ in range(5):
        replaying.library.context = None
        result = compiled(memory[1:].detach(), x)
    assert memory.tolist() == [0] + [5] * 16 and result.eq(10).all()


def test_results_lie_on_the_inputs_gpu_while_torch_has_put_off_a_switch(replaying):
    compiled = warmed(torch.neg, x := torch.ones(16))
    replaying.gpu = 1  # and the driver's context stays
    with counting() as change:
        assert_same(compiled(x), -x)
    assert change.replays == 1 and replaying.gpu == 1


def test_training_gives_eagers_state(replaying):
    def train(compile):
        torch.manual_seed(0)
        model, x, labels = (
            nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)),
            torch.randn(6, 8),
            torch.arange(6) % 4,
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        loss_of, update = (
            compile(lambda: F.cross_entropy(model(x), labels)),
            compile(lambda: optimizer.step()),
        )
        for _ in range(7):
            loss_of().backward()
            update()
            optimizer.zero_grad(set_to_none=False)
        return model.state_dict()

    with counting() as change:
        got = train(lambda f: torch.compile(f, backend="disc", options={"fallback": False}))
    assert_same(got, train(lambda f: f))
    assert change.captures >= 2 and change.replays >= 8


@contextlib.contextmanager
def users_graph(stand_in):
    library, nodes = stand_in.library, []
    library.begin(stand_in.stream)
    try:
        yield lambda: [node() for node in nodes]
    finally:
        nodes += library.graphs.pop(library.capturing.pop(stand_in.stream))


def test_a_users_graph_takes_the_call_as_a_child(replaying):
    compiled, total, x = compile_whole(accumulate), torch.zeros(16), torch.ones(16)
    compiled(total, x)
    replaying.calls.clear()
    with users_graph(replaying) as launch:
        result = compiled(total, compiled(total, x))
    assert total.eq(1).all() and "signal" not in replaying.counts()
    torch._dynamo.reset()
    executables.loaded.clear()
    replaying.library.calls.clear()
    launch()
    assert total.eq(6).all() and result.eq(12).all() and len(replaying.pool.pinned) == 1
    assert replaying.library.names() == ["wait node", "record node"] * 2


def test_a_loop_is_left_to_xla_and_refused_in_a_users_graph(replaying):
    def function(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2,), (x,))[0]

    with counting() as change, pytest.warns(DiscWarning, match="`while`") as caught:
        compiled = warmed(function, x := torch.ones(16))
        assert compiled(x).eq(8).all()
    assert change.captures == 0 and len(caught) == 1
    with pytest.raises(DiscError, match=r"cannot capture.*`while`"), users_graph(replaying):
        compiled(x)
    assert XLA_STREAM not in replaying.library.capturing


@pytest.mark.generic
@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        (
            '%a = custom-call(), custom_call_target="__cublas$lt$matmul"',
            "%b = f32[] get-tuple-element(%c)",
            None,
        ),
        ('%a = custom-call(), custom_call_target="xla.gpu.ext.cub_sort_keys"', "%b = () tuple()", None),
        ('%a = custom-call(), custom_call_target="a_callback"', "%b = () tuple()", "a_callback"),
        ("%a = f32[] conditional(%p)", "%b = () tuple()", "conditional"),
        ("%a = f32[] parameter(0)", "%b = f32[] copy(%c)", "after the end"),
    ],
)
def test_what_can_be_captured(before, after, reason):
    hlo = f'ENTRY %main {{\n{before}\n%c = custom-call(%a), custom_call_target="disc_capture"\n{after}\n}}\n'
    found = capturing.why_uncapturable(hlo)
    assert reason in found if reason else found is None


@pytest.mark.generic
def test_the_handlers_offsets_are_those_of_xlas_header():
    if not (compiler := shutil.which("cc")):
        pytest.skip("needs a C compiler")
    fields = {
        **capturing.OFFSETS,
        "Stream_Get_Args.ctx": 16,
        "Stream_Get_Args.stream": 24,
        "Error_Create_Args.message": 16,
        "Error_Create_Args.errc": 24,
    }
    lines = [
        f'static_assert(offsetof(XLA_FFI_{name.replace(".", ", ", 1)}) == {offset}, "{name}");'
        for name, offset in fields.items()
    ]
    command = [compiler, "-fsyntax-only", "-xc++", f"-I{Path(jaxlib.__file__).parent / 'include'}", "-"]
    # Releases name this structure differently.
    extension = "using XLA_FFI_Extension_Base = decltype(XLA_FFI_Metadata_Extension::extension_base);"
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', extension, *lines])
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.generic
def test_previews_are_off_until_they_are_named(monkeypatch):
    assert cuda_previews() == set()
    for typed, meant in [
        (" Replay, attention\n", 2),
        ("attention-dropout", 2),
        ("ALL", len(Preview)),
        (" ", 0),
    ]:
        monkeypatch.setenv("TORCH_DISC_CUDA_PREVIEW", typed)
        assert len(cuda_previews()) == meant
    monkeypatch.setenv("TORCH_DISC_CUDA_PREVIEW", "graphs")
    with pytest.raises(ConfigurationError, match=r"'graphs'.*replay, attention"):
        cuda_previews()


@pytest.mark.generic
def test_a_gpus_links_share_one_pool_and_compile_in_another_client(four_gpus, monkeypatch, deterministic):
    accelerator, library, gpu = cuda.Cuda(), CudaLibrary(), torch.device("cuda", 1)
    assert not isinstance(cuda.Cuda().link(gpu), replay.ReplayLink)
    monkeypatch.setenv("TORCH_DISC_CUDA_PREVIEW", "replay")
    monkeypatch.setattr(capturing, "register", lambda platform: None)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: types.SimpleNamespace())
    with pytest.raises(CompileError, match="too old"):
        accelerator.link(gpu)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    first = accelerator.link(gpu)
    deterministic(True)
    assert accelerator.link(gpu).pool is first.pool is not accelerator.link(torch.device("cuda", 2)).pool
    assert [options.get("allocator") for options in four_gpus] == [None, "platform", "bfc"]
    assert first._compiling is not first.device and first.flags["xla_gpu_enable_command_buffer"] == ""
