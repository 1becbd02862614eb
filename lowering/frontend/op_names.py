"""Finds the operator that a user names."""

from __future__ import annotations

import re
from collections.abc import Collection

import torch

from torch_disc.errors import ConfigurationError
from torch_disc.lowering.ir.graph import Node
from torch_disc.torch_private.operators import OpOverload, OpOverloadPacket, has_kernel, overload_of, schema

_NAME = re.compile(r"(?:torch\.ops\.)?(\w+)(?:::|\.)(\w+)(?:\.(\w+))?")


def overloads(op: object) -> list[OpOverload]:
    """The overloads of `op` that a captured graph can hold.

    `op` is a name such as "aten.sin", a member of `torch.ops`, or a `torch.library.custom_op`.
    """
    found = _look_up(op) if isinstance(op, str) else overload_of(op)
    if isinstance(found, OpOverloadPacket):
        candidates = [getattr(found, name) for name in found.overloads()]
    elif isinstance(found, OpOverload):
        candidates = [found]
    else:
        raise ConfigurationError(
            f"{op!r} is not an operator. Give a member of torch.ops, a torch.library.custom_op, or the name "
            'of one that is defined already, such as "aten.sin".'
        )
    # The others are TorchScript's, for Python numbers and lists.
    kernels = [overload for overload in candidates if has_kernel(overload)]
    traced = [overload for overload in kernels if not _is_composite(overload)]
    if not traced or (len(traced) < len(kernels) and all(map(_is_out_variant, traced))):
        raise ConfigurationError(
            f"{found} never reaches the backend: PyTorch first rewrites it into other operators. Name those "
            "instead. torch_disc.explain lists them."
        )
    return traced


def why_forced(node: Node, forced: Collection[str]) -> str | None:
    """Completes a sentence that starts with the op's name, if the user has asked for it to fall back."""
    if not forced:
        return None
    if str(node.op) in forced:
        return "is listed in the option force_fallback"
    for inner in (inner for graph in node.subgraphs for inner in graph.nodes):
        if reason := why_forced(inner, forced):
            return f"contains {inner.name}, which {reason}"
    return None


def _look_up(name: str) -> object:
    match = _NAME.fullmatch(name)
    packet = match and getattr(getattr(torch.ops, match[1]), match[2], None)
    return getattr(packet, match[3], None) if match and match[3] else packet


def _is_composite(op: OpOverload) -> bool:
    has_own = has_kernel(op, "CPU") or has_kernel(op, "CompositeExplicitAutograd")
    return has_kernel(op, "CompositeImplicitAutograd") and not has_own


def _is_out_variant(op: OpOverload) -> bool:
    return any(argument.is_out for argument in schema(op).arguments)
