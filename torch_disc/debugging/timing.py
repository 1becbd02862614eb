"""Times each fusion and kernel of a region on the CPU, and traces it back to the user's ops."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import math
import re
import statistics
import timeit
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from torch_disc.debugging.findings import PartReport, SourceOp
from torch_disc.errors import CompileError
from torch_disc.events import Build
from torch_disc.execution.building import Loaded
from torch_disc.execution.region import Region
from torch_disc.lowering.hlo.locations import WITH
from torch_disc.lowering.ir.graph import Graph, Node, Var
from torch_disc.lowering.ir.shapes import Size
from torch_disc.runtime.dispatch import Launcher
from torch_disc.runtime.xla import pjrt
from torch_disc.torch_private.operators import schema

log = logging.getLogger(__name__)

MAX_RUNS, ENOUGH_SECONDS = 5, 1.0

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<opcode>[a-z-]+)\((?P<operands>[^)]*).*", re.MULTILINE
)
_CONTAINERS = ("while", "conditional", "call")  # their time is that of their instructions
# Arithmetic on sizes is made once, under the label of the first op that needs it.
_FREE = re.compile(r" (bitcast|parameter|constant|broadcast|iota)\(| = s(32|64)\[\] ")
_PRODUCT = re.compile(r" (dot|convolution)\(")


@dataclasses.dataclass(frozen=True)
class Part:
    """One step of an executable."""

    name: str
    kind: str
    seconds: float
    nodes: tuple[Node, ...]
    anchors: tuple[Node, ...]  # those of the nodes that it exists for
    bytes: float = math.inf  # of its operands and results, if they are known

    def report(self) -> PartReport:
        sources = ((node.name, node.source) for node in self.nodes)
        ops = (SourceOp(name, *((at.file, at.line) if at else (None, None))) for name, at in sources)
        return PartReport(self.name, self.kind, self.seconds, tuple(dict.fromkeys(ops)))


@dataclasses.dataclass
class Timed:
    """An executable, or an op in PyTorch, that the explained call has run."""

    body: Graph
    sizes: Mapping[sympy.Basic, int | float]  # in its first call
    parts: tuple[Part, ...]
    calls: int = 0


class Timings:
    """Hears of each step of the explained call, and times it the first time."""

    def __init__(self) -> None:
        self._steps: dict[Region | Node, dict[Build | None, Timed]] = collections.defaultdict(dict)

    def of(self, step: Region | Node) -> Collection[Timed]:
        return self._steps.get(step, {}).values()

    def parts_of(self, build: Build) -> tuple[Part, ...]:
        return next((builds[build].parts for builds in self._steps.values() if build in builds), ())

    def calling(self, region: Region, loaded: Loaded, inputs: Sequence[Any]) -> None:
        builds = self._steps[region]
        if loaded.build not in builds:
            sizes = dict(_sizes(region.body.inputs, inputs))
            builds[loaded.build] = Timed(region.body, sizes, _time_parts(region, loaded, inputs))
        builds[loaded.build].calls += 1

    def ran(self, node: Node, args: Any, kwargs: Any, result: Any) -> None:
        if node not in self._steps:
            sizes = dict(_sizes((node.args, node.result), (args, result)))
            parts = _time_op(node, functools.partial(node.op, *args, **kwargs))
            self._steps[node][None] = Timed(Graph(node.inputs, (node,), node.outputs), sizes, parts)
        self._steps[node][None].calls += 1


def _sizes(traced: Any, real: Any) -> Iterator[tuple[sympy.Basic, int | float]]:
    if isinstance(traced, Size):
        yield traced.expr, real
    elif isinstance(traced, Var) and traced.type and isinstance(real, torch.Tensor):
        yield from _sizes(traced.type.shape, real.shape)
    elif isinstance(traced, list | tuple) and isinstance(real, list | tuple):
        for pair in zip(traced, real, strict=False):
            yield from _sizes(*pair)


def _time_parts(region: Region, loaded: Loaded, inputs: Sequence[Any]) -> tuple[Part, ...]:
    """Runs the region a few times more, and changes no input. The slowest part comes first."""
    site, program = region.site, loaded.launcher.program
    if (site.compiler, site.accelerator.name) != ("xla", "cpu"):
        return ()
    labels = region.body.labels()
    module = _Module(loaded.launcher.executable.optimized_text() or "")
    written = {j for _, j in program.overwrites}

    def call() -> functools.partial[Any]:
        copies = [x.detach().clone() if j in written else x for j, x in enumerate(inputs)]
        # Only a binding's first call is sure to go through PJRT, whose profiler sees the instructions.
        unbound = dataclasses.replace(loaded, launcher=Launcher(program, loaded.launcher.executable))
        return functools.partial(region.launch, unbound, copies)

    try:
        if not module.labels <= set(labels.values()):
            # It comes from the cache, where other ops once gave the same module.
            compiler = site.accelerator.compiler(site.compiler, site.device)
            launcher = Launcher(program, compiler.load(compiler.compile(program), program))
            loaded = dataclasses.replace(loaded, launcher=launcher)
            module = _Module(launcher.executable.optimized_text() or "")
        call()()  # a first run builds XLA's library kernels
        runs = [pjrt.time_instructions(call())]
        while len(runs) < MAX_RUNS and sum(sum(run.values()) for run in runs) < ENOUGH_SECONDS:
            runs.append(pjrt.time_instructions(call()))
    except (CompileError, pjrt.Error) as error:
        log.warning("%s was not timed: %s", region.name, error)
        return ()

    def nodes(wanted: Collection[str]) -> tuple[Node, ...]:
        return tuple(node for node, label in labels.items() if label in wanted)

    kernels, parts = {kernel.name for kernel in program.kernels}, []
    for name in runs[0].keys() & module.instructions.keys():
        if kind := module.kind(name, kernels):
            served, anchors = module.labels_of(name)
            seconds = statistics.median(run.get(name, 0.0) for run in runs)
            parts.append(Part(name, kind, seconds, nodes(served), nodes(anchors), module.bytes_of(name)))
    return tuple(sorted(parts, key=lambda part: -part.seconds))


def _time_op(node: Node, call: Callable[[], object]) -> tuple[Part, ...]:
    """Of an op that PyTorch runs on the CPU, if it can run again to no effect."""
    is_pure = not (schema(node.op).is_mutable or torch.Tag.nondeterministic_seeded in node.op.tags)
    if not is_pure or any(var.type and var.type.device.type != "cpu" for var in node.inputs + node.outputs):
        return ()
    runs: list[float] = []
    while len(runs) < MAX_RUNS and sum(runs) < ENOUGH_SECONDS:
        runs.append(timeit.timeit(call, number=1))
    return (Part(node.name, "aten", statistics.median(runs), (node,), (node,)),)


class _Module:
    """The little that is needed of XLA's optimized HLO."""

    def __init__(self, text: str) -> None:
        self.instructions = {match["name"]: match for match in _INSTRUCTION.finditer(text)}
        self._computations = {match[1]: match[0] for match in _COMPUTATION.finditer(text)}
        self.labels = _labels(text)

    def kind(self, name: str, kernels: Collection[str]) -> str | None:
        instruction = self.instructions[name]
        if instruction["opcode"] in _CONTAINERS:
            return None
        target = re.search(r'custom_call_target="([^"]*)"', instruction[0])
        return "kernel" if target and target[1] in kernels else "fusion"

    def bytes_of(self, name: str) -> int:
        operands = re.findall(r"%([^\s,]+)", self.instructions[name]["operands"])
        types = " ".join(self.instructions[each]["type"] for each in {name, *operands})
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
        return (
            sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)
            // 8
        )

    def labels_of(self, name: str) -> tuple[set[str], set[str]]:
        """All of an instruction's, and those of its products, its anchors or its result."""
        line = self.instructions[name][0]
        called = re.search(r"calls=%([^\s,]+)", line)
        fused = self._computations.get(called[1], "").splitlines() if called else []
        every = _labels("\n".join([line, *(inner for inner in fused if not _FREE.search(inner))]))
        products = "\n".join(filter(_PRODUCT.search, fused))
        return every, _labels(products) or _labels(re.sub(f';{WITH}\\b[^"]*', "", line))


def _labels(text: str) -> set[str]:
    """XLA lists the name of each operation's location, or those of a fused one, as its `op_name`."""
    return set(re.findall(r"[\w.]+#\d+", " ".join(re.findall(r'op_name="([^"]*)"', text))))
