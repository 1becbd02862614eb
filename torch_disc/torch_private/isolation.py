"""Runs a function under torch.compile as if for the first time, and leaves Dynamo as it was found.

Dynamo keeps what it learns on code objects: compiled versions, how many there are, which sizes have
varied, which frames to skip. `torch._dynamo.reset()` would clear that for every function of the user's.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import logging
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import convert_frame, pgo, symbolic_convert

from torch_disc.torch_private.modules import uncompiled

_BREAK = re.compile(r"in user code at (?P<where>.*:\d+)\nGraph Break Reason: (?P<reason>.*)", re.DOTALL)
_EXPLAINED = re.compile(r"(?P<title>.*)\n  Explanation: (?P<detail>.*)")


def run_afresh(
    model: Callable[..., Any],
    backend: Callable[..., Any],
    dynamic: bool | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[tuple[str, str]]:
    """Call `model` once, with a backend that is new to Dynamo. Returns where and why graphs broke."""
    extras: dict[str, Any] = {}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:  # from torch 2.13
        extras["isolate_recompiles"] = True
    eager_backward = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    with _forgetting(), _recording_breaks() as breaks, eager_backward:
        torch.compile(model, backend=backend, dynamic=dynamic, **extras)(*args, **kwargs)
    return list(dict.fromkeys(breaks))


def original(model: Any, backend: object) -> tuple[Callable[..., Any], dict[str, Any]]:
    """What was given to torch.compile, if `model` came from there, and with which arguments.

    `mode` and `options` are given only if they were meant for `backend`.
    """
    if isinstance(model, torch.nn.Module) and (in_place := vars(model).get("_compiled_call_impl")):
        return model._call_impl, original(in_place, backend)[1]
    accessor = getattr(model, "get_compiler_config", None)
    if not isinstance(accessor, types.FunctionType):
        return model, {}
    wrapper: Any = getattr(inspect.getclosurevars(accessor).nonlocals.get("self"), "callback", None)
    while hasattr(wrapper, "_torchdynamo_orig_backend"):
        wrapper = wrapper._torchdynamo_orig_backend
    ours = getattr(wrapper, "compiler_fn", None) is backend
    settings = {**(wrapper.kwargs if ours else {}), "dynamic": getattr(wrapper, "dynamic", None)}
    return uncompiled(model), settings


@contextlib.contextmanager
def _forgetting() -> Iterator[None]:
    def seen() -> list[types.CodeType]:
        return [code for reference in convert_frame.input_codes.seen if (code := reference())]

    def forget_all_but(kept: Sequence[types.CodeType]) -> None:
        identities = set(map(id, kept))
        for code in seen():
            if id(code) not in identities:
                reset_code(code)

    in_use = [code for code in seen() if _debug_get_cache_entry_list(code)]
    forget_all_but(in_use)  # a frame that is marked as skipped would not tell why
    try:
        with mock.patch.object(pgo, "_CODE_STATE", collections.defaultdict(pgo.CodeState)):
            yield
    finally:
        forget_all_but(in_use)


@contextlib.contextmanager
def _recording_breaks() -> Iterator[list[tuple[str, str]]]:
    """From the log behind TORCH_LOGS=graph_breaks, which alone covers frames that are skipped whole."""
    log = symbolic_convert.graph_break_log
    level, was_shown = log.level, log.isEnabledFor(logging.DEBUG)
    breaks: list[tuple[str, str]] = []

    def note(record: logging.LogRecord) -> bool:
        if match := _BREAK.search(record.getMessage()):
            explained = _EXPLAINED.search(match["reason"])
            first_line = match["reason"].strip().partition("\n")[0]
            reason = f"{explained['title'].strip()}. {explained['detail']}" if explained else first_line
            breaks.append((match["where"], reason))
        return was_shown

    log.addFilter(note)
    log.setLevel(logging.DEBUG)
    try:
        yield breaks
    finally:
        log.setLevel(level)
        log.removeFilter(note)
