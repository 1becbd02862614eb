"""A compiled part of a graph, as its plan calls it."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from torch_disc import events
from torch_disc.counters import totals
from torch_disc.errors import DiscWarning
from torch_disc.execution.building import Loaded
from torch_disc.execution.codegen import python_function, size_function
from torch_disc.execution.executables import Executables
from torch_disc.lowering.ir.graph import Graph, Var, leaves
from torch_disc.lowering.ir.shapes import Size
from torch_disc.options import Options
from torch_disc.planning.placement import Site
from torch_disc.runtime import forking
from torch_disc.runtime.dispatch import Layout
from torch_disc.specs import TensorFunction
from torch_disc.torch_private.calls import is_profiling


class Region:
    """Called with its body's inputs: tensors, then the values of symbols."""

    def __init__(
        self, name: str, body: Graph, site: Site, options: Options, guarded: Collection[Var] = ()
    ) -> None:
        self.__name__ = self.name = name
        self.body, self.site, self.options = body, site, options
        self.executables = Executables(name, body, site, options, guarded)

        symbols = list(leaves(body.inputs, Size))
        self._tensor_count = len(body.inputs) - len(symbols)
        self._layouts = _layout_function(body, symbols)
        homes = [var.tensor.device for var in body.outputs]
        self._homes = homes if any(home != site.device for home in homes) else None  # set by an annotation
        self._may_be_direct = not (symbols or self._homes or options.verify or options.explaining)
        self._direct: TensorFunction | None = None  # the executable, if nothing need be done around it

    @property
    def problem(self) -> str | None:
        """Why it runs in PyTorch after all."""
        return self.executables.failure

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if is_profiling():
            with torch.profiler.record_function(f"disc::{self.name}"):
                return self.run(inputs)
        if self._direct is None or forking.inherited:
            return self.run(inputs)
        totals.tiers["exact"] += 1
        totals.executions += 1
        return self._direct(inputs)

    def run(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        executables, values = self.executables, inputs[self._tensor_count :]
        loaded = _forked() if forking.inherited else executables.only or executables.serving(values)
        if loaded and self.options.explaining:
            events.calling(self, loaded, inputs)
        start = time.perf_counter()
        totals.tiers[loaded.variant.tier if loaded else "aten"] += 1
        outputs = self.launch(loaded, inputs) if loaded else self.run_in_aten(inputs)
        executables.last_call_seconds = time.perf_counter() - start
        if self._may_be_direct and loaded:
            self._may_be_direct = False
            if loaded.launcher.is_transparent(self._layouts()[0]):
                self._direct = loaded.launcher.executable
        return outputs

    def launch(self, loaded: Loaded, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        tensors, values = inputs[: self._tensor_count], inputs[self._tensor_count :]
        outputs = loaded.launcher(tensors, [values[i] for i in loaded.scalars], *self._layouts(*values))
        return list(map(torch.Tensor.to, outputs, self._homes)) if self._homes else outputs

    def run_in_aten(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        return self._aten_function(*inputs)

    @functools.cached_property
    def _aten_function(self) -> Callable[..., Sequence[torch.Tensor]]:
        return python_function(self.body, self.name)


@functools.cache
def _forked() -> None:
    message = (
        "Compiled code cannot run in a forked process, so PyTorch runs it. "
        "Fork before the first compiled call, or use the 'spawn' start method."
    )
    warnings.warn(message, DiscWarning, stacklevel=1)


def _layout_function(body: Graph, symbols: Sequence[Size]) -> Callable[..., tuple[Any, Any]]:
    """From the symbols' values to the outputs' layouts and the inputs' shapes."""
    outputs = [(var.tensor.shape, var.tensor.strides, var.tensor.offset) for var in body.outputs]
    evaluate = size_function(symbols, (outputs, [var.tensor.shape for var in leaves(body.inputs, Var)]))

    @functools.lru_cache(maxsize=8)
    def layouts(*values: Any) -> tuple[list[Layout], list[tuple[int, ...]]]:
        outputs, shapes = evaluate(*values)
        return [Layout(*output) for output in outputs], shapes

    return layouts
