"""Keeps the folded weights of a graph that was compiled with `freeze`, and notices when they are stale.

A version counter misses many writes: a fused optimizer's, batch norm's to its statistics, any through
`.data` or NumPy, and any to a tensor that was made in inference mode. So the values are watched too.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torch_disc.execution.codegen import python_function
from torch_disc.lowering.ir.graph import Graph
from torch_disc.runtime import forking
from torch_disc.runtime.addresses import Addresses, addresses_of
from torch_disc.runtime.kernels.directory import new_directory
from torch_disc.torch_private.tensors import counted_version

WATCHED_WHOLE = 4096  # elements
# Of a larger weight: reading it all would cost what folding saves. No usual count of rows is a multiple.
SAMPLES = 257


class FoldedWeights:
    """`folding` computes, from some of a graph's `inputs`, the extra ones that its rewritten form takes.

    After those it takes so many `directories`, which start empty whenever the weights are folded again.
    """

    def __init__(self, folding: Graph, inputs: Sequence[Any], directories: int) -> None:
        self._directories = directories
        positions = {x: i for i, x in enumerate(inputs)}
        self._positions = [positions[var] for var in folding.inputs]
        self._fold = torch.no_grad()(python_function(folding, "fold_weights"))
        # One graph serves every instance of a module. Each has an entry, which its weights keep alive.
        self._entries: dict[int, tuple[_Watch, Sequence[torch.Tensor]]] = {}
        self._lock = forking.new_lock()

    def supplying(self, run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        def run_with_folded(inputs: list[Any]) -> Any:
            inputs += self._folded([inputs[i] for i in self._positions])
            return run(inputs)

        return run_with_folded if self._positions else run

    def _folded(self, weights: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        key, entries = id(weights[0]), self._entries
        with self._lock:
            entry = entries.get(key)
            if entry is None or entry[0].sees_change(weights):
                extra = [*self._fold(*weights), *(new_directory() for _ in range(self._directories))]
                entry = entries[key] = _Watch(weights, lambda _: entries.pop(key, None)), extra
            return entry[1]


class _Watch:
    def __init__(self, weights: Sequence[torch.Tensor], on_release: Callable[[Any], object]) -> None:
        self.identities = frozenset(map(id, weights))
        self.was_stepped = False
        self._weights = [weakref.ref(x, on_release) for x in weights]
        self._is_counted = [not x.is_inference() for x in weights]  # the others have no version
        self._marks = self._marks_of(weights)
        # As views, they also keep an address from being used again.
        self._probes: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for x in weights:
            self._probes[x.dtype, x.device].append(_probe(x))
        self._readers = [_reader(probes) for probes in self._probes.values()]
        self._values = [read() for read in self._readers]
        _watches().add(self)

    def sees_change(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            self.was_stepped
            or not all(map(operator.is_, weights, map(operator.call, self._weights)))
            or self._marks_of(weights) != self._marks
            or [read() for read in self._readers] != self._values  # last, since it reads at the old addresses
        )

    def _marks_of(self, weights: Sequence[torch.Tensor]) -> tuple[Addresses, list[int]]:
        return addresses_of(weights), list(
            map(counted_version, itertools.compress(weights, self._is_counted))
        )


def _reader(probes: Sequence[torch.Tensor]) -> Callable[[], bytes]:
    """Of their bits, so that NaN equals NaN."""
    if probes[0].device.type != "cpu":
        return lambda: torch.cat(list(probes)).view(torch.uint8).cpu().numpy().tobytes()
    # ATen would wake OpenMP's threads, which then spin on the cores that the kernels need.
    arrays = list(map(_array_at, probes))
    return lambda: np.concatenate(arrays).tobytes()


def _array_at(probe: torch.Tensor) -> np.ndarray:
    """Unlike `numpy()`, it leaves the storage free to be resized or realigned."""
    size, step = probe.element_size(), probe.stride(0) * probe.element_size()
    memory: Any = (ctypes.c_char * (len(probe) * step)).from_address(probe.data_ptr())
    return np.ndarray(len(probe), f"u{size}" if size <= 8 else f"V{size}", memory, strides=(step,))


def _probe(x: torch.Tensor) -> torch.Tensor:
    """All of a weight that is small, or lies in a larger tensor, whose changes it does not count."""
    span = x.numel() and 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    is_whole = span <= WATCHED_WHOLE or x.untyped_storage().nbytes() > x.nbytes
    # A step that shared a factor with a size would skip some columns, or some taps, in every row.
    step = 1 if is_whole else next(n for n in itertools.count(span // SAMPLES) if math.gcd(n, span) == 1)
    return x.detach().as_strided((-(-span // step),), (step,))


@functools.cache
def _watches() -> weakref.WeakSet[_Watch]:
    """An optimizer may change only a few rows, so every step is heard of."""
    watches: weakref.WeakSet[_Watch] = weakref.WeakSet()

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling() and watches:  # a compiled step counts its changes
            stepped = {id(x) for group in optimizer.param_groups for x in group["params"]}
            for watch in list(watches):
                watch.was_stepped |= not stepped.isdisjoint(watch.identities)

    register_optimizer_step_post_hook(after_step)
    return watches
