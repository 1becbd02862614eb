"""Traces a Dynamo graph into functional ATen graphs, forward and backward, with AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from torch_disc.compiled_graph import CompiledGraph
from torch_disc.counters import count
from torch_disc.lowering.decompositions import decompositions
from torch_disc.lowering.importer import import_graph
from torch_disc.options import Options


def capture(module: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    def compiler(role: str) -> Callable[[fx.GraphModule, Sequence[Any]], CompiledGraph]:
        return lambda aten_module, _: CompiledGraph(import_graph(aten_module), options, role)

    count("traces")
    return aot_autograd(
        inference_compiler=compiler("inference"),
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
