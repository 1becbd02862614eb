"""The real object code for processors that the host need not be: built always, and emulated on request."""

import ctypes
import dataclasses
import functools
import re
import shutil
import subprocess
from pathlib import Path

import kernel_support
import llvmlite.binding as llvm
import object_files
import pytest
import torch
import torch.nn.functional as F
from kernel_support import assert_kernels, at_any_size, buffers_of, needs_kernels, program_of, registered
from torch.nn.attention.flex_attention import flex_attention

from support import assert_same, cloned, compile_whole
from torch_disc.kernel_ir.calling import MOST_BUFFERS
from torch_disc.kernel_ir.graph import from_spec
from torch_disc.lowering.module import lower
from torch_disc.runtime.kernels import ffi, generator, team
from torch_disc.runtime.kernels.directory import new_directory
from torch_disc.runtime.kernels.processors import AVX2, AVX512, NEON
from torch_disc.runtime.kernels.stages.table import WRITERS
from torch_disc.runtime.xla import control_register, delivery
from torch_disc.specs import KernelSpec
from torch_disc.system import abi
from torch_disc.warm_start import programs

pytestmark = needs_kernels

aten = torch.ops.aten
TEAM = KernelSpec(team.RUN, "", "")
ARM_LINUX = dataclasses.replace(NEON, triple=abi.LINUX.triples["aarch64"])
APPLE = dataclasses.replace(NEON, triple="arm64-apple-darwin")
WINDOWS = dataclasses.replace(AVX2, triple=abi.WINDOWS.triples["x86_64"])
TARGETS = {
    dataclasses.replace(AVX512, triple=abi.LINUX.triples["x86_64"]): ("ELF", "x86_64"),
    ARM_LINUX: ("ELF", "aarch64"),
    APPLE: ("Mach-O", "aarch64"),
    WINDOWS: ("ELF", "x86_64"),
}
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def attention(query, key, value, mask=None):
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, mask is None, attn_mask=mask
    )


def attention_gradients(grad, *inputs):
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, *inputs, *attention(*inputs), 0.0, True
    )


def convolution(x, weight):
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], x.shape[1] // weight.shape[1]
    result = aten.convolution(x, weight, None, *geometry)
    return result, *aten.convolution_backward(result, x, weight, None, *geometry, [True, True, False])[:2]


def messages(x, edges):
    sources, targets = (edges.abs() * 64).long()
    return x.index_add(0, targets, x[sources])


def pooled(x):
    geometry = [3, 3], [2, 2], [1, 1], [1, 1], False
    values, indices = aten.max_pool2d_with_indices(x := x.movedim(3, 1), *geometry)
    return values, aten.max_pool2d_with_indices_backward(values, x, *geometry, indices)


def inverted_residual(x, expand, filters, project):
    hidden = F.conv2d(F.conv2d(x.movedim(3, 1), expand).relu(), filters, padding=1, groups=len(filters))
    return F.conv2d(hidden, project).movedim(1, 3)


def layer(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


# The kernels that each calls, the function, and its operands' shapes.
CASES = {
    "fused": (
        ["Gemm+Depthwise+Gemm"],
        inverted_residual,
        (1, 80, 80, 8),
        (48, 8, 1, 1),
        (48, 1, 3, 3),
        (8, 48, 1, 1),
    ),
    "thin product": (["Gemm"], layer, (3, 421), (37, 421), (37,)),
    "short product": (["Gemm"], layer, (29, 421), (37, 421), (37,)),
    "tall product": (["Gemm"], layer, (131, 421), (37, 421), (37,)),
    "transposed product": (["Gemm"], lambda x, y: x.T @ y, (421, 131), (421, 37)),
    "norm": (["RowReduction"], lambda x, w: F.layer_norm(x, w.shape, w, w), (50, 203), (203,)),
    "softmax": (["RowReduction"], lambda x: x.log_softmax(-1), (50, 203)),
    "thin attention": (
        ["Attention"],
        attention,
        (1, 2, 1, 21),
        (1, 2, 99, 21),
        (1, 2, 99, 21),
        (1, 1, 1, 99),
    ),
    "attention": (["Attention", "AttentionGradients"], attention_gradients, *[(1, 2, 107, 21)] * 4),
    "convolution": ({"Gemm"}, convolution, (2, 19, 11, 10), (21, 19, 2, 3)),
    "depthwise": ({"Depthwise", "DepthwiseGradient"}, convolution, (2, 19, 11, 10), (19, 1, 3, 3)),
    "winograd": ({"WinogradTransform", "WinogradGradient"}, convolution, (2, 99, 11, 10), (101, 99, 3, 3)),
    "small groups": ({"Depthwise", "DepthwiseGradient"}, convolution, (2, 20, 11, 10), (20, 4, 3, 3)),
    "pooling": ({"MaxPool", "MaxPoolGradient"}, pooled, (2, 41, 40, 21)),
    "transposition": (["Transposition"], lambda x: x.mT.contiguous(), (3, 203, 131)),
    "concatenation": (["Concatenation"], lambda *x: torch.cat(x, 1).relu(), (900, 37), (900, 50)),
    "packed depthwise": ({"Depthwise"}, convolution, (2, 350, 7, 8), (350, 1, 5, 5)),
    "columns": (["ColumnReduction"], lambda x: (x * x).sum(0), (2000, 37)),
    "chain": (["Elementwise"], lambda x: x.tanh() * x.sigmoid(), (140_001,)),
    "scatter": (["Scatter"], messages, (500, 37), (2, 2000)),
}


def operands(name, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in CASES[name][2:]]


def flex(x, bias):
    return flex_attention(x, x, x, lambda score, b, h, i, j: score + bias[j - i])


def cached(cache, positions, rows):
    return cache.index_copy_(1, positions, rows).amax(1)


def updated(weight, momentum, grad):
    weight.sub_(momentum.mul_(0.5).add_(grad) / 8)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def int4_operands(rows):
    codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (64, 128), dtype=torch.int32), 1)
    return torch.randn(rows, 128), codes, 32, torch.randn(4, 64, 2) / 16


def experts_operands():
    return torch.randn(40, 16).bfloat16(), torch.randn(2, 24, 16).bfloat16(), torch.tensor([13, 40]).int()


# These go through torch.compile. The kernel that each calls, the function, and what makes its operands.
COMPILED = {
    "experts": ("GroupedGemm", lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), experts_operands),
    "flex": ("FlexAttention", flex, lambda: (torch.randn(1, 2, 43, 16), torch.randn(43))),
    "cache": ("RowSwap", cached, lambda: (torch.randn(4, 512, 64), torch.arange(3), torch.randn(4, 3, 64))),
    "update": ("Elementwise", updated, lambda: [torch.randn(140_001) for _ in range(3)]),
    "thin int8": ("Gemm", lambda x, w: torch._int_mm(x, w.T), lambda: (int8(3, 422), int8(37, 422))),
    "tall int8": ("Gemm", lambda x, w: torch._int_mm(x, w.T), lambda: (int8(131, 422), int8(37, 422))),
    "thin int4": ("Gemm", aten._weight_int4pack_mm_for_cpu, lambda: int4_operands(3)),
    "tall int4": ("Gemm", aten._weight_int4pack_mm_for_cpu, lambda: int4_operands(131)),
}


def compiled_with(processor, change, function, *arguments):
    """The result, with each program scheduled for that processor, and then replaced by `change`."""

    def lower_for_it(graph, sizes, capabilities, *rest):
        return change(
            lower(graph, sizes, dataclasses.replace(capabilities, blocking=processor.blocking), *rest)
        )

    with at_any_size(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_DISC_CACHE", "off")
        patch.setattr(programs, "lower", lower_for_it)
        return compile_whole(lambda *given: function(*given))(*arguments)


class Lowered(Exception):
    """Ends a call whose kernels the host cannot run."""


def stop(program):
    raise Lowered(program.kernels)


def kernels_of(processor, function, *arguments):
    with pytest.raises(Exception) as caught:
        compiled_with(processor, stop, function, *arguments)
    error = caught.value
    while not isinstance(error, Lowered):
        error = error.__cause__
    return error.args[0]


@functools.cache
def one_of_each_kind(blocking):
    processor = dataclasses.replace(NEON, blocking=blocking)
    lowered = (program_of(CASES[name][1], *operands(name), processor=processor) for name in CASES)
    specs = {spec.kind: spec for program in lowered for spec in program.kernels}
    for kind, function, make in COMPILED.values():
        if kind not in specs:
            specs |= {spec.kind: spec for spec in kernels_of(processor, function, *make())}
    [prepared] = program_of(layer, *operands("tall product"), processor=processor, frozen=[1]).kernels
    [half] = program_of(layer, *operands("tall product", torch.float16), processor=processor).kernels
    [int4] = kernels_of(processor, aten._weight_int4pack_mm_for_cpu, *int4_operands(3))
    return specs | {"team": TEAM, "prepared": prepared, "half": half, "int4": int4}


KINDS = ["team", *(stage.__name__ for stage in WRITERS), "Gemm+Depthwise+Gemm", "prepared", "half", "int4"]


@functools.cache
def built(kind, processor):
    return generator.generate(one_of_each_kind(processor.blocking)[kind], processor)


@pytest.mark.parametrize("processor", TARGETS, ids=lambda each: each.triple)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_builds_and_imports_only_what_its_system_has(kind, processor):
    *form, imports = object_files.describe(code := built(kind, processor))
    assert (
        tuple(form) == TARGETS[processor] and one_of_each_kind(processor.blocking)[kind].name.encode() in code
    )
    own = team.STATE if kind == "team" else team.RUN
    assert own in imports and imports - {own, team.PHASE} <= abi.abi_of(processor.triple).imports


def test_a_large_frame_is_probed_on_windows():
    """Its stacks grow a page at a time. Wine's do not, so nothing would fail there."""
    assert "__chkstk" in object_files.describe(built("team", WINDOWS))[2]


@pytest.mark.parametrize("processor", TARGETS, ids=lambda each: each.triple)
def test_the_calls_in_every_module_import_only_what_their_system_has(processor):
    machine = generator.target_machine(processor)
    for text in (control_register.handler_code(processor, 1), delivery.handler_code(processor)):
        imports = object_files.describe(machine.emit_object(generator.optimized(text, machine)))[2]
        assert imports and imports <= abi.abi_of(processor.triple).imports


def uses_x18(kind, processor):
    machine = generator.target_machine(processor)
    module = generator.optimized(
        generator.vector_code(one_of_each_kind(processor.blocking)[kind], processor), machine
    )
    return bool(re.search(r"\b[xw]18\b", machine.emit_assembly(module)))


def test_no_kernel_uses_the_register_that_apple_reserves():
    assert [kind for kind in KINDS if uses_x18(kind, APPLE)] == []
    assert any(uses_x18(kind, ARM_LINUX) for kind in KINDS)


def test_llvms_loader_links_apples_code():
    """It applies every relocation here too, though the code cannot run."""
    for name in {*abi.MACOS.imports, team.STATE}:
        llvm.add_symbol(f"_{name}", id(name))
    engine = llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), generator.target_machine(APPLE), use_lmm=True
    )
    for kind in KINDS:
        engine.add_object_file(llvm.ObjectFileRef.from_data(built(kind, APPLE)))
        engine.finalize_object()
        assert engine.get_function_address(one_of_each_kind(APPLE.blocking)[kind].name)


def linked(spec, folder):
    """A program that makes one call of the kernel."""
    macros = {"KERNEL": spec.name, "STATE": team.STATE, "STATE_BYTES": team.STATE_BYTES}
    macros["MAX_BUFFERS"] = MOST_BUFFERS
    for structure, fields in ffi.OFFSETS.items():
        macros.update({f"{structure}_{name.replace('.', '_')}": offset for name, offset in fields.items()})
    objects = {folder / f"{each.name}.o": each for each in (TEAM, spec)}
    for path, each in objects.items():
        path.write_bytes(generator.generate(each, ARM_LINUX))
    options = ["-static", "-pthread", *(f"-D{name}={value}" for name, value in macros.items())]
    source, program = Path(__file__).with_name("emulated_call.c"), folder / spec.name
    subprocess.run([COMPILER, *options, source, *objects, "-o", program], check=True)
    return program


class Emulator:
    """Makes handlers that run a kernel's Arm code, on copies of its buffers."""

    def __init__(self, folder):
        self.folder, self.statuses, self.kinds = folder, [], set()

    def target(self, spec, processor=NEON):
        return registered(
            spec, processor, lambda _: functools.partial(self.run, spec, linked(spec, self.folder))
        )

    def run(self, spec, program, frame):
        operands, results = (list(buffers_of(frame, side)) for side in ("args", "rets"))
        files = {
            self.folder / str(i): (ctypes.c_char * size).from_address(ctypes.c_int64.from_address(at).value)
            for i, (at, size) in enumerate(operands + results)
        }
        for i, (path, memory) in enumerate(files.items()):
            path.write_bytes(memory.raw if i < len(operands) else b"\xff" * len(memory))
        self.statuses.append(subprocess.run([EMULATOR, program, str(len(operands)), *files]).returncode)
        self.kinds.add(spec.kind)
        for i, (path, memory) in enumerate(files.items()):
            if i >= len(operands) or i in from_spec(spec).effects:
                memory.raw = path.read_bytes()

    def take_over(self, program):
        text = program.stablehlo
        for spec in program.kernels:
            text = text.replace(spec.name, self.target(spec))
        return dataclasses.replace(program, stablehlo=text, kernels=(), digest=f"emulated {program.digest}")


@pytest.fixture
def emulator(tmp_path):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip("needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    yield (emulator := Emulator(tmp_path))
    assert set(emulator.statuses) == {0}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float32) for name in CASES),
        *(
            (name, dtype)
            for name in ("thin product", "tall product", "norm")
            for dtype in (torch.bfloat16, torch.half)
        ),
    ],
    ids=str,
)
def test_aarch64_under_an_emulator(name, dtype, emulator, monkeypatch):
    monkeypatch.setattr(
        kernel_support, "run_on", functools.partial(kernel_support.run_on, target=emulator.target)
    )
    calls, function, *_ = CASES[name]
    assert_kernels(
        NEON, function, *operands(name, dtype), calls=calls, tolerance=2e-5 if name == "winograd" else None
    )


@pytest.mark.exhaustive
def test_preparing_a_weight_on_aarch64_under_an_emulator(emulator):
    inputs = operands("tall product")
    program = program_of(layer, *inputs, processor=NEON, frozen=[1])
    [got] = kernel_support.run_on(NEON, program, *inputs, new_directory().clone(), target=emulator.target)
    torch.testing.assert_close(got, layer(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_functions_on_aarch64_under_an_emulator(name, emulator):
    kind, function, make = COMPILED[name]
    eager, compiled = cloned(arguments := make()), cloned(arguments)
    want = torch.compile(function, backend="eager")(*eager) if name == "flex" else function(*eager)
    assert_same((compiled_with(NEON, emulator.take_over, function, *compiled), compiled), (want, eager))
    assert kind in emulator.kinds
