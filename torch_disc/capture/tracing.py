"""Traces a Dynamo graph into functional ATen graphs, forward and backward, with AOTAutograd."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.utils import counters, flatten_graph_inputs
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler, aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from torch_disc.capture.saved_layouts import save_channels_last
from torch_disc.capture.saved_numbers import save_symbols
from torch_disc.counters import count
from torch_disc.execution.compiled_graph import CompiledGraph
from torch_disc.lowering.frontend.generator import share_seeds
from torch_disc.lowering.frontend.importer import import_graph
from torch_disc.lowering.tables import decompositions, snapshot
from torch_disc.options import Options
from torch_disc.planning.library import keeping_kernels
from torch_disc.runtime.cache.store import open_store
from torch_disc.warm_start.traces import GraphCode, cached_trace


def capture(module: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    if any(isinstance(x, list | tuple | dict) for x in example_inputs):  # as from compiled autograd
        return flatten_graph_inputs(module, example_inputs, functools.partial(capture, options=options))

    rules = snapshot()  # now, since a backward is imported at its first call

    def prepare(code: GraphCode) -> GraphCode:
        code.run = CompiledGraph(code.graph, options, code.role)
        return code

    def forward(role: str) -> Any:
        def compile_graph(aten_module: fx.GraphModule, _: Sequence[Any]) -> GraphCode:
            count("traces")
            if role == "inference":
                share_seeds(aten_module)
            return prepare(GraphCode(import_graph(aten_module, rules), role))

        return SerializableAOTDispatchCompiler(GraphCode, compile_graph)

    # A backward can be compiled, and is run, while Dynamo watches the user's code.
    @torch.compiler.disable
    def backward(aten_module: fx.GraphModule, _: Sequence[Any]) -> Any:
        _keep_saved_tensors()
        return torch.compiler.disable(prepare(GraphCode(import_graph(aten_module, rules), "backward")))

    # DDP's graph splitter reads this to learn that AOTAutograd will answer the first call with fake tensors.
    counters["aot_autograd"]["total"] += 1
    keyed_options = dataclasses.asdict(dataclasses.replace(options, cache_dir=None))
    table = {op: rule for op, rule in decompositions().items() if str(op) not in options.force_fallback}
    table = keeping_kernels(table) if options.fallback else table
    with (
        cached_trace(module, open_store(options.cache_dir), keyed_options, table, prepare),
        _symbolic_floats(),
    ):
        compiled = aot_module_simplified(
            module,
            example_inputs,
            inference_compiler=forward("inference"),
            fw_compiler=forward("forward"),
            bw_compiler=backward,
            partition_fn=_partition,
            decompositions=table,
            keep_inference_input_mutations=True,
        )
    return torch.compiler.disable(compiled)


@contextlib.contextmanager
def _symbolic_floats() -> Iterator[None]:
    """Leave changing floats in the graph, since regions take them at run time.

    AOTAutograd's own pass knows only a few ops, and for any other has Dynamo trace once per value.
    Dynamo's compile lock keeps other backends from seeing the change.
    """
    original = graph_compile.tensorify_python_scalars
    graph_compile.tensorify_python_scalars = lambda *_: None
    try:
        yield
    finally:
        graph_compile.tensorify_python_scalars = original


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    share_seeds(joint)
    forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    save_channels_last(forward, backward, kwargs["num_fwd_outputs"])
    save_symbols(forward, backward)
    return forward, backward


def _keep_saved_tensors() -> None:
    """AOTAutograd refuses `retain_graph=True` if the backward may overwrite them, which ours never does."""
    context = TracingContext.try_get()
    if context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs.clear()
