"""Who is measured. Each turns a workload into a step that has not yet run."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bench.workloads import Compile, Inference, Step, Training, Workload

_COMPILE_ARGUMENTS: dict[str, dict[str, Any]] = {
    "inductor": {},
    "inductor-frozen": {"options": {"freezing": True}},
    "disc": {"backend": "disc"},
    "disc-frozen": {"backend": "disc", "options": {"freeze": True}},
    "disc-autotune": {"backend": "disc", "mode": "max-autotune"},
    "disc-iree": {"backend": "disc", "options": {"compiler": "iree"}},
}


def compiler(contender: str, dynamic: bool | None = False) -> Compile:
    if contender == "eager":
        return lambda function: function
    return functools.partial(torch.compile, dynamic=dynamic, **_COMPILE_ARGUMENTS[contender])


def applies(contender: str, workload: Workload, device: str) -> bool:
    if contender == "onnxruntime":
        return isinstance(workload, Inference) and device == "cpu"
    return not (contender.endswith("-frozen") and isinstance(workload, Training))


def prepare(contender: str, workload: Workload, name: str) -> Step:
    if contender == "onnxruntime":
        assert isinstance(workload, Inference)
        return _onnxruntime(workload, Path(os.environ["BENCH_FOLDER"], "onnx", f"{name}.onnx"))
    step = workload.step(compiler(contender))
    return _frozen_while_tracing(step) if contender == "inductor-frozen" else step


def _frozen_while_tracing(step: Step) -> Step:
    """Dynamo reads Inductor's global setting to decide whether parameters are constants."""
    from torch._inductor import config

    pending: list[Callable[[], torch.Tensor]] = [config.patch(freezing=True)(step)]
    return lambda: (pending.pop() if pending else step)()


def _onnxruntime(workload: Inference, path: Path) -> Step:
    import onnxruntime

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        torch.onnx.export(workload.module.eval(), workload.inputs, verbose=False).save(partial)
        partial.rename(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feeds = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), workload.inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feeds)[0])
