"""What a call costs besides its arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bench import contenders, measure, suite, workloads


def _microseconds(
    function: Callable[..., Any], make_inputs: Callable[[], tuple[Any, ...]]
) -> dict[str, float]:
    steps = {}
    for name in ("eager", "inductor", "disc"):
        torch.manual_seed(0)
        steps[name] = functools.partial(contenders.compiler(name)(function), *make_inputs())
    with torch.no_grad():
        for name, step in steps.items():
            measure.check(name, step(), steps["eager"]())
        times = measure.interleaved(steps, turn=0.1)
    return {f"{name}_us": measure.summary(values)["seconds"] * 1e6 for name, values in times.items()}


def tiny_graph(device: str) -> dict[str, float]:
    return _microseconds(
        lambda x, y: (x * y + 1).relu(), lambda: tuple(torch.randn(16, device=device) for _ in "xy")
    )


class _ManyWeights(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(16) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            x = x + weight
        return x


def each_weight(device: str) -> dict[str, float]:
    """The cost of one more weight, Dynamo's guards included."""
    few, many = (
        _microseconds(_ManyWeights(count).to(device), lambda: (torch.randn(16, device=device),))
        for count in (10, 210)
    )
    return {name: (many[name] - few[name]) / 200 for name in few}


def row_write(device: str) -> dict[str, float]:
    """One row into a buffer of 256 MB."""

    def write(buffer: torch.Tensor, position: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        return buffer.index_copy_(0, position, row * 2)

    def inputs() -> tuple[torch.Tensor, ...]:
        return tuple(
            x.to(device) for x in (torch.zeros(65536, 1024), torch.tensor([77]), torch.randn(1, 1024))
        )

    return _microseconds(write, inputs)


def attention_memory(device: str) -> dict[str, float]:
    """The rise of resident memory during causal attention with 2 heads of 64, its result included."""
    rises = {}
    for length in (2048, 20480):
        step = workloads.moved(workloads.attention(length, heads=2), device).step(contenders.compiler("disc"))
        step()
        before = measure.trimmed_megabytes()
        measure.reset_peak()
        step()
        rises[f"length_{length}_mb"] = measure.peak_megabytes() - before
    return rises


def many_calls(device: str) -> dict[str, float]:
    """MiniLM on 4 tokens: resident memory over 10,000 calls, and what compiling adds to eager's."""
    workload = workloads.moved(workloads.encoder(workloads.MINILM, 1, 4), device)
    weights = list(workload.module.parameters())
    for weight in weights:
        weight.sum()  # a mapped page is resident only once it is read
    warm_up = workloads.moved(workloads.attention(8), device)
    warm_up.step(contenders.compiler("disc"))()  # the compiler's own code is not the weights
    eager = measure.trimmed_megabytes()
    step = workload.step(contenders.compiler("disc"))
    for _ in range(100):
        step()
    start = measure.trimmed_megabytes()
    for _ in range(10_000):
        step()
    return {
        "growth_mb": measure.trimmed_megabytes() - start,
        "added_by_compiling_mb": start - eager,
        "weights_mb": sum(weight.nbytes for weight in weights) / 2**20,
    }


SUITE = suite.of_functions("costs", tiny_graph, each_weight, row_write, attention_memory, many_calls)
