"""A compiled part of a graph: picks what serves each call, and has what is missing compiled."""

from __future__ import annotations

import collections
import enum
import functools
import logging
import threading
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from torch_disc import events
from torch_disc.counters import count, totals
from torch_disc.errors import CompileError, DiscWarning, UnsupportedError
from torch_disc.execution.buckets import bucket
from torch_disc.execution.codegen import python_function, size_function
from torch_disc.execution.tuning import fastest_program
from torch_disc.lowering.hlo.builder import Sizes
from torch_disc.lowering.ir.graph import Graph, Var, leaves
from torch_disc.lowering.ir.shapes import NeedsStaticSizes, Size, symbols_of
from torch_disc.options import Options
from torch_disc.planning.placement import Site
from torch_disc.planning.transfers import memory_kinds
from torch_disc.runtime import background, forking
from torch_disc.runtime.cache import fetch
from torch_disc.runtime.compilers import Compiler
from torch_disc.runtime.dispatch import Launcher, Layout
from torch_disc.specs import Executable, Program
from torch_disc.warm_start.programs import load_or_lower

log = logging.getLogger("torch_disc.region")

# A shape is hot once it takes this many of the last RECENT_CALLS: fewer if ATen serves it meanwhile.
RECENT_CALLS, HOT_CALLS, HOT_CALLS_IN_ATEN = 256, 16, 3
MAX_LOADED = {"exact": 32, "bucket": 128, "unbounded": 1}
MAX_QUEUED = 32
REHEARSED_SECONDS = 0.2  # a longer run would hold up the calls beside it by more than it saves the first


class Reach(enum.IntEnum):
    """How much one executable covers. A region steps down when its rules need more to be known."""

    UNBOUNDED = 3
    BUCKET = 2
    SHAPE = 1  # one shape, and any value of the other numbers
    VALUES = 0


class Variant(NamedTuple):
    """One executable of a region: each symbol's value, its bucket, or None if it may be anything."""

    tier: str
    symbols: tuple[Any, ...]


@dataclass(frozen=True)
class _Loaded:
    tier: str
    launcher: Launcher
    scalars: Sequence[int]  # which of the region's symbols the program takes
    build: events.Build


class Region:
    """Called with its body's inputs: tensors, then the values of symbols."""

    def __init__(
        self, name: str, body: Graph, site: Site, options: Options, guarded: Collection[Var] = ()
    ) -> None:
        self.__name__ = self.name = name
        self.body, self.site, self.options = body, site, options
        self.failure: str | None = None

        tensors, symbols = list(leaves(body.inputs, Var)), list(leaves(body.inputs, Size))
        self._tensor_count = len(tensors)
        self._symbols = [symbol.expr for symbol in symbols]
        in_shapes = set().union(*(node.shape_symbols for node in body.nodes))
        self._is_size = [symbol in in_shapes for symbol in self._symbols]
        self._guarded = {i for i, var in enumerate(tensors) if var in guarded and _is_ready(var, site.device)}
        self._layouts = _layout_function(body, symbols)
        self._memory = memory_kinds(body)
        homes = [var.tensor.device for var in body.outputs]
        self._homes = homes if any(home != site.device for home in homes) else None  # set by an annotation

        unbounded = site.capabilities.unbounded_shapes
        self.reach = Reach.SHAPE if not in_shapes else Reach.UNBOUNDED if unbounded else Reach.BUCKET
        self.loaded: dict[str, dict[Variant, _Loaded]] = {tier: {} for tier in MAX_LOADED}
        self._only: _Loaded | None = None  # serves every call
        self._direct: Executable | None = None  # its executable, if nothing need be done around that
        self._queued: set[Variant] = set()
        self._recent: collections.Counter[Variant] = collections.Counter()
        self._calls = 0
        self._last_seconds = 0.0
        self._lock = threading.RLock()

    def __call__(self, *inputs: Any) -> Sequence[torch.Tensor]:
        if profiler._is_profiler_enabled:
            with profiler.record_function(f"disc::{self.name}"):
                return self.run(inputs)
        if self._direct is None or forking.inherited:
            return self.run(inputs)
        totals.tiers["exact"] += 1
        totals.executions += 1
        return self._direct(inputs)

    def run(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        values = inputs[self._tensor_count :]
        loaded = _forked() if forking.inherited else self._only or self._choose(values)
        start = time.perf_counter()
        outputs = self._serve(loaded, inputs, values)
        self._last_seconds = time.perf_counter() - start
        return outputs

    def _serve(self, loaded: _Loaded | None, inputs: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
        if loaded is None:
            totals.tiers["aten"] += 1
            return self.run_in_aten(inputs)
        totals.tiers[loaded.tier] += 1
        scalars = [values[i] for i in loaded.scalars]
        outputs = loaded.launcher(inputs[: self._tensor_count], scalars, *self._layouts(*values))
        return list(map(torch.Tensor.to, outputs, self._homes)) if self._homes else outputs

    def run_in_aten(self, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
        return self._aten_function(*inputs)

    @functools.cached_property
    def _aten_function(self) -> Callable[..., Sequence[torch.Tensor]]:
        return python_function(self.body, self.name)

    def _choose(self, values: Sequence[Any]) -> _Loaded | None:
        with self._lock:
            wait = self.options.waits_for_compiler or self._calls == 0 or bool(self._memory)
            self._calls += 1
            if self._calls % RECENT_CALLS == 0:
                self._recent.clear()
            while True:
                reach, exact, general = self.reach, self._exact(values), self._general(values)
                if loaded := self._find(exact):
                    return loaded
                loaded = self._find(general)
                self._recent[exact] += 1
                if loaded:
                    hot = reach is Reach.BUCKET and self._recent[exact] >= HOT_CALLS
                    wanted = exact if hot else None
                else:
                    worthwhile = wait or reach >= Reach.BUCKET or self._recent[exact] >= HOT_CALLS_IN_ATEN
                    wanted = general if worthwhile else None
                if wanted is None or self.failure:
                    return loaded
                try:
                    # Resolved on this thread, whose thread count the code is for.
                    compiler = self.site.accelerator.compiler(self.site.compiler, self.site.device)
                except CompileError as error:
                    self._fail(error)
                    return loaded
                if not wait:
                    self._queue(wanted, compiler)
                    return loaded
                self._build(wanted, compiler)

    def _exact(self, values: Sequence[Any]) -> Variant:
        everything = self.reach is Reach.VALUES
        return Variant(
            "exact",
            tuple(v if size or everything else None for v, size in zip(values, self._is_size, strict=True)),
        )

    def _general(self, values: Sequence[Any]) -> Variant:
        if self.reach is Reach.UNBOUNDED:
            return Variant("unbounded", (None,) * len(values))
        if self.reach is Reach.BUCKET:
            buckets = [bucket(v) if size else None for v, size in zip(values, self._is_size, strict=True)]
            if any(limits and limits[0] != limits[1] for limits in buckets):
                return Variant("bucket", tuple(b[0] if b and b[0] == b[1] else b for b in buckets))
        return self._exact(values)

    def _find(self, variant: Variant) -> _Loaded | None:
        table = self.loaded[variant.tier]
        loaded = table.pop(variant, None)
        if loaded:
            table[variant] = loaded  # now the most recently used
        return loaded

    def _queue(self, variant: Variant, compiler: Compiler) -> None:
        if variant not in self._queued and len(self._queued) < MAX_QUEUED:
            self._queued.add(variant)
            background.submit(functools.partial(self._build_unattended, variant, compiler))

    def _build_unattended(self, variant: Variant, compiler: Compiler) -> None:
        """No caller would see an exception, and each later call would try again."""
        try:
            self._build(variant, compiler)
        except Exception as error:
            log.exception("%s failed in the background", self.name)
            self._fail(CompileError(f"{type(error).__name__}: {error}"))

    def _build(self, variant: Variant, compiler: Compiler) -> None:
        """Load a variant, or else lower the region's reach, or else record its failure."""
        try:
            with events.building(self.name) as build:
                program = self._lower(variant, compiler)
                build.lowered(program)
                executable = build.fetched(fetch(program, compiler, self.options.cache_dir))
        except NeedsStaticSizes as need:
            self._step_down(variant, need)
        except CompileError as error:
            if variant.tier == "unbounded":  # compilers take fewer ops with open sizes than without
                self._step_down(variant, NeedsStaticSizes(f"bounds on its sizes ({error})"))
            else:
                self._fail(error)
        else:
            is_short = self._last_seconds < REHEARSED_SECONDS
            if background.in_background() and is_short and hasattr(executable, "rehearse"):
                try:
                    executable.rehearse(program)
                except (OSError, RuntimeError) as error:  # it only saves time
                    log.warning("%s was not rehearsed: %s", self.name, error)
            names = [symbol.name for symbol in self._symbols]
            launcher = Launcher(
                program,
                executable,
                self._guarded,
                "device_asserts" in self.site.capabilities.traits and not self.options.verify,
            )
            scalars = [names.index(name) for name in program.scalars]
            self._keep(variant, _Loaded(variant.tier, launcher, scalars, build))
        finally:
            self._queued.discard(variant)

    def _lower(self, variant: Variant, compiler: Compiler) -> Program:
        lower = functools.partial(
            load_or_lower,
            self.body,
            self._sizes(variant),
            device=self.site.device,
            memory=self._memory,
            pause=background.pause,
            cache_dir=self.options.cache_dir,
        )
        # Tuning runs on made-up inputs, on which the user's loops might never end.
        can_tune = variant.tier == "exact" and not any(node.subgraphs for node in self.body.nodes)
        if can_tune and self.options.mode.startswith("max-autotune"):
            return fastest_program(lower, self.site.capabilities, compiler, self.options.cache_dir)
        return lower(self.site.capabilities)

    def _sizes(self, variant: Variant) -> Sizes:
        known = {
            s: value for s, value in zip(self._symbols, variant.symbols, strict=True) if value is not None
        }
        return Sizes(
            exact={symbol: value for symbol, value in known.items() if not isinstance(value, tuple)},
            buckets={symbol: value for symbol, value in known.items() if isinstance(value, tuple)},
            unbounded=variant.tier == "unbounded",
        )

    def _keep(self, variant: Variant, loaded: _Loaded) -> None:
        with self._lock:
            table = self.loaded[variant.tier]
            table[variant] = loaded
            if len(table) > MAX_LOADED[variant.tier]:
                del table[next(iter(table))]
            if all(value is None for value in variant.symbols):
                self._only = loaded
            is_plain = not (variant.symbols or self._homes or self.options.verify)
            if is_plain and loaded.launcher.is_transparent(self._layouts()[0]):
                self._direct = loaded.launcher.executable

    def _step_down(self, variant: Variant, need: NeedsStaticSizes) -> None:
        if None not in variant.symbols and variant.tier == "exact":
            self._fail(CompileError(f"A rule needs {need}, which no input gives."))
            return
        lower_reach = {"unbounded": Reach.BUCKET, "bucket": Reach.SHAPE, "exact": Reach.VALUES}[variant.tier]
        with self._lock:
            self.reach = min(self.reach, lower_reach)
        log.info("%s needs %s, so its executables cover less: %s", self.name, need, self.reach.name.lower())

    def _fail(self, error: CompileError) -> None:
        where = self.body.nodes[-1].where
        if not self.options.fallback:
            raise UnsupportedError(f"The region that ends at {where} did not compile. {error}") from error
        if self.failure is None:
            self.failure = str(error)
            count("failed_regions")
            message = f"The region that ends at {where} did not compile, so it runs in PyTorch. {error}"
            warnings.warn(message, DiscWarning, stacklevel=1)


@functools.cache
def _forked() -> None:
    message = (
        "Compiled code cannot run in a forked process, so PyTorch runs it. Use the 'spawn' start method."
    )
    warnings.warn(message, DiscWarning, stacklevel=1)


def _is_ready(var: Var, device: torch.device) -> bool:
    """Whether any tensor of this type can be handed over as it is."""
    t = var.tensor
    return t.device == device and not t.lazy and t.dense_order is not None and not symbols_of(t.shape)


def _layout_function(body: Graph, symbols: Sequence[Size]) -> Callable[..., tuple[Any, Any]]:
    """From the symbols' values to the outputs' layouts and the inputs' shapes."""
    outputs = [(var.tensor.shape, var.tensor.strides, var.tensor.offset) for var in body.outputs]
    evaluate = size_function(symbols, (outputs, [var.tensor.shape for var in leaves(body.inputs, Var)]))

    @functools.lru_cache(maxsize=8)
    def layouts(*values: Any) -> tuple[list[Layout], list[tuple[int, ...]]]:
        outputs, shapes = evaluate(*values)
        return [Layout(*output) for output in outputs], shapes

    return layouts
