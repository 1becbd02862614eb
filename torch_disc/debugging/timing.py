"""Times each fusion and kernel of a region on the CPU, and traces it back to the user's ops."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch_disc.debugging.findings import PartReport, SourceOp
from torch_disc.errors import CompileError
from torch_disc.execution.building import Loaded
from torch_disc.execution.region import Region
from torch_disc.lowering.ir.graph import Graph, Node
from torch_disc.runtime.dispatch import Launcher
from torch_disc.runtime.xla import pjrt

log = logging.getLogger(__name__)

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?^}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(?P<name>\S+) = .*? (?P<opcode>[a-z-]+)\(.*", re.MULTILINE)
_CONTAINERS = ("while", "conditional", "call")  # their time is that of their instructions
_FREE = re.compile(r" (bitcast|parameter|constant|broadcast)\(")


def time_parts(region: Region, loaded: Loaded, inputs: Sequence[Any]) -> tuple[PartReport, ...]:
    """Runs the region twice more, and changes no input. The slowest part comes first."""
    site, program = region.site, loaded.launcher.program
    if (site.compiler, site.accelerator.name) != ("xla", "cpu"):
        return ()
    nodes = list(_nodes(region.body))
    module = _Module(loaded.launcher.executable.optimized_text() or "")
    try:
        if not set(module.frames.values()) <= {_frame(node) for node in nodes}:
            # It comes from the cache, and knows the lines where the same ops once stood.
            compiler = site.accelerator.compiler(site.compiler, site.device)
            launcher = Launcher(program, compiler.load(compiler.compile(program), program))
            loaded = dataclasses.replace(loaded, launcher=launcher)
            module = _Module(launcher.executable.optimized_text() or "")
        written = {j for _, j in program.overwrites}

        def call() -> functools.partial[Any]:
            copies = [x.detach().clone() if j in written else x for j, x in enumerate(inputs)]
            return functools.partial(region.launch, loaded, copies)

        call()()  # a first run builds XLA's library kernels
        seconds = pjrt.time_instructions(call())
    except (CompileError, pjrt.Error) as error:
        log.warning("%s was not timed: %s", region.name, error)
        return ()

    def source_ops(name: str) -> tuple[SourceOp, ...]:
        frames = module.frames_of(name)
        found = (
            SourceOp(n.name, n.source.file, n.source.line) for n in nodes if n.source and _frame(n) in frames
        )
        return tuple(dict.fromkeys(found))

    kernels = {kernel.name for kernel in program.kernels}
    kinds = {name: module.kind(name, kernels) for name in seconds.keys() & module.instructions.keys()}
    parts = [PartReport(name, kind, seconds[name], source_ops(name)) for name, kind in kinds.items() if kind]
    return tuple(sorted(parts, key=lambda part: -part.seconds))


class _Module:
    """The little that is needed of XLA's optimized HLO."""

    def __init__(self, text: str) -> None:
        self.instructions = {match["name"]: match for match in _INSTRUCTION.finditer(text)}
        self._computations = {match[1]: match[0] for match in _COMPUTATION.finditer(text)}
        # Lowering gives each location its op's name, which XLA lists as a function's.
        ops = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("\nFunctionNames\n")[2], re.MULTILINE))
        places = re.findall(r"^(\d+) {file_name_id=\d+ function_name_id=(\d+) line=(\d+)", text, re.MULTILINE)
        locations = {number: (ops.get(op), int(line)) for number, op, line in places}
        frames = re.findall(r"^(\d+) {file_location_id=(\d+)", text, re.MULTILINE)
        self.frames = {number: locations[location] for number, location in frames}

    def kind(self, name: str, kernels: Collection[str]) -> str | None:
        instruction = self.instructions[name]
        if instruction["opcode"] in _CONTAINERS:
            return None
        target = re.search(r'custom_call_target="([^"]*)"', instruction[0])
        return "kernel" if target and target[1] in kernels else "fusion"

    def frames_of(self, name: str) -> set[tuple[str | None, int]]:
        line = self.instructions[name][0]
        called = re.search(r"calls=%([^\s,]+)", line)
        fused = self._computations.get(called[1], "").splitlines() if called else []
        text = "\n".join([line, *(inner for inner in fused if not _FREE.search(inner))])
        return {self.frames[number] for number in re.findall(r"stack_frame_id=(\d+)", text)}


def _frame(node: Node) -> tuple[str, int | None]:
    return node.name, node.source.line if node.source else None


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.subgraphs:
            yield from _nodes(inner)
