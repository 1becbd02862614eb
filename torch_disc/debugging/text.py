"""A report for the terminal. The page borrows its phrases."""

from __future__ import annotations

import collections
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from torch_disc.debugging.findings import (
    ExecutableReport,
    Findings,
    GraphReport,
    LayerReport,
    OpReport,
    RegionReport,
)

WIDTH = 100
LISTED_OPS, LISTED_PARTS, LISTED_LAYERS, LISTED_SHAPES = 6, 8, 12, 3
LAYER_COLUMNS = ("ms", "time", "rate", "of peak", "layer", "shapes")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def render(report: Findings) -> str:
    lines = [f"{report.name}: {counts(report)}", totals(report)]
    for graph in report.graphs:
        lines += ["", f"{graph.name}:", *_steps(graph)]
    if len(report.layers) > 1:
        slowest = sorted(report.layers, key=lambda layer: -layer.seconds)[:LISTED_LAYERS]
        rest = len(report.layers) - len(slowest)
        lines += ["", "slowest layers:", textwrap.indent(layer_table(report, slowest), "  ")]
        lines += [f"  and {rest} more, in report.profile()"] if rest else []
    if report.graph_breaks:
        lines += ["", "graph breaks:"]
    for entry in report.graph_breaks:
        lines += [f"  {entry.where}", _wrapped(entry.reason, 4)]
    if report.retraces:
        lines += ["", "retraces:"]
    for retrace in report.retraces:
        lines.append(f"  {retrace.function} ({retrace.where}) was traced again, as {retrace.trace}")
        for failed in retrace.failed_guards:
            lines += [
                _wrapped(f"{failed.trace} does not fit: {failed.guard}", 4, 2),
                _wrapped(failed.advice, 6),
            ]
    return _printable("\n".join(lines))


def _printable(text: str) -> str:
    """A file's name could otherwise send commands to the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def layer_table(report: Findings, layers: Sequence[LayerReport]) -> str:
    rows = [LAYER_COLUMNS, *layer_rows(report, layers)]
    width = min(max(len(row[4]) for row in rows), WIDTH // 2)
    return _printable(
        "\n".join(
            "{:>8} {:>5} {:>13} {:>7}  {:<{}}  {}".format(*row[:5], width, row[5]).rstrip() for row in rows
        )
    )


def layer_rows(report: Findings, layers: Sequence[LayerReport]) -> Iterator[tuple[str, ...]]:
    total = sum(layer.seconds for layer in report.layers)
    is_one_graph = len({layer.graph for layer in report.layers}) == 1
    for layer in layers:
        time = f"{layer.seconds * 1e3:.3f}", f"{layer.seconds / (total or 1):.0%}"
        name = ("" if is_one_graph else f"{layer.graph}: ") + _layer_name(layer)
        amount, unit = (layer.flops, "GFLOP/s") if layer.bound == "arithmetic" else (layer.bytes, "GB/s")
        if amount and layer.seconds:
            speed = f"{amount / layer.seconds / 1e9:.1f} {unit}", f"{layer.share_of_peak:.0%}"
            yield *time, *speed, name, f"{_shapes(layer.inputs)} -> {_shapes(layer.outputs)}"
        else:
            yield *time, "", "", name, ""


def _layer_name(layer: LayerReport) -> str:
    """After the first, a path drops the parents that it shares with the first."""
    if not layer.modules:
        return "the compiler's own ops"
    first, *others = layer.modules
    parents = [first.rsplit(".", levels)[0] for levels in range(1, first.count(".") + 1)]

    def short(path: str) -> str:
        if ":" in path:  # a file and a line
            return os.path.basename(path)
        return next((path.removeprefix(parent) for parent in parents if path.startswith(f"{parent}.")), path)

    name = ", ".join([os.path.basename(first), *map(short, others)])
    name += "" if layer.compiled else f" ({layer.ops[0]} in PyTorch)"
    fused = [*map(short, layer.fused[:LISTED_SHAPES]), *["..."] * (len(layer.fused) > LISTED_SHAPES)]
    return (
        name
        + (f" (with {', '.join(fused)})" if fused else "")
        + (f" x{layer.calls}" if layer.calls > 1 else "")
    )


def _shapes(tensors: Sequence[str]) -> str:
    """Vectors, such as biases, come last. The usual dtype goes without saying."""
    ranked = sorted(tensors, key=lambda tensor: "," not in tensor)
    shown = [tensor.removeprefix("float32").replace(", ", "x") for tensor in ranked[:LISTED_SHAPES]]
    return " ".join([*shown, *["..."] * (len(ranked) > LISTED_SHAPES)])


def counts(report: Findings) -> str:
    found = {
        "graph": report.graphs,
        "region": report.regions,
        "fallback": report.fallbacks,
        "library call": report.library_calls,
        "graph break": report.graph_breaks,
    }
    return ", ".join(plural(len(items), noun) for noun, items in found.items())


def totals(report: Findings) -> str:
    if not report.graphs:
        return "Dynamo captured no tensor operations, so everything ran in PyTorch."
    built = [executable for region in report.regions for executable in region.executables]
    hits = sum(executable.source != "compiler" for executable in built)
    seconds = sum(executable.lower_seconds + executable.compile_seconds for executable in built)
    return f"{plural(len(built), 'executable')} in {seconds:.2f} s, with {plural(hits, 'cache hit')}"


def heading(region: RegionReport) -> str:
    return f"{plural(sum(region.ops.values()), 'op')}, {region.compiler} on {region.device}"


def facts(region: RegionReport) -> Iterator[tuple[str, str]]:
    yield "ops", _listed(region.ops)
    yield from (("kernels", _listed(e.kernels)) for e in region.executables if e.kernels)
    temporaries = [e.temporary_bytes for e in region.executables if e.temporary_bytes is not None]
    memory = f"inputs {_size(region.input_bytes)}, outputs {_size(region.output_bytes)}"
    yield "memory", memory + (f", temporaries {_size(max(temporaries))}" if temporaries else "")
    yield from (("code", _origin(executable)) for executable in region.executables)
    yield from (("time", line) for executable in region.executables for line in _times(executable))
    if region.kernel_problem:
        yield "problem", f"has no generated kernels. {region.kernel_problem}"
    if region.problem:
        yield "problem", f"runs in PyTorch. {region.problem}"
    elif not region.executables:
        yield "code", "not compiled until its sizes are known"


def _listed(ops: Mapping[str, int]) -> str:
    listed = [f"{name} x{n}" if n > 1 else name for name, n in list(ops.items())[:LISTED_OPS]]
    others = len(ops) - len(listed)
    return ", ".join(listed) + (f" and {plural(others, 'other kind')}" if others else "")


def _times(executable: ExecutableReport) -> Iterator[str]:
    """Parts that do the same, as in every layer of a model, share a line."""
    groups = collections.defaultdict(list)
    for part in executable.parts:
        groups[part.kind, part.ops].append(part.seconds)
    ranked = sorted(groups.items(), key=lambda group: -sum(group[1]))
    total = sum(part.seconds for part in executable.parts)

    def time(seconds: Sequence[float]) -> str:
        return f"{sum(seconds) * 1e3:.3f} ms, {sum(seconds) / (total or 1):.0%}"

    for (kind, ops), seconds in ranked[:LISTED_PARTS]:
        names = _listed(dict.fromkeys((op.op for op in ops), 1)) or "the compiler's own ops"
        places = list(dict.fromkeys(f"{op.file}:{op.line}" for op in ops if op.file))
        where = f", at {' to '.join(dict.fromkeys([places[0], places[-1]]))}" if places else ""
        yield f"{time(seconds)}: {plural(len(seconds), kind)} of {names}{where}"
    if rest := [each for _, seconds in ranked[LISTED_PARTS:] for each in seconds]:
        yield f"{time(rest)}: {plural(len(rest), 'other part')}"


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
