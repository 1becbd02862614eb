"""A report for the terminal. The page borrows its phrases."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Iterator

from torch_disc.debugging.report import ExecutableReport, GraphReport, OpReport, RegionReport, Report

WIDTH = 100
LISTED_OPS = 6
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def render(report: Report) -> str:
    lines = [f"{report.name}: {counts(report)}", totals(report)]
    for graph in report.graphs:
        lines += ["", f"{graph.name}:", *_steps(graph)]
    if report.graph_breaks:
        lines += ["", "graph breaks:"]
    for entry in report.graph_breaks:
        lines += [f"  {entry.where}", _wrapped(entry.reason, 4)]
    # A file's name could otherwise send commands to the terminal.
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], "\n".join(lines))


def counts(report: Report) -> str:
    found = {
        "graph": report.graphs,
        "region": report.regions,
        "fallback": report.fallbacks,
        "library call": report.library_calls,
        "graph break": report.graph_breaks,
    }
    return ", ".join(plural(len(items), noun) for noun, items in found.items())


def totals(report: Report) -> str:
    if not report.graphs:
        return "Dynamo captured no tensor operations, so everything ran in PyTorch."
    built = [executable for region in report.regions for executable in region.executables]
    hits = sum(executable.source != "compiler" for executable in built)
    seconds = sum(executable.lower_seconds + executable.compile_seconds for executable in built)
    return f"{plural(len(built), 'executable')} in {seconds:.2f} s, with {plural(hits, 'cache hit')}"


def heading(region: RegionReport) -> str:
    return f"{plural(sum(region.ops.values()), 'op')}, {region.compiler} on {region.device}"


def facts(region: RegionReport) -> Iterator[tuple[str, str]]:
    listed = [f"{name} x{n}" if n > 1 else name for name, n in list(region.ops.items())[:LISTED_OPS]]
    others = len(region.ops) - len(listed)
    yield "ops", ", ".join(listed) + (f" and {plural(others, 'other kind')}" if others else "")
    temporaries = [e.temporary_bytes for e in region.executables if e.temporary_bytes is not None]
    memory = f"inputs {_size(region.input_bytes)}, outputs {_size(region.output_bytes)}"
    yield "memory", memory + (f", temporaries {_size(max(temporaries))}" if temporaries else "")
    yield from (("code", _origin(executable)) for executable in region.executables)
    if region.problem:
        yield "problem", f"runs in PyTorch. {region.problem}"
    elif not region.executables:
        yield "code", "not compiled until its sizes are known"


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _steps(graph: GraphReport) -> Iterator[str]:
    """An op that repeats, as in every layer of a model, stands once, where it first runs."""
    repeats = collections.Counter(step for step in graph.steps if isinstance(step, OpReport))
    for step in graph.steps:
        if isinstance(step, RegionReport):
            yield f"  {step.name:<10} {heading(step)}"
            yield from (_wrapped(f"{label:<8} {text}", 13, 9) for label, text in facts(step))
        elif times := repeats.pop(step, 0):
            yield f"  {step.kind:<10} {step.op} {step.reason}" + (f" (x{times})" if times > 1 else "")
            if step.file:
                yield f"{'':<13}{step.where}"


def _origin(executable: ExecutableReport) -> str:
    how = "compiled" if executable.source == "compiler" else f"cache hit ({executable.source})"
    return (
        f"{executable.tier} sizes, lowered in {executable.lower_seconds:.2f} s, "
        f"{how} in {executable.compile_seconds:.2f} s"
    )


def _size(size: float | None) -> str:
    if size is None:
        return "dynamic"
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def _wrapped(text: str, indent: int, hanging: int = 0) -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hanging),
        break_long_words=False,
        break_on_hyphens=False,
    )
