"""Time to the first result in a new process. Importing torch and loading the model are not counted."""

from __future__ import annotations

from pathlib import Path

import torch

from bench import measure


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
