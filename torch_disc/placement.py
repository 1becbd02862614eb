"""Decides where each node runs, and records why."""

from __future__ import annotations

import enum
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torch_disc.counters import tally
from torch_disc.errors import UnsupportedError
from torch_disc.lowering.graph import Graph, Node
from torch_disc.lowering.in_place import WRITES
from torch_disc.lowering.registry import why_unsupported
from torch_disc.options import Options
from torch_disc.runtime.accelerators import Accelerator, accelerator_for
from torch_disc.specs import Capabilities

log = logging.getLogger(__name__)

# Ops that PyTorch always runs, because they are no computation on tensors.
HOST_OPS = {
    "disc.seed": "draws a key from PyTorch's generator",
    "aten.copy_": "writes back to an input",
    "aten.set_": "changes an input's storage",
    "aten.resize_": "changes an input's storage",
    "inductor.resize_storage_bytes_": "changes an input's storage",
    "aten._assert_scalar": "checks sizes",
    "aten.sym_constrain_range": "checks sizes",
    "aten.sym_constrain_range_for_size": "checks sizes",
    "aten._local_scalar_dense": "reads a number into Python",
}
COLLECTIVE_NAMESPACES = (
    "_c10d_functional",
    "_c10d_functional_autograd",
    "c10d_functional",
    "c10d",
    "_dtensor",
)
TRANSFERS = ("aten._to_copy", "aten.copy", "prims.device_put")


class Kind(enum.Enum):
    COMPILED = "compiled"
    VIEW = "view"  # has no place of its own: it is redone wherever it is used
    HOST = "host"  # bookkeeping, transfers and collectives
    LIBRARY = "library"  # ATen's kernel was measured to be faster
    FALLBACK = "fallback"


@dataclass(frozen=True)
class Site:
    """Where compiled code runs."""

    accelerator: Accelerator
    device: torch.device
    compiler: str

    @property
    def capabilities(self) -> Capabilities:
        return self.accelerator.capabilities(self.compiler)


@dataclass(frozen=True)
class Decision:
    kind: Kind
    site: Site | None = None
    reason: str = ""  # follows the op's name in a sentence


def place(graph: Graph, options: Options) -> dict[Node, Decision]:
    return {node: _decide(node, options) for node in graph.nodes}


def _decide(node: Node, options: Options) -> Decision:
    devices = [var.type.device for var in node.outputs + node.inputs if var.type]
    if node.name in HOST_OPS:
        return Decision(Kind.HOST, reason=HOST_OPS[node.name])
    if node.op in WRITES:
        return Decision(Kind.HOST, reason="writes part of an input in place")
    if node.name.partition(".")[0] in COLLECTIVE_NAMESPACES:
        return Decision(Kind.HOST, reason="is a collective")
    if node.name in TRANSFERS and len(set(devices)) > 1:
        return Decision(Kind.HOST, reason="moves data between devices")

    accelerator = accelerator_for(devices[0]) if devices else None
    if accelerator is None:
        reason = f"runs on {devices[0]}, which has no accelerator" if devices else "has no StableHLO lowering"
        return Decision(Kind.HOST if node.is_view else Kind.FALLBACK, reason=reason)
    site = Site(accelerator, devices[0], options.compiler or accelerator.compile_backend)
    if reason := why_unsupported(node, site.capabilities):
        return Decision(Kind.HOST if node.is_view else Kind.FALLBACK, reason=reason)
    return Decision(Kind.VIEW if node.is_view else Kind.COMPILED, site)


def account(decisions: Mapping[Node, Decision], options: Options) -> None:
    """Count what runs in ATen, or refuse it."""
    for node, decision in decisions.items():
        if decision.kind is Kind.FALLBACK and not options.fallback:
            raise UnsupportedError(
                f"{node.name} {decision.reason} ({node.where}).\n"
                'Remove options={"fallback": False} to run it in PyTorch, or register a lowering: docs/extending.md.'
            )
        if decision.kind in (Kind.FALLBACK, Kind.LIBRARY):
            tally(f"{decision.kind.value}_ops", node.name)
            log.info("%s runs in PyTorch: it %s (%s)", node.name, decision.reason, node.where)
