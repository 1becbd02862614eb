"""Sizes that change on every call."""

from __future__ import annotations

import functools
import operator
import os
import random
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import torch_disc
from bench import contenders, measure, suite, workloads

TURN_REQUESTS = 10
WORDS = ("the", "river", "runs", "past", "a", "small", "town", "where", "people", "build", "wooden", "boats")


def _empty_cache() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    os.environ["TORCH_DISC_CACHE_DIR"] = folder.name
    return folder


def _compiled_share(before: Any, after: Any) -> float:
    tiers = after.tiers - before.tiers
    return 1 - tiers["aten"] / tiers.total()


def _padded_batch(lengths: Sequence[int], device: str) -> tuple[torch.Tensor, torch.Tensor]:
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return (workloads.tokens(*mask.shape) * mask).to(device), mask.to(device)


def _serving(
    models: Mapping[str, Callable[[Any], torch.Tensor]], requests: Sequence[Any]
) -> dict[str, float]:
    """disc from an empty cache, and then every contender in turns, once all have settled."""

    def times(name: str, part: Sequence[Any]) -> list[float]:
        time.sleep(measure.PAUSE_SECONDS)
        return [measure.seconds(functools.partial(models[name], request)) for request in part]

    with _empty_cache():
        first_pass = times("disc", requests)
        torch_disc.wait_for_compiles()
        for request in requests:
            want = models["eager"](request)
            for name in models.keys() - {"eager"}:
                measure.check(name, models[name](request), want)
        torch_disc.wait_for_compiles()
        before = torch_disc.stats()
        settled: dict[str, list[float]] = {name: [] for name in models}
        for start in range(0, len(requests), TURN_REQUESTS):
            for name in models:
                settled[name] += times(name, requests[start : start + TURN_REQUESTS])
        after = torch_disc.stats()
    seconds = {name: sum(values) for name, values in settled.items()}
    early, eager = first_pass[1:31], settled["eager"][1:31]
    return {
        "compiles": after.compiles,
        "first_30_speedup_over_eager": sum(eager) / sum(early),
        "longest_delay_seconds": max(map(operator.sub, first_pass[1:], settled["eager"][1:])),
        "settled_share_compiled": _compiled_share(before, after),
        **{f"{name}_seconds": total for name, total in seconds.items()},
        **{f"speedup_over_{name}": seconds[name] / seconds["disc"] for name in seconds if name != "disc"},
    }


@torch.no_grad()
def _minilm(device: str, count: int, batches: tuple[int, int], lengths: tuple[int, int]) -> dict[str, float]:
    """The longest sequence of each batch is drawn from `lengths`. The others are shorter, and masked."""
    sizes = random.Random(0)
    torch.manual_seed(0)

    def request() -> tuple[torch.Tensor, torch.Tensor]:
        longest, others = sizes.randint(*lengths), sizes.randint(*batches) - 1
        return _padded_batch([longest, *(sizes.randint(lengths[0], longest) for _ in range(others))], device)

    module = workloads.moved(workloads.encoder(workloads.MINILM, 1, 1), device).module
    functions = {
        name: contenders.compiler(name, dynamic=True)(module) for name in ("eager", "inductor", "disc")
    }
    example = workloads.Inference(module, _padded_batch([9, 7], device))
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    models = {name: lambda inputs, f=f: f(*inputs) for name, f in functions.items()}
    for name in ("onnxruntime", "openvino"):
        if contenders.applies(name, example, device, "float32"):
            model = contenders.onnx_model(name, example, "minilm-any-size", ((axes, axes),))
            models[name] = lambda inputs, f=model: f(*(x.numpy() for x in inputs))
    return _serving(models, [request() for _ in range(count)])


def minilm_batches(device: str) -> dict[str, float]:
    """60 batches of 1 to 32 sequences of 5 to 256 tokens."""
    return _minilm(device, 60, batches=(1, 32), lengths=(5, 256))


def minilm_small_batches(device: str) -> dict[str, float]:
    """300 batches of 2 to 3 sequences of 5 to 100 tokens."""
    return _minilm(device, 300, batches=(2, 3), lengths=(5, 100))


def sentence_encode(device: str) -> dict[str, float]:
    """`SentenceTransformer.encode`, tokenizer included, on 60 requests of 1 to 32 texts of 3 to 200 words."""
    import sentence_transformers

    def encoder(contender: str) -> Callable[[Any], torch.Tensor]:
        model = sentence_transformers.SentenceTransformer(workloads.MINILM, device=device)
        transformer = model[0].auto_model
        transformer.forward = contenders.compiler(contender, dynamic=True)(transformer.forward)
        return functools.partial(model.encode, convert_to_tensor=True, show_progress_bar=False)

    sizes = random.Random(0)

    def request() -> list[str]:
        longest = sizes.randint(3, 200)
        return [
            " ".join(sizes.choices(WORDS, k=sizes.randint(3, longest))) for _ in range(sizes.randint(1, 32))
        ]

    models = {name: encoder(name) for name in ("eager", "inductor", "disc")}
    return _serving(models, [request() for _ in range(60)])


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


SUITE = suite.of_functions(
    "shapes", minilm_batches, minilm_small_batches, sentence_encode, smollm2_generate, many_shapes
)
