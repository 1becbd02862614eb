"""Keeps the prepared weights of a graph that was compiled with `freeze`."""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torch_disc.execution.codegen import python_function
from torch_disc.lowering.ir.graph import Graph, Var
from torch_disc.planning.weight_folding import freeze
from torch_disc.torch_private.tensors import version


class FrozenWeights:
    """Prepares again when a weight is replaced or counts a change, which one through `.data` does not."""

    def __init__(self, graph: Graph, inputs: Sequence[Any]) -> None:
        pairs = zip(graph.inputs, inputs, strict=True)
        parameters = {x for x, given in pairs if isinstance(x, Var) and isinstance(given, torch.nn.Parameter)}
        preparation, self.graph = freeze(graph, parameters)
        positions = {x: i for i, x in enumerate(graph.inputs) if isinstance(x, Var)}
        self._positions = [positions[var] for var in preparation.inputs]
        self._prepare = torch.no_grad()(python_function(preparation, "freeze"))
        # One graph serves every instance of a module. Each has an entry, which its first weight keeps alive.
        self._entries: dict[
            int, tuple[list[weakref.ref[torch.Tensor]], list[int], Sequence[torch.Tensor]]
        ] = {}
        self._lock = threading.Lock()

    def __call__(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        """The extra inputs of `self.graph`."""
        weights = [inputs[i] for i in self._positions]
        if not weights:
            return ()
        key, versions = id(weights[0]), list(map(version, weights))
        with self._lock:
            sources, seen, prepared = self._entries.get(key, ([], [], ()))
            if seen != versions or not all(map(operator.is_, weights, map(operator.call, sources))):
                entries, prepared = self._entries, self._prepare(*weights)
                sources = [weakref.ref(x, lambda _: entries.pop(key, None)) for x in weights]
                entries[key] = sources, versions, prepared
            return prepared
