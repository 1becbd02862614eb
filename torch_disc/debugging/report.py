"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

JSON_VERSION = 1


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


@dataclass(frozen=True)
class RegionReport:
    kind: str
    name: str
    compiler: str
    device: str
    ops: Mapping[str, int]
    problem: str | None  # why it runs in PyTorch after all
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
class Report:
    """Print it, convert it with `to_json`, or save it as a page with `save_html`."""

    name: str
    graphs: tuple[GraphReport, ...]
    graph_breaks: tuple[Break, ...]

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

    def __repr__(self) -> str:
        from torch_disc.debugging.text import render

        return render(self)

    def to_json(self) -> str:
        return json.dumps({"version": JSON_VERSION, **dataclasses.asdict(self)}, indent=2)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no other file and no network."""
        from torch_disc.debugging.page import render

        Path(path).write_text(render(self), encoding="utf-8", errors="backslashreplace")
