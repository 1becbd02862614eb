"""Time to the first result in a new process. Importing torch and loading the model are not counted."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import measure, report
from bench.isolation import cache_folders, isolated
from bench.suite import Settings, Suite


def first_result(workload: str, name: str, device: str) -> float:
    from bench import contenders, workloads

    built = workloads.build(workload, device)
    results = []
    spent = measure.seconds(lambda: results.append(contenders.prepare(name, built, workload)()))
    measure.check(
        name, results[0], contenders.prepare("eager", workloads.build(workload, device), workload)()
    )
    return spent


def export(workload: str, folder: str, device: str) -> None:
    import torch_disc
    from bench import workloads

    built = workloads.build(workload, device)
    assert isinstance(built, workloads.Inference)
    torch_disc.export(built.module, built.inputs, Path(folder, "model.disc"))
    torch.save((built.inputs, built.module(*built.inputs).detach()), Path(folder, "sample.pt"))


def first_exported_result(folder: str) -> float:
    """Here the time does include reading the weights."""
    inputs, want = torch.load(Path(folder, "sample.pt"))
    results = []

    def load_and_run() -> None:
        import torch_disc

        results.append(torch_disc.load(Path(folder, "model.disc"))(*inputs))

    spent = measure.seconds(load_and_run)
    measure.check("the exported model", results[0], want)
    return spent


def _run(case: str, settings: Settings) -> report.Results:
    rows: dict[str, dict[str, float]] = {"inductor": {}, "disc": {}}
    with tempfile.TemporaryDirectory() as folder:
        empty = cache_folders(folder)  # Inductor keeps its precompiled header, which lies elsewhere
        for state in ("cold", "warm"):
            for name, row in rows.items():
                runs = range(1 if state == "cold" else 2)
                row[state] = min(
                    isolated(first_result, case, name, settings.device, environment=empty) for _ in runs
                )
        if case.startswith("minilm"):
            isolated(export, case, folder, settings.device)
            unused = cache_folders(Path(folder, "unused"))
            rows["disc"]["exported"] = isolated(first_exported_result, folder, environment=unused)
    return rows


def _report(cases: report.Results) -> Iterator[str]:
    yield report.against_inductor("seconds to the first result", cases, {"cold": "cold", "warm": "warm"}, 1)
    for case, row in cases.items():
        if spent := row["disc"].get("exported"):
            ratio = spent / row["inductor"]["warm"]
            yield f"Exported {case}: {spent:.2f} s, or {ratio:.2f} of Inductor's warm start."


SUITE = Suite(("minilm-1x32", "resnet50-1", "smollm2-token"), _run, _report)
