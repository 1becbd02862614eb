"""Builds an export's graph for this machine, with the factory and the policy of torch.compile's regions."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

import torch

from torch_disc.errors import CompileError
from torch_disc.execution.buckets import SMALLEST_SHARED, covers, power_of_two
from torch_disc.execution.building import Factory, Loaded
from torch_disc.execution.executables import Executables
from torch_disc.execution.tiers import Variant, are_sizes, variant_of
from torch_disc.exporting import programs
from torch_disc.exporting.manifest import Manifest, Ranges, Symbol, volume
from torch_disc.exporting.small_sizes import mistraced_node
from torch_disc.exporting.trees import InputError
from torch_disc.lowering.ir.graph import Graph, Node, leaves
from torch_disc.lowering.ir.shapes import NeedsStaticSizes, Size
from torch_disc.options import Options
from torch_disc.planning.integer_products import with_signed_products
from torch_disc.planning.mutation.in_region import row_writes
from torch_disc.planning.mutation.overwrites import overwrites
from torch_disc.planning.placement import Site
from torch_disc.planning.weight_folding import with_frozen
from torch_disc.runtime.accelerators import Accelerator
from torch_disc.runtime.accelerators.cpu import ROUNDING_TRAITS
from torch_disc.runtime.compilers import Compiler
from torch_disc.specs import Artifact, Capabilities, Program
from torch_disc.traits import Trait

log = logging.getLogger(__name__)

FEW_BUCKETS = 16  # each is one compile at export, so a declared range with more takes wider ones
SMALLEST_END = 8
GROWTHS = (2, 4)  # from the end of one bucket to the next; with more, padding would outweigh the work

_COPY = torch.ops.aten.copy_.default


def site_of(accelerator: Accelerator, device: torch.device) -> Site:
    """A loaded model raises a failed check at the call, and rounds alike under any process's settings."""
    withheld = frozenset({Trait.DEVICE_ASSERTS, *ROUNDING_TRAITS})
    return Site(accelerator, device, programs.compiler_name(accelerator), withheld=withheld)


def can_overwrite(capabilities: Capabilities) -> bool:
    return bool(capabilities.traits & {Trait.OVERWRITES_INPUTS, Trait.GENERATED_KERNELS})


class _Factory(Factory):
    kernel_advice = ""  # a file takes no options


class GraphLowering:
    """Makes code of one graph for the ranges that a file names."""

    def __init__(self, name: str, graph: Graph, site: Site) -> None:
        self._factory = _Factory(name, graph, site, Options(), ())

    def load(self, ranges: Ranges, compiler: Compiler) -> Loaded:
        with _needing_no_sizes():
            return self._factory.make(_variant(ranges), compiler)

    def serialize(self, ranges: Ranges, compiler: Compiler) -> tuple[Program, Artifact]:
        with _needing_no_sizes():
            return self._factory.serialize(_variant(ranges), compiler)


class GraphExecutables(Executables):
    """Those that a loaded model compiles beside its file's own. No call can go to ATen meanwhile."""

    factory_type = _Factory

    def __init__(self, name: str, graph: Graph, manifest: Manifest, site: Site) -> None:
        weights = {graph.inputs[i] for i, entry in enumerate(manifest.inputs) if entry.role == "weight"}
        super().__init__(name, planned(graph, manifest, site.capabilities), site, Options(), weights)
        self._graph = graph
        self.last_call_seconds = math.inf  # nobody times the calls, so nothing is rehearsed beside them

    def offer_stored(self, stored: Sequence[Ranges]) -> None:
        self.offer(list(map(_variant, stored)))

    def best_fit(self, values: Sequence[int]) -> Loaded | None:
        """For sizes that something covers. It never waits, not even for a call that compiles."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self.serving(values)
        finally:
            self._lock.release()

    def obtain(self, values: Sequence[int]) -> Loaded | None:
        """For sizes that no stored executable covers. None if the graph does not compile."""
        if loaded := self._tables["exact"].get(self.policy.exact(values)):
            return loaded
        if covering := [each for each in self.loaded() if covers(each.variant.limits, values)]:
            return self.best_fit(values) or covering[-1]
        self._require_traced_shapes(values)
        with self._lock:
            self.failure = None  # that of other sizes says little about these
            return self.serving(values, waits=True)

    def _require_traced_shapes(self, values: Sequence[int]) -> None:
        """A file's declared range may take in sizes 0 and 1, at which its trace would invent rows."""
        symbols = (size.expr for size in leaves(self._graph.inputs, Size))
        if node := mistraced_node(self._graph.nodes, dict(zip(symbols, values, strict=True))):
            raise InputError(
                f"The model cannot take a size of 0 or 1 here: {node.name} ({node.where}) was traced for "
                "longer axes. Export it again with this size fixed."
            )

    def _fail(self, error: CompileError) -> None:
        """The user is warned only if a call then has to take the portable module."""
        log.warning("The graph of %s did not compile: %s", self._name, error)
        self.failure = self.failure or str(error)


@contextlib.contextmanager
def _needing_no_sizes() -> Iterator[None]:
    try:
        yield
    except NeedsStaticSizes as need:
        raise CompileError(f"{getattr(need, '__notes__', ['A rule'])[0]} needs {need}.") from need


def _variant(ranges: Ranges) -> Variant:
    return variant_of(ends[0] if ends and ends[0] == ends[1] else ends for ends in ranges)


def exact_ranges(graph: Graph, values: Sequence[int]) -> Ranges:
    return tuple((n, n) if is_size else None for n, is_size in zip(values, are_sizes(graph), strict=True))


def declared_ranges(graph: Graph, manifest: Manifest) -> list[Ranges]:
    """Buckets for all of the declared range but empty tensors, the smallest first."""
    symbols = list(zip(manifest.symbols, are_sizes(graph), strict=True))
    for growth in GROWTHS:
        ladders: list[Sequence[tuple[int, int] | None]] = [
            (is_size and _ladder(symbol, growth)) or [None] for symbol, is_size in symbols
        ]
        if math.prod(map(len, ladders)) <= FEW_BUCKETS:
            break
    return sorted(itertools.product(*ladders), key=volume)


def _ladder(symbol: Symbol, growth: int) -> list[tuple[int, int]]:
    """Nested ranges, narrowest first. A size with no maximum is covered as far as its example."""
    lowest = symbol.low or 0
    top = max(power_of_two(symbol.example), SMALLEST_END) if symbol.high is None else symbol.high
    low, ends = max(lowest, SMALLEST_SHARED), [SMALLEST_END]
    while ends[-1] < top:
        ends.append(ends[-1] * growth)
    shared = [(low, min(end, top)) for end in ends if low <= min(end, top)]
    return [(1, 1), *shared] if lowest <= 1 else shared


def planned(graph: Graph, manifest: Manifest, capabilities: Capabilities) -> Graph:
    """With its updates in place, and with the weights that it does not update frozen."""
    graph = _updating_in_place(with_signed_products(graph), manifest, capabilities)
    if Trait.GENERATED_KERNELS not in capabilities.traits:
        return graph
    updated = {output.updates for output in manifest.outputs}
    weights = (i for i, entry in enumerate(manifest.inputs) if entry.role == "weight" and i not in updated)
    return with_frozen(graph, {graph.inputs[i] for i in weights})


def _updating_in_place(graph: Graph, manifest: Manifest, capabilities: Capabilities) -> Graph:
    """Spells the updates as the write-backs that torch.compile traces, for the planner to decide on."""
    if not can_overwrite(capabilities):
        return graph
    targets = {i: graph.inputs[x.updates] for i, x in enumerate(manifest.outputs) if x.updates is not None}
    returned = [var for i, var in enumerate(graph.outputs) if i not in targets]
    write_backs = [Node(_COPY, (target, graph.outputs[i]), {}, None) for i, target in targets.items()]
    whole = dataclasses.replace(graph, nodes=(*graph.nodes, *write_backs), outputs=returned)
    rows = row_writes(whole) if Trait.GENERATED_KERNELS in capabilities.traits else {}
    in_place = overwrites([graph, *write_backs], returned, {node.args[1] for node in rows}).get(graph, {})
    return dataclasses.replace(graph, overwrites=tuple(in_place.items()))
