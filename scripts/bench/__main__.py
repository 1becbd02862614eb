"""The command line: picks the cases, runs each in its own process, and reports."""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bench import report
from bench.isolation import MeasurementFailed, isolated

ROOT = Path(__file__).parents[2]
WORKLOADS = (
    "minilm-1x32", "minilm-8x128", "bert-1x128", "distilgpt2-1x128", "smollm2-token", "vit-1", "resnet50-1",
    "resnet50-8", "mobilenetv2-1", "minilm-train", "resnet18-train", "pointwise", "attention-2048",
)  # fmt: skip
CONTENDERS = (
    "inductor",
    "disc",
    "inductor-frozen",
    "onnxruntime",
    "disc-frozen",
    "disc-autotune",
    "disc-iree",
)


def cache_folders(folder: str | Path) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TORCH_DISC_CACHE_DIR": f"{folder}/disc"}


def speed(case: str, settings: argparse.Namespace) -> Any:
    return isolated("speed.compare", case, ["eager", *settings.contenders], settings.device)


def variants(case: str, settings: argparse.Namespace) -> Any:
    return isolated("speed.compare", case, ["eager", "disc", "disc-autotune", "disc-iree"], settings.device)


def memory(case: str, settings: argparse.Namespace) -> Any:
    return {name: isolated("speed.peak_memory", case, name, settings.device) for name in ("inductor", "disc")}


def startup(case: str, settings: argparse.Namespace) -> Any:
    rows: dict[str, dict[str, float]] = {"inductor": {}, "disc": {}}
    with tempfile.TemporaryDirectory() as folder:
        empty = cache_folders(folder)  # Inductor keeps its precompiled header, which lies elsewhere
        for state in ("cold", "warm"):
            for name, row in rows.items():
                runs = range(1 if state == "cold" else 2)
                row[state] = min(
                    isolated("startup.first_result", case, name, settings.device, environment=empty)
                    for _ in runs
                )
        if case.startswith("minilm"):
            isolated("startup.export", case, folder, settings.device)
            unused = cache_folders(Path(folder, "unused"))
            rows["disc"]["exported"] = isolated("startup.first_exported_result", folder, environment=unused)
    return rows


def single(module: str) -> Callable[[str, argparse.Namespace], Any]:
    return lambda case, settings: isolated(f"{module}.{case.replace('-', '_')}", settings.device)


SUITES = {
    "speed": (speed, WORKLOADS),
    "variants": (variants, ("minilm-1x32", "distilgpt2-1x128")),
    "memory": (memory, WORKLOADS),
    "startup": (startup, ("minilm-1x32", "resnet50-1", "smollm2-token")),
    "shapes": (single("shapes"), ("minilm-batches", "smollm2-generate", "many-shapes")),
    "costs": (single("costs"), ("tiny-graph", "each-weight", "row-write", "attention-memory", "many-calls")),
}


def parse_arguments() -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    cases = [(suite, case) for suite, (_, names) in SUITES.items() for case in names]
    listing = "; ".join(f"{suite}: {', '.join(names)}" for suite, (_, names) in SUITES.items())
    parser = argparse.ArgumentParser("scripts/benchmark", epilog=f"Suites and their cases. {listing}.")
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="NAME", help="suites, cases or SUITE/CASE; * matches"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS[:5], help="of the speed suite"
    )
    parser.add_argument("--json", type=Path, help="add the results to this file")
    parser.add_argument("--chart", type=Path, help="draw the speed suite in this SVG or PNG file")
    parser.add_argument("--report", action="store_true", help="measure nothing, and show what --json holds")
    settings = parser.parse_args()
    chosen: set[tuple[str, str]] = set()
    for pattern in settings.only:
        matches = {pair for pair in cases if fnmatch.filter([*pair, "/".join(pair)], pattern)}
        if not matches:
            parser.error(f"--only {pattern} matches nothing. {listing}.")
        chosen |= matches
    return settings, [] if settings.report else [pair for pair in cases if pair in chosen]


def main() -> int:
    settings, cases = parse_arguments()
    folder = Path(os.environ.setdefault("BENCH_FOLDER", str(ROOT / "build" / "benchmark")))
    os.environ.update(cache_folders(folder))
    results = json.loads(settings.json.read_text()) if settings.json and settings.json.exists() else {}
    if cases and "machine" not in results:
        results["machine"] = isolated("machine.describe", settings.device)

    failed = False
    for suite, case in (progress := tqdm(cases, unit="case", disable=not cases)):
        progress.set_description(f"{suite}/{case}")
        results.setdefault(suite, {})
        try:
            results[suite][case] = SUITES[suite][0](case, settings)
        except MeasurementFailed as error:
            failed = True
            results[suite].pop(case, None)
            progress.write(str(error), file=sys.stderr)
        if settings.json:
            settings.json.write_text(json.dumps(results, indent=1) + "\n")

    print(report.markdown(results))
    if settings.chart:
        report.chart(results, settings.chart)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
