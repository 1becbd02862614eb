"""`torch-disc replay`: run and time a reproducer that `verify` saved."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

from torch_disc.errors import ConfigurationError
from torch_disc.options import COMPILERS

TIMING_SECONDS = 0.5
MAX_RUNS = 1000


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("replay", help="run and time a reproducer; exit with 1 if it still differs")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--compiler", choices=COMPILERS, help="default: the one that it was saved with")
    parser.add_argument("--stablehlo", action="store_true", help="print the module instead of running it")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from torch_disc.execution.verify import reproducer
    from torch_disc.execution.verify.comparison import difference
    from torch_disc.runtime.accelerators import accelerator_for
    from torch_disc.runtime.dispatch import Launcher, Layout, dense_strides

    saved = reproducer.read(arguments.file)
    program = saved.program
    if arguments.stablehlo:
        print(program.stablehlo)
        return 0
    device = program.outputs[0].device
    if (accelerator := accelerator_for(device)) is None or accelerator.device_count() <= (device.index or 0):
        raise ConfigurationError(f"{arguments.file} was saved on {device}, which this machine lacks.")
    name = arguments.compiler or saved.compiler
    accelerator.capabilities(name)
    compiler = accelerator.compiler(name, device)
    print(f"saved     {saved.message}")

    # Past the cache: the point is what the compiler does now.
    start = time.perf_counter()
    launcher = Launcher(program, compiler.load(compiler.compile(program), program))
    print(f"compiled  in {time.perf_counter() - start:.2f} s with {name} on {device}")

    inputs = [x.to(device) for x in saved.inputs]
    layouts = [Layout(x.shape, dense_strides(x.shape, range(x.dim()))) for x in saved.expected]

    def call() -> list[Any]:
        return launcher(inputs, saved.scalars, layouts, [tuple(x.shape) for x in inputs])

    try:
        results = call()
    except (RuntimeError, IndexError, ValueError, ArithmeticError) as error:
        print(f"differs   it raises {error!r}")
        return 1
    seconds = _timings(call)
    print(f"ran       in {statistics.median(seconds) * 1e3:.3f} ms, the median of {len(seconds)} runs")
    found = [difference(got.cpu(), want) for got, want in zip(results, saved.expected, strict=True)]
    for number, detail in enumerate(found):
        print(f"differs   result {number}: {detail}" if detail else f"matches   result {number}")
    return int(any(found))


def _timings(call: Callable[[], object]) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < 3 or (sum(seconds) < TIMING_SECONDS and len(seconds) < MAX_RUNS):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds
