"""Recognises the calls of a repeated block, which `torch.compiler.nested_compile_region` marks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

_INVOKE = torch.ops.higher_order.invoke_subgraph


class BlockCall(NamedTuple):
    body: fx.GraphModule
    operands: Sequence[Any]
    written: Sequence[
        int
    ] = ()  # the operands that the body writes back to. Their new values are results too.


def block_call(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> BlockCall | None:
    if op is _INVOKE:
        return BlockCall(args[0], args[2:])
    if getattr(op, "__name__", "") != "auto_functionalized_v2" or type(args[0]) is not type(_INVOKE):
        return None
    # A written operand is given as a place among the bases, with more keys if it is a view of that base.
    count = len(kwargs["subgraph"].graph.find_nodes(op="placeholder"))
    places = {i: kwargs[key] for i in range(count) if (key := f"_arg{i}_base_index") in kwargs}
    bases = kwargs["_all_bases"]
    if sum(key.startswith("_arg") for key in kwargs) != len(bases) or len(places) != len(bases):
        return None
    operands = [bases[places[i]] if i in places else kwargs[f"arg{i}"] for i in range(count)]
    return BlockCall(kwargs["subgraph"], operands, sorted(places, key=places.__getitem__))
