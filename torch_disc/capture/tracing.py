"""Traces a Dynamo graph into functional ATen graphs, forward and backward, with AOTAutograd."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from torch_disc.capture.saved_functions import Keeper, SavedFunction
from torch_disc.capture.saved_layouts import save_channels_last
from torch_disc.capture.saved_numbers import save_symbols
from torch_disc.capture.unread_operands import drop_running_statistics
from torch_disc.counters import count
from torch_disc.execution.compiled_graph import CompiledGraph
from torch_disc.execution.diverting import why_dual
from torch_disc.lowering.frontend.generator import share_seeds
from torch_disc.lowering.frontend.importer import import_graph
from torch_disc.lowering.tables import decompositions, snapshot
from torch_disc.options import Options
from torch_disc.planning.library import keeping_kernels
from torch_disc.runtime.cache.store import open_store
from torch_disc.torch_private.aot_autograd import Code, flatten_graph_inputs, is_ahead_of_time, min_cut, trace
from torch_disc.torch_private.transforms import in_dual_level
from torch_disc.warm_start.traces import stored_traces


def capture(module: fx.GraphModule, example_inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    if any(isinstance(x, list | tuple | dict) for x in example_inputs):  # as from compiled autograd
        return flatten_graph_inputs(module, example_inputs, functools.partial(capture, options=options))

    rules = snapshot()  # now, since a backward may be imported only at its first call
    table = {op: rule for op, rule in decompositions().items() if str(op) not in options.force_fallback}
    table = table if options.strict else keeping_kernels(table)
    graphs: list[CompiledGraph] = []

    def prepare(code: Code) -> Code:
        graphs.append(CompiledGraph(code.graph, options, code.role))
        code.run = graphs[-1]
        return code

    def make_code(aten_module: fx.GraphModule, role: str) -> Code:
        count("traces", role != "backward")
        if role == "inference":
            share_seeds(aten_module)
        return prepare(Code(import_graph(aten_module, rules), role))

    if is_ahead_of_time():
        function = trace(module, example_inputs, make_code, _partition, table, keeper := Keeper())
        return SavedFunction(function, keeper.packed, options)

    keyed_options = dataclasses.asdict(dataclasses.replace(options, cache_dir=None))
    cache = stored_traces(module, open_store(options.cache_dir), keyed_options, table, prepare)
    compiled = trace(module, example_inputs, make_code, _partition, table, cache)

    @functools.wraps(compiled)
    def call(*inputs: Any) -> Any:
        # Dynamo's graph, because a traced one has lost its `detach`s, and its autograd node has no jvp.
        if in_dual_level() and (reason := why_dual(inputs)):
            graphs[0].divert(reason)
            return module(*inputs)
        return compiled(*inputs)

    return torch.compiler.disable(call)


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    share_seeds(joint)
    drop_running_statistics(joint)
    forward, backward = min_cut(joint, *args, **kwargs)
    save_channels_last(forward, backward, kwargs["num_fwd_outputs"])
    save_symbols(forward, backward)
    return forward, backward
