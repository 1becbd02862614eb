"""How users say where a value or a submodule belongs.

Annotations travel as FX metadata, so they add no op of ours to a graph, and mean nothing to other backends.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from torch_disc.errors import ConfigurationError
from torch_disc.lowering.ir.graph import Source
from torch_disc.planning.virtual_device import VirtualDevice
from torch_disc.runtime.accelerators import Accelerator
from torch_disc.runtime.memory import MemoryKind
from torch_disc.torch_private.modules import uncompiled
from torch_disc.torch_private.tracing_state import in_outermost_graph

T = TypeVar("T", bound=torch.Tensor | torch.nn.Module)

# Keys of Node.annotations. Their values are plain, since they are stored in the cache.
VALUE_MARK = "torch_disc.value"  # on an alias of the value: the four fields
MODULE_MARK = "torch_disc.module"  # a prefix, on each op of the module: the user's line, then the fields


def annotate(
    target: T,
    *,
    accelerator: Accelerator | str | None = None,
    index: int | None = None,
    compiler: str | None = None,
    memory: MemoryKind | str | None = None,
) -> T:
    """Constrain where a tensor or a module is placed, and return it. The planner fills in the rest.

    A module is changed in place, and the constraint covers its ops, forward and backward. For a tensor,
    use the result: the constraint covers the ops that compute it, back to the previous annotation.
    Outside torch.compile nothing changes.
    """
    fields = (
        accelerator.name if isinstance(accelerator, Accelerator) else accelerator,
        index,
        compiler,
        memory.value if isinstance(memory, MemoryKind) else memory,
    )
    if isinstance(target, torch.Tensor) and torch.compiler.is_compiling():
        with fx_traceback.annotate({VALUE_MARK: fields}):  # the planner validates them
            return torch.ops.aten.alias.default(target)

    VirtualDevice(accelerator, index, compiler, memory)
    if isinstance(target, torch.nn.Module):
        caller = sys._getframe(1)
        mark = (str(Source(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)), *fields)
        _mark(target, {f"{MODULE_MARK} {mark}": mark})
    elif not isinstance(target, torch.Tensor):
        raise ConfigurationError(f"annotate takes a tensor or a module, not a {type(target).__name__}.")
    return target


def _mark(module: torch.nn.Module, marks: dict[str, Any]) -> None:
    module = uncompiled(module)  # torch.compile's wrapper runs outside the trace
    if getattr(module.forward, "__func__", None) is torch.nn.Module.forward:  # a container, never called
        for child in module.children():
            _mark(child, marks)
        return
    # Unlike a closure, a partial follows its module through deepcopy and pickle.
    forward = functools.partial(_marked_forward, module.forward, marks)
    module.forward = functools.update_wrapper(forward, module.forward, updated=())


def _marked_forward(forward: Callable[..., Any], marks: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling() and _graph_may_break():
        with _Marking(marks):
            return forward(*args, **kwargs)
    with fx_traceback.annotate(marks):
        return forward(*args, **kwargs)


@torch.compiler.assume_constant_result
def _graph_may_break() -> bool:
    """Not in the body of a checkpoint or a cond, where Dynamo would refuse to enter a mode."""
    return in_outermost_graph()


class _Marking(TorchFunctionMode):
    """Marks op by op. Dynamo carries a mode across a graph break, which it cannot do for the marks."""

    def __init__(self, marks: dict[str, Any]) -> None:
        self.marks = marks

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with fx_traceback.annotate(self.marks):
            return func(*args, **(kwargs or {}))
