"""The judge of random programs sees small errors, and excuses nothing but PyTorch's own."""

import contextlib
import ctypes
import dataclasses
import warnings

import pytest
import torch
from kernel_support import HOST, buffers_of, needs_kernels, registered
from random_programs import judge as judging
from random_programs.judge import Run, Standard, judge
from random_programs.kernels import KINDS, kinds_of, watching, winograd_results
from random_programs.observing import observe
from random_programs.program import Call, Input, Program, Statement

import torch_disc
from support import compile_whole
from torch_disc.execution import building
from torch_disc.runtime import background
from torch_disc.runtime.xla import pjrt


def program_of(expressions, *inputs, trained=False, **fields):
    """It returns each expression. An input is a shape, or the arguments of an `Input`. `~` marks rounding."""
    made = [
        Input(f"a{i}", **x) if isinstance(x, dict) else Input(f"a{i}", x, torch.float32, trained=trained)
        for i, x in enumerate(inputs)
    ]
    statements = [
        Statement(f"v{i} = {text.removeprefix('~')}", is_exact=not text.startswith("~"))
        for i, text in enumerate(expressions.split("; "))
    ]
    return Program(tuple(made), tuple(statements), tuple(line.target for line in statements), **fields)


def eager(program):
    return observe(program, program.function(), Call())


def faults_after(program, name, index, error, winograd=()):
    got = eager(program)
    got[name][index] += error
    return list(Standard(program, Call(), eager(program), winograd).faults(got))


def bits(dtype, *shape):
    return {"shape": shape, "dtype": dtype, "values": "any bits"}


HEADS, IMAGES, ROWS = [(1, 2, 32, 16)] * 3, (2, 64, 14, 14), (64, 64)
CHANNELS_LAST = {"shape": (2, 64, 24, 24), "dtype": torch.float32, "layout": "rotated", "trained": True}
CONVOLVED = program_of("F.conv2d(a0, a1, padding=1)", IMAGES, (64, 64, 3, 3), trained=True)
REACHING = {
    ("Attention", "AttentionGradients"): program_of(
        "~F.scaled_dot_product_attention(a0, a1, a2)", *HEADS, trained=True
    ),
    ("ColumnReduction",): program_of("a0.sum(0)", (1024, 64)),
    ("Depthwise", "DepthwiseGradient"): program_of(
        "F.conv2d(a0, a1, padding=1, groups=64)", IMAGES, (64, 1, 3, 3), trained=True
    ),
    ("Elementwise",): program_of("~(a0 * 2).sigmoid()", (512, 256)),
    ("FlexAttention",): program_of("~flex(a0, a1, a2)", *HEADS),
    ("GroupedGemm",): program_of(
        "grouped_linear(a0, a1, a2)", ROWS, (4, 16, 64), {"shape": (3,), "dtype": torch.int64, "below": 8}
    ),
    ("RowReduction",): program_of("~a0.log_softmax(-1)", ROWS),
    ("MaxPool", "MaxPoolGradient"): program_of("F.max_pool2d(a0, 2)", CHANNELS_LAST),
    ("Gemm (bfloat16)",): program_of("a0.bfloat16() @ a1.bfloat16()", ROWS, ROWS),
    ("Gemm (convolution)",): program_of("F.conv2d(a0, a1, stride=2)", IMAGES, (16, 64, 3, 3)),
    ("Gemm (int4 weight)",): program_of(
        "~int4_linear(a0, a1, a2)", ROWS, bits(torch.uint8, 64, 32), (2, 64, 2)
    ),
    ("Gemm (int8 weight)",): program_of("~int8_linear(a0, a1, a2)", ROWS, bits(torch.int8, 64, 64), (64,)),
    ("Gemm (int8)",): program_of("torch._int_mm(a0, a1.T)", *[bits(torch.int8, 64, 64)] * 2),
    ("Gemm (pack_a)",): program_of("~(a0 @ a1.T).tanh()", ROWS, ROWS),
    ("Gemm (pack_b)",): program_of("~F.gelu(a0 @ a1)", (100, 64), ROWS),
    ("Gemm (gemv)",): program_of("~F.silu(a0 @ a1)", (2, 128), (128, 128)),
    ("RowSwap",): program_of("a0.index_copy_(0, torch.arange(3) + 5, a1).sum(1)", (4096, 8), (3, 8)),
    ("Scatter",): program_of(
        "a0.index_add(0, a1, a0 * 2)", (1024, 64), {"shape": (1024,), "dtype": torch.int64, "below": 1024}
    ),
    ("Concatenation",): program_of("torch.cat([a0, a0], 1)", (256, 256)),
    ("Transposition",): program_of("a0.T.contiguous()", (256, 256)),
    ("WinogradTransform", "WinogradGemm", "WinogradGradient"): CONVOLVED,
}
PROGRAMS = {kind: program for kinds, program in REACHING.items() for kind in kinds}


def spoil_one_element(frame, kind):
    """By a ten-thousandth, or by the last bit of a narrower type."""
    operands, results = (list(buffers_of(frame, side)) for side in ("args", "rets"))
    pointer, size = operands[1] if kind == "RowSwap" else results[0]  # that one writes to its table
    memory = (ctypes.c_char * size).from_address(ctypes.c_int64.from_address(pointer).value)
    if kind in ("Gemm (int8)", "Gemm (bfloat16)"):
        torch.frombuffer(memory, dtype=torch.int16)[0] ^= 1
    else:
        x = torch.frombuffer(memory, dtype=torch.float32)
        x[x.abs().argmax()] *= 1 + (2**-7 if kind == "GroupedGemm" else 1e-4)


@needs_kernels
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # as from a kernel's handler
@pytest.mark.parametrize("kind", KINDS)
def test_a_small_error_in_each_kind_of_kernel_is_caught(kind, monkeypatch):
    """The first call is left right, so that the verdict can be seen to rest on the error alone."""
    calls = Call(), Call(s=0.5)
    observed, fetch = [], building.fetch

    def with_error(run):
        def handle(frame):
            status = run(frame)
            if observed[-1] == calls[1]:
                spoil_one_element(frame, kind)
            return status

        return handle

    def fetch_with_error(lowered, *arguments):
        text, others = lowered.stablehlo, [spec for spec in lowered.kernels if kind not in kinds_of(spec)]
        if len(others) < len(lowered.kernels):
            for spec in set(lowered.kernels) - set(others):
                text = text.replace(spec.name, registered(spec, HOST, with_error))
            lowered = dataclasses.replace(lowered, stablehlo=text, digest=f"{lowered.digest} {kind}")
        return fetch(lowered, *arguments)

    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    monkeypatch.setattr(building, "fetch", fetch_with_error)
    monkeypatch.setattr(judging, "observe", lambda *a, **k: observed.append(a[2]) or observe(*a, **k))
    verdict = judge(dataclasses.replace(PROGRAMS[kind], calls=calls))
    assert kind in verdict.kernels and verdict.status == "failed"
    assert all(
        line.startswith("call 1") and "elements differ" in line for line in verdict.problem.split("\n")
    )


@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 1e-4), (torch.float16, 0.2)]
)
@pytest.mark.parametrize("name", ["result 0", "gradient of a0"])
def test_one_wrong_element_is_seen(dtype, error, name):
    program = program_of("~a0.sin()", {"shape": (40, 50), "dtype": dtype, "trained": True})
    assert faults_after(program, name, (3, 4), error) == [name]


def test_an_exact_programs_gradient_must_have_equal_bits():
    program = program_of("a0 * a0", (40, 50), trained=True)
    assert faults_after(program, "gradient of a0", (3, 4), 3e-7) == ["gradient of a0"]


def test_float64_judges_a_program_with_a_quantized_product():
    """Eager may round the mean of equal values, and so give them a deviation."""
    constant = {"shape": (16, 33), "dtype": torch.float32, "values": "constant", "level": 200.3}
    program = program_of(
        "~int8_linear(a0, a1, a2); ~a3.std()", ROWS, bits(torch.int8, 64, 64), (64,), constant
    )
    standard = Standard(program, Call(), eager(program) | {"result 1": torch.tensor(4.6e-5)})
    assert not standard.fault("result 1", torch.tensor(0.0))
    assert standard.fault("result 1", torch.tensor(1e-3))


@pytest.mark.parametrize(
    ("depth", "ours", "eagers", "is_right"),
    [
        (65536, -1e-4, 2e-4, True),
        (65536, -3e-4, 2e-4, False),
        (65536, 1e-4, 0, False),
        (65536, 1e-2, 2e-2, False),
        (64, -1e-4, 2e-4, False),
    ],
)
def test_a_long_sum_may_be_only_as_far_off_as_eagers(depth, ours, eagers, is_right):
    program = program_of("~a0 @ a0", (depth,))
    exact = eager(program)["result 0"]
    standard = Standard(program, Call(), eager(program) | {"result 0": exact * (1 + eagers)})
    # The allowance is measured around eager's true result.
    standard._allowances = Standard(program, Call(), eager(program))._allowances
    assert (not standard.fault("result 0", exact * (1 + ours))) == is_right


@needs_kernels
def test_winograds_results_are_known_one_by_one():
    program = program_of(
        "F.conv2d(a0, a1, stride=2); F.conv2d(a0, a2, padding=1); F.conv2d(a0.detach(), a3, padding=1)",
        *[IMAGES, *[(64, 64, 3, 3)] * 3],
        trained=True,
    )
    with watching() as ran:
        observe(program, compile_whole(program.function()), Call())
    parts = {(number, part) for number in (1, 2) for part in ("result", "weight's gradient")}
    assert winograd_results(ran) == {*parts, (1, "input's gradient")}


def test_winograds_allowance_covers_its_own_results_alone():
    program = program_of("F.conv2d(a0, a1); F.conv2d(a0, a2)", IMAGES, *[(64, 64, 3, 3)] * 2, trained=True)
    names = ["result 0", "result 1", "gradient of a0", "gradient of a1", "gradient of a2"]

    def allowed(*winograd):
        return [name for name in names if not faults_after(program, name, (0, 0, 0, 0), 1e-5, winograd)]

    assert allowed() == []
    assert allowed((1, "result")) == ["result 1"]
    assert allowed((0, "weight's gradient")) == ["gradient of a1"]


@pytest.mark.parametrize("fill", [-1e9, -9999.0])
def test_an_outlier_excuses_errors_only_in_the_windows_that_hold_it(fill):
    text = "F.pad(a0, (1, 0), value=fill); ~F.conv2d(v0, a1)"
    program, winograd = program_of(text, IMAGES, (64, 64, 3, 3), fill=fill), {(1, "result")}
    assert not faults_after(program, "result 1", (0, 0, 0, 0), fill * 1e-6, winograd)
    assert faults_after(program, "result 1", (0, 0, 0, 1), 0.01, winograd) == ["result 1"]


def verdict_if(monkeypatch, program, ours, theirs):
    """Each side changes eager's facts in its own way."""

    def runs(change):
        return {Call(): Run(change(eager(program)), [])}

    monkeypatch.setattr(judging, "_our_runs", lambda _: runs(ours))
    monkeypatch.setattr(judging._Peers, "_runs", lambda *_: runs(theirs))
    return judge(program)


def moving(**errors):
    return lambda facts: (
        facts | {f"gradient of {x}": facts[f"gradient of {x}"] + e for x, e in errors.items()}
    )


def raising(message):
    return lambda _: {"exception": f"RuntimeError: Something has gone wrong, since {message}"}


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        (moving(a0=1), moving(a0=1), "excused"),
        (moving(a0=1), moving(a0=2), "failed"),
        (moving(a0=1), moving(a1=1), "failed"),
        (moving(a0=1, a1=1), moving(a0=1), "failed"),
        (moving(a0=1), raising("x"), "failed"),
        (raising("x"), raising("x"), "excused"),
        (raising("x"), raising("y"), "failed"),
        (raising("x"), moving(a0=1), "failed"),
    ],
)
def test_a_fault_is_excused_only_if_aot_eager_has_the_same(monkeypatch, ours, theirs, status):
    program = program_of("~(a0 * a1).sin()", (4, 5), (4, 5), trained=True)
    assert verdict_if(monkeypatch, program, ours, theirs).status == status


def test_a_batch_norm_does_not_excuse_other_strides(monkeypatch):
    program = program_of("~F.batch_norm(a0, None, None, training=True); a0 * 2", (4, 5))
    monkeypatch.setattr(
        judging, "_our_runs", lambda _: {Call(): Run(eager(program) | {"strides of result 1": [1, 4]}, [])}
    )
    assert judge(program)[:2] == ("failed", "call 0, strides of result 1: [1, 4], not [5, 1]")


def test_a_warning_in_the_background_fails_a_program(monkeypatch):
    def fetch(*arguments, fetch=building.fetch):
        background.submit(
            lambda: warnings.warn("Slower than you think.", torch_disc.DiscWarning, stacklevel=1)
        )
        assert torch_disc.wait_for_compiles(60)
        return fetch(*arguments)

    monkeypatch.setattr(building, "fetch", fetch)
    verdict = judging.serve(program_of("a0 * 2", (4, 5)))
    assert verdict.status == "failed" and "Slower than you think" in verdict.problem


def test_small_results_can_be_made_to_take_the_path_of_large_ones(monkeypatch):
    shared, address = [], pjrt.passing_address
    monkeypatch.setattr(pjrt, "passing_address", lambda buffer: shared.append(None) or address(buffer))
    for context, count in [(contextlib.nullcontext, 0), (judging._as_large, 1), (contextlib.nullcontext, 1)]:
        torch.compiler.reset()
        with context():
            assert compile_whole(lambda x: x + 1)(torch.zeros(3)).tolist() == [1, 1, 1]
        assert len(shared) == count
