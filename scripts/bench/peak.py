"""The processor's multiply-add peak: a loop that does nothing else, on every thread."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from torch_disc.runtime.kernels import generator, loader
from torch_disc.runtime.kernels.code import FLOAT, INDEX, POINTER, VOID, Module
from torch_disc.runtime.kernels.processors import Processor

CHAINS, STEPS = 12, 10_000_000


@functools.cache
def _loop(processor: Processor) -> Callable[[int, int], None]:
    module = Module(processor)
    k = module.function("peak", VOID, [INDEX, POINTER], public=True)
    steps, memory = k.parameters
    places = [memory + 4 * k.lanes * i for i in range(CHAINS + 1)]
    factor, *totals = (k.variable(k.load(place, FLOAT, k.lanes)) for place in places)
    for _ in k.range(0, steps):
        for total in totals:
            total.value = k.fma(factor.value, factor.value, total.value)
    for place, total in zip(places, totals, strict=False):
        k.store(place, total.value)
    k.finish()
    machine = generator.target_machine(processor)
    address = loader.link("peak", machine.emit_object(generator.optimized(str(module), machine)))
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(address)


def multiply_add_peak(processor: Processor) -> float:
    """In float32 FLOP/s: the best of ten runs, as the threads may at first share a core."""
    loop, threads, times = _loop(processor), torch.get_num_threads(), []
    memory = torch.rand(threads, CHAINS + 1, processor.lanes)
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(lambda own: loop(STEPS, own.data_ptr()), memory))
            times.append(time.perf_counter() - start)
    return 2 * processor.lanes * CHAINS * STEPS * threads / min(times)
