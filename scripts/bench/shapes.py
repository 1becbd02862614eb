"""Sizes that change on every call."""

from __future__ import annotations

import functools
import os
import random
import tempfile
import time
from typing import Any

import torch

import torch_disc
from bench import contenders, measure, suite, workloads


def _empty_cache() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    os.environ["TORCH_DISC_CACHE_DIR"] = folder.name
    return folder


def _compiled_share(before: Any, after: Any) -> float:
    tiers = after.tiers - before.tiers
    return 1 - tiers["aten"] / tiers.total()


@torch.no_grad()
def minilm_batches(device: str) -> dict[str, float]:
    """300 batches of 2 to 3 sequences of 5 to 100 tokens: from an empty cache, then again when settled."""
    torch._dynamo.config.recompile_limit = 64
    model = workloads.moved(workloads.encoder(workloads.MINILM, 1, 1), device).module
    sizes = random.Random(0)
    batches = [workloads.tokens(sizes.randint(2, 3), sizes.randint(5, 100)).to(device) for _ in range(300)]
    models = {name: contenders.compiler(name, dynamic=True)(model) for name in ("eager", "inductor", "disc")}

    def times(name: str, part: list[torch.Tensor]) -> list[float]:
        time.sleep(measure.PAUSE_SECONDS)
        return [measure.seconds(functools.partial(models[name], batch)) for batch in part]

    with _empty_cache():
        first_pass = times("disc", batches)
        torch_disc.wait_for_compiles()
        for batch in batches[:10]:
            for name in ("inductor", "disc"):
                measure.check(name, models[name](batch), model(batch))
        before = torch_disc.stats()
        settled: dict[str, list[float]] = {name: [] for name in models}
        for start in range(0, len(batches), 20):
            for name in models:
                settled[name] += times(name, batches[start : start + 20])
        after = torch_disc.stats()
    return {
        "compiles": after.compiles,
        "longest_delay_seconds": max(
            a - b for a, b in zip(first_pass[1:], settled["eager"][1:], strict=True)
        ),
        "settled_share_compiled": _compiled_share(before, after),
        **{f"{name}_seconds": sum(values) for name, values in settled.items()},
    }


@torch.no_grad()
def smollm2_generate(device: str) -> dict[str, float]:
    """128 greedy tokens after a prompt of 16, with transformers' default growing cache."""
    models: Any = {name: workloads.language_model(workloads.SMOLLM).to(device) for name in ("eager", "disc")}
    models["disc"].forward = torch.compile(models["disc"].forward, backend="disc")
    torch.manual_seed(0)
    prompt, count = workloads.tokens(1, 16).to(device), 128
    settings = {"do_sample": False, "min_new_tokens": count, "max_new_tokens": count}
    steps = {
        name: functools.partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **settings)
        for name, model in models.items()
    }
    with _empty_cache():
        want = steps["eager"]()
        for _ in range(2):
            if not torch.equal(steps["disc"](), want):
                raise AssertionError("disc generated other tokens than eager")
            torch_disc.wait_for_compiles()
        before = torch_disc.stats()
        times = measure.interleaved(steps, rounds=3)
        after = torch_disc.stats()
    return {
        "compiles": after.compiles,
        "settled_share_compiled": _compiled_share(before, after),
        **{f"{name}_tokens_per_second": count / measure.summary(t)["seconds"] for name, t in times.items()},
    }


def many_shapes(device: str) -> dict[str, float]:
    """Resident memory over 5,000 distinct shapes, after the first 1,000."""
    compiled = torch.compile(lambda x: x.softmax(0).sum(1), backend="disc", dynamic=True)
    lengths = random.Random(0).sample(range(2, 6002), 6000)

    def run(part: list[int]) -> float:
        for length in part:
            compiled(torch.randn(length, 8, device=device))
        torch_disc.wait_for_compiles()
        return measure.resident_megabytes()

    with _empty_cache():
        start = run(lengths[:1000])
        return {"growth_mb": run(lengths[1000:]) - start, "compiles": torch_disc.stats().compiles}


SUITE = suite.of_functions("shapes", minilm_batches, smollm2_generate, many_shapes)
