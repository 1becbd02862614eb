"""The cache of AOTAutograd's results.

torch knows how to pack a trace, with its wrappers for mutation, aliasing and autograd, and how to revive
one. It offers no way to choose the key or the storage, so for the length of one trace three of its
functions are redirected here. Calls about any other graph reach the originals.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode

from torch_disc.counters import count
from torch_disc.lowering.ir.graph import Graph
from torch_disc.runtime.cache.folder import Name
from torch_disc.runtime.cache.keys import make_key
from torch_disc.runtime.cache.store import Store
from torch_disc.runtime.formats.container import Container
from torch_disc.torch_private.tensors import FakeTensor
from torch_disc.warm_start import pickling
from torch_disc.warm_start.fingerprint import Uncacheable
from torch_disc.warm_start.trace_key import TraceFingerprint, decomposed_operators, require_plain_context

log = logging.getLogger(__name__)

# One graph can have several traces, each valid for the sizes that pass its guards.
_VARIANTS = 8
_CACHING = {
    "enable_autograd_cache": True,
    "enable_remote_autograd_cache": False,
    "bundled_autograd_cache": True,
    "strict_autograd_cache": False,
    # torch stores a training trace once it has the backward, which would be after we have left.
    "force_non_lazy_backward_lowering": True,
}
_NO_CACHING = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}


class GraphCode(OutputCode):
    """What AOTAutograd calls and stores for one graph."""

    run: Callable[[list[Any]], Any]  # not stored: it follows this process's options and accelerators

    def __init__(self, graph: Graph, role: str) -> None:
        self.graph, self.role = graph, role
        self._boxed_call = True

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "run"}

    def post_compile(self, *_: Any, **__: Any) -> None:
        """torch calls this on a hit, for Inductor's sake."""


@contextlib.contextmanager
def cached_trace(
    module: fx.GraphModule,
    store: Store | None,
    options: Any,
    decompositions: Mapping[Any, Callable[..., Any]],
    prepare: Callable[[GraphCode], object],
) -> Iterator[None]:
    """Inside, AOTAutograd loads `module`'s trace from `store` or saves it there.

    `options` and `decompositions` go in the key. On a hit, `prepare` gives each GraphCode its `run`.
    """
    with compile_lock, contextlib.ExitStack() as stack:
        config = _NO_CACHING
        if store is not None:
            try:
                require_plain_context(module)
                settings = (options, decomposed_operators(decompositions))
            except Uncacheable as reason:
                _log_bypass(reason)
            else:
                stack.enter_context(_Lookup(module, store, settings, prepare).installed())
                config = _CACHING
        with torch._functorch.config.patch(config):
            yield


class _Lookup:
    """One graph's visit to the cache. torch passes it around in place of a key."""

    def __init__(
        self, module: fx.GraphModule, store: Store, settings: Any, prepare: Callable[[GraphCode], object]
    ) -> None:
        self.module, self.store, self.prepare = module, store, prepare
        fake_mode: Any = TracingContext.get().fake_mode
        self.shapes = fake_mode.shape_env
        self.fingerprint = TraceFingerprint()
        self.settings = settings, torch._functorch.config.save_config_portable()  # before we patch it
        self.token = f"torch_disc_{id(self)}"
        self.parts: dict[str, str] = {}
        self.numbers: list[torch.SymInt | torch.SymFloat] = []  # the inputs that guards can be about
        self.vacancy: Name | None = None
        self.alias_guards = TracingContext.get().guards_context.aotautograd_guards
        self.known_guards, self.known_alias_guards = len(self.shapes.guards), len(self.alias_guards)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        cache = autograd_cache.AOTAutogradCache
        with (
            _redirected(autograd_cache, "autograd_cache_key", self.module, self.make_key),
            _redirected(cache, "_lookup", self.token, self.load),
            _redirected(cache, "save", self.token, self.save),
        ):
            yield

    def make_key(self, fake_inputs: Sequence[Any], *_: Any, **__: Any) -> tuple[str, list[str]]:
        try:
            self.parts = self.fingerprint.parts(self.module, fake_inputs, self.shapes, self.settings)
        except Uncacheable as reason:
            _log_bypass(reason)
            raise
        numbers = [x.item_memo if isinstance(x, FakeTensor) else x for x in fake_inputs]
        self.numbers = [
            x for x in numbers if isinstance(x, torch.SymInt | torch.SymFloat) and x.node.has_hint()
        ]
        return self.token, []

    def load(self, *_: Any, **__: Any) -> tuple[Any, bytes] | None:
        for variant in range(_VARIANTS):
            self.vacancy = Name("trace", make_key(**self.parts, variant=variant))
            found = self.store.get(self.vacancy, self.decode)
            if found is None:
                break
            if found.trace is not None:
                for part in filter(None, (found.trace.compiled_fw, found.trace.compiled_bw)):
                    self.prepare(part.result)
                count("trace_hits")
                return found.trace, b""
        return None

    def decode(self, entry: Container) -> _Found:
        guards, hints = entry.header["guards"], [x.node.hint for x in self.numbers]
        # With hints, so that a variant that does not apply leaves no guard behind.
        if guards and not self.shapes.evaluate_guards_expression(guards, hints):
            return _Found()
        trace = pickling.loads(entry.section("trace"), self.fingerprint.sources)
        # Taking their truth with symbols is what hands them to Dynamo.
        if guards and not self.shapes.evaluate_guards_expression(guards, self.numbers):
            return _Found()
        return _Found(trace)

    def save(self, trace: Any, *_: Any, **__: Any) -> None:
        try:
            guards = self.new_guards()
            # Such a trace rests on how the inputs overlap, and on guards that a hit could not restore.
            guards_overlap = len(self.alias_guards) > self.known_alias_guards
            if guards_overlap or any(wrapper.needs_post_compile for wrapper in trace.dispatch_wrappers):
                raise Uncacheable("it changes inputs that share memory")
            if trace.runtime_metadata.tokens:
                raise Uncacheable("it has ordered side effects")
            # The graphs' text and the inputs' sources are large, go stale, and serve only torch's logs.
            unused = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str")
            trace = dataclasses.replace(
                trace, guards_expr=None, sanitized_aot_config=None, **dict.fromkeys(unused)
            )
            data = pickling.dumps(trace, self.fingerprint.sources)
        except (Uncacheable, pickle.PicklingError, TypeError, AttributeError, RuntimeError) as reason:
            _log_bypass(reason)
        else:
            header = {"guards": guards, "backward": trace.compiled_bw is not None, "parts": self.parts}
            if self.vacancy is not None:
                self.store.put(self.vacancy, Container(header, {"trace": data}))

    def new_guards(self) -> str | None:
        """What tracing assumed, as an expression that a hit checks and then hands to Dynamo."""
        guards = self.shapes.guards[self.known_guards :]
        symbols = {x.node._expr for x in self.numbers}
        for guard in guards:
            if not guard.expr.free_symbols <= symbols:
                raise Uncacheable(f"its guard {guard.expr} is not about the graph's inputs")
        return self.shapes.produce_guards_expression(self.numbers, guards=guards) if self.numbers else None


@dataclasses.dataclass(frozen=True)
class _Found:
    """A stored outcome of tracing. It is empty if it is for other sizes."""

    trace: Any = None


def _redirected(owner: Any, name: str, subject: object, replacement: Callable[..., Any]) -> Any:
    original = getattr(owner, name)

    def dispatch(first: object, *args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs) if first is subject else original(first, *args, **kwargs)

    return mock.patch.object(owner, name, staticmethod(dispatch))


def _log_bypass(reason: Exception) -> None:
    log.info("This graph's trace is not cached, since %s.", reason)
