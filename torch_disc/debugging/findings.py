"""What `explain` finds, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torch_disc.events.retraces import Retrace


@dataclass(frozen=True)
class SourceOp:
    op: str
    file: str | None  # None if only torch.nn's own code leads to it
    line: int | None


@dataclass(frozen=True)
class PartReport:
    """One step of an executable."""

    name: str  # the instruction in the optimized HLO
    kind: str  # kernel, if it is a generated one, or fusion
    seconds: float  # in one call
    ops: tuple[SourceOp, ...]  # none for a copy that the compiler added


@dataclass(frozen=True)
class LayerReport:
    """The parts that serve one module, or several that share a kernel. Its figures are for all its calls."""

    graph: str
    compiled: bool  # or else it is one op that PyTorch runs
    modules: tuple[
        str, ...
    ]  # paths, or a line for ops outside any module; none for the compiler's own copies
    fused: tuple[str, ...]  # other modules, of which it does some or all of the elementwise work
    ops: tuple[str, ...]
    inputs: tuple[str, ...]  # such as "float32[1, 64, 56, 56]"
    outputs: tuple[str, ...]
    calls: int  # of its region or op
    seconds: float
    flops: int  # of its products, convolutions and attention, by their definitions
    bytes: int  # of its inputs and outputs
    bound: str  # arithmetic or memory, whichever would take longer at the machine's peak
    share_of_peak: float  # that time, over `seconds`


@dataclass(frozen=True)
class ExecutableReport:
    tier: str  # exact, bucket or unbounded
    source: str  # compiler, disk or memory
    key: str  # as `torch-disc cache show` takes it
    lower_seconds: float
    compile_seconds: float  # or to load it from the cache
    temporary_bytes: int | None
    stablehlo: str
    optimized: str | None
    kernels: Mapping[str, int]  # by op, the calls of generated kernels
    parts: tuple[PartReport, ...]  # the slowest first; none if it has not run, or not in XLA on the CPU


@dataclass(frozen=True)
class RegionReport:
    kind: str
    name: str
    compiler: str
    device: str
    ops: Mapping[str, int]
    problem: str | None  # why it runs in PyTorch after all
    kernel_problem: str | None  # why it has no generated kernels after all
    input_bytes: int | None
    output_bytes: int | None
    executables: tuple[ExecutableReport, ...]
    fx: str


@dataclass(frozen=True)
class OpReport:
    """An op that PyTorch runs."""

    kind: str  # fallback, library, pinned or host
    op: str
    reason: str
    file: str | None
    line: int | None

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "no source line"


@dataclass(frozen=True)
class GraphReport:
    name: str
    role: str  # inference, forward or backward
    steps: tuple[RegionReport | OpReport, ...]  # in the order in which they run
    fx: str


@dataclass(frozen=True)
class Break:
    where: str
    reason: str


@dataclass(frozen=True, repr=False)
class Findings:
    name: str
    graphs: tuple[GraphReport, ...]
    graph_breaks: tuple[Break, ...]
    retraces: tuple[Retrace, ...]  # of its functions in this process so far, and then in the explained call
    layers: tuple[LayerReport, ...]  # in the order of the graphs

    @property
    def regions(self) -> list[RegionReport]:
        return [step for graph in self.graphs for step in graph.steps if isinstance(step, RegionReport)]

    @property
    def fallbacks(self) -> list[OpReport]:
        return self._ops("fallback")

    @property
    def library_calls(self) -> list[OpReport]:
        return self._ops("library")

    def _ops(self, kind: str) -> list[OpReport]:
        return [s for graph in self.graphs for s in graph.steps if isinstance(s, OpReport) and s.kind == kind]
