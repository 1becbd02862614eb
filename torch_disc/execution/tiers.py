"""Decides which executable serves a region's call, and which one is worth building next."""

from __future__ import annotations

import collections
import contextlib
import enum
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch_disc.execution import buckets
from torch_disc.execution.buckets import HOT_CALLS, RECENT_CALLS, SMALLEST_PADDED, SMALLEST_SHARED, Limit
from torch_disc.execution.costs import Costs, Estimate, batch_symbols
from torch_disc.lowering.ir.graph import Graph, Var, leaves
from torch_disc.lowering.ir.shapes import Size, symbols_of
from torch_disc.specs import Capabilities, Program
from torch_disc.traits import Trait

WORTHWHILE_SHARE = 0.05  # of the recent calls' work, that a hot closer fit must save to be built
HOT_CALLS_IN_ATEN = 3  # for a shape that no bucket can serve
# A larger executable serves a call that it slows by at most the first. Without kernels, its own bucket is
# built meanwhile, unless that would gain less than the second.
TOLERATED, NEGLIGIBLE = 2.0, 1.25
ROOMY_BYTES = 256 << 20  # a tensor may be padded to this, or to four times its size
# Padding copies the inputs. That is refused above the first if it is much of the work, and above the second.
LARGE_COPY_BYTES, HUGE_COPY_BYTES = 16 << 20, 1 << 30
# Only a mask is padded to a cache's length. So that range grows as far as the first length where that costs
# little, and as far as the second where it costs no more than FREE.
USUAL_CACHE_LENGTH, LONGEST_CACHE_LENGTH, FREE = 1 << 12, 1 << 15, 1.002
# A decoder's closer fit must save this share of a call, and the time of moving this many bytes.
CACHE_SHARE, CACHE_BYTES = 0.02, 2 << 20

exhaustive_scopes: list[None] = []


class Reach(enum.IntEnum):
    """How much one executable covers. A region steps down when its rules need more to be known."""

    UNBOUNDED = 3
    BUCKET = 2
    SHAPE = 1  # one shape, and any value of the other numbers
    VALUES = 0


class Variant(NamedTuple):
    """One executable of a region."""

    tier: str  # exact, bucket or unbounded
    limits: tuple[Limit, ...]  # for each symbol


class Choice(NamedTuple):
    serving: Variant | None  # None: ATen
    wanted: Variant | None


class _Fit(NamedTuple):
    """How the loaded executables suit one shape."""

    serving: Variant | None
    missing: Variant | None  # what to build, if `serving` will not do for good
    cost: float = 0.0
    savings: Sequence[tuple[Variant, float]] = ()  # of the closer fits
    true: Estimate | None = None


@contextlib.contextmanager
def exhaustive() -> Iterator[None]:
    """Meanwhile every call wants the executable that it would build as a process's first."""
    exhaustive_scopes.append(None)
    try:
        yield
    finally:
        exhaustive_scopes.pop()


def is_exhaustive() -> bool:
    return bool(exhaustive_scopes)


def are_sizes(body: Graph) -> list[bool]:
    """Which of its symbols decide a shape. One executable takes any value of the others."""
    inputs = symbols_of(size for var in leaves(body.inputs, Var) for size in var.tensor.shape)
    return [size.expr in body.shape_symbols or size.expr in inputs for size in leaves(body.inputs, Size)]


class Policy:
    """One region's. It builds nothing and takes no lock."""

    def __init__(self, body: Graph, capabilities: Capabilities) -> None:
        self._symbols = symbols = [size.expr for size in leaves(body.inputs, Size)]
        self._is_size = are_sizes(body)
        general = Reach.UNBOUNDED if capabilities.unbounded_shapes else Reach.BUCKET
        self.reach = general if any(self._is_size) else Reach.SHAPE
        if self.reach is not Reach.SHAPE:
            self._costs = Costs(body, Trait.GENERATED_KERNELS in capabilities.traits)
            batches = batch_symbols(body) | self._costs.cache_batches
            self._is_batch = [symbol in batches for symbol in symbols]
        self._pads_small_batches = True
        self._fits: dict[Variant, _Fit] = {}
        self._loaded: Collection[Variant] = ()
        self._bounds: dict[Variant, Estimate] = {}
        # The region's own notes on the sizes whose choice `is_final`. It is replaced when any may not be.
        self.settled: dict[Any, Any] = {}
        self._start_window()

    def exact(self, values: Sequence[Any]) -> Variant:
        if self.reach is Reach.VALUES:
            return Variant("exact", tuple(values))
        return Variant(
            "exact", tuple(v if size else None for v, size in zip(values, self._is_size, strict=True))
        )

    def choose(self, values: Sequence[Any], queued: Collection[Variant], can_wait: bool) -> Choice:
        """For a call that has no exact executable."""
        exact = self.exact(values)
        if exhaustive_scopes and ((own := self.own(values)) != exact or self._is_small(values)):
            return Choice(self._fit(values).serving, None if own in self._loaded else own)
        if (fit := self._fits.get(exact)) is None:
            fit = self._fits[exact] = self._fit(values)
        if self._window_calls == RECENT_CALLS:
            self._start_window()
        self._window_calls += 1
        if fit.missing is None:
            return Choice(fit.serving, None if queued or not fit.savings else self._vote(values, fit))
        if fit.missing == exact and not can_wait and not self._is_small(values):
            self._votes[exact] += 1
            return Choice(fit.serving, exact if self._votes[exact] >= HOT_CALLS_IN_ATEN else None)
        if queued and not can_wait:
            return Choice(fit.serving, self._fit(values, queued).missing)
        return Choice(fit.serving, fit.missing)

    def is_final(self, serving: Variant, values: Sequence[Any]) -> bool:
        """Whether all such calls would go to `serving`, and have nothing built, until another is loaded."""
        if serving == (exact := self.exact(values)):
            return True
        fit = self._fits.get(exact)
        if fit is None or (fit.serving, fit.missing) != (serving, None):
            return False
        return all(saving < self._share * fit.cost for _, saving in fit.savings)

    @property
    def _share(self) -> float:
        """Of the work, that a closer fit must save."""
        return CACHE_SHARE if self._costs.has_caches else WORTHWHILE_SHARE

    def own(self, values: Sequence[Any], others: Iterable[Variant] = ()) -> Variant:
        """The widest executable that suits this call. If it can, it also covers what `others` cover."""
        if self.reach is Reach.UNBOUNDED:
            return Variant("unbounded", (None,) * len(values))
        if self.reach is not Reach.BUCKET or _is_too_large(true := self._costs.at(values)):
            return self.exact(values)
        if self._costs.has_caches and self._costs.grows_with_sizes:
            return self._around_caches(values, true)
        if self._is_wide(true):
            wide = self._wide(values)
            for variant in (_joined(wide, others), wide):
                if self._is_tolerable(variant, values, true):
                    return variant
            while (halved := _halved(wide, values)) != wide:
                if self._is_tolerable(wide := halved, values, true, NEGLIGIBLE):
                    return wide
            if self._is_tolerable(wide, values, true):
                return wide
        return self._narrow(values)

    def note_loaded(self, variants: Collection[Variant]) -> None:
        self._loaded, self.settled = variants, {}
        self._bounds.clear()
        self._start_window()

    def revised(self, variant: Variant, values: Sequence[Any], program: Program) -> Variant:
        """What to build instead, now that a lowering has shown which of the work skips padding."""
        if variant.tier != "bucket" or not self._costs.learn_kernels(program.skipping):
            return variant
        self.note_loaded(self._loaded)
        true = self._costs.at(values)
        will_do = self._is_wide(true) and self._is_tolerable(variant, values, true)
        return variant if will_do else self.own(values)

    def step_down(self, variant: Variant, values: Sequence[Any]) -> bool:
        """A rule needed more than `variant` tells. Returns False if nothing more can be known."""
        if variant.tier == "exact" and None not in variant.limits:
            return False
        pairs = zip(variant.limits, values, strict=True)
        if self._pads_small_batches and any(isinstance(r, tuple) and n < SMALLEST_PADDED for r, n in pairs):
            self._pads_small_batches = False
        else:
            lower = {"unbounded": Reach.BUCKET, "bucket": Reach.SHAPE, "exact": Reach.VALUES}[variant.tier]
            self.reach = min(self.reach, lower)
        self._start_window()
        return True

    def _start_window(self) -> None:
        self._fits.clear()
        self._window_calls, self._window_cost = 0, 0.0
        self._votes: collections.Counter[Variant] = collections.Counter()
        self._savings: dict[Variant, float] = collections.defaultdict(float)
        self._high_water: dict[Variant, Variant] = {}

    def _fit(self, values: Sequence[Any], queued: Collection[Variant] = ()) -> _Fit:
        among = [*self._loaded, *queued]
        covering = [v for v in among if v.tier != "exact" and buckets.covers(v.limits, values)]
        if self.reach is Reach.UNBOUNDED or not (covering or self.reach is Reach.BUCKET):
            return _Fit(covering[0], None) if covering else _Fit(None, self.own(values))
        true = self._costs.at(values)
        if not covering or _is_too_large(true):
            return _Fit(None, self.own(values, among))

        cost, best = min(((self._cost(v, values, true), v) for v in covering), key=lambda pair: pair[0])
        if self.reach is Reach.BUCKET and self._costs.has_caches and self._costs.grows_with_sizes:
            return self._fit_around_caches(values, among, best, true)
        narrow = self._narrow(values)
        narrow_cost = self._cost(narrow, values, true)
        is_tolerable = self._is_tolerable(best, values, true)
        is_negligible = cost <= NEGLIGIBLE * max(narrow_cost, self._costs.bucket(true, true))
        if not is_negligible and not (is_tolerable and self._is_wide(true)):
            return _Fit(best if is_tolerable else None, self.own(values))
        savings = {narrow: cost - narrow_cost} if self.reach is Reach.BUCKET else {}
        savings[self.exact(values)] = cost - self._costs.exact(true)
        return _Fit(best, None, cost, list(savings.items()), true)

    def _fit_around_caches(
        self, values: Sequence[Any], among: Collection[Variant], best: Variant, true: Estimate
    ) -> _Fit:
        """Its only closer fit has fewer batches and prompts in range, and still takes any length."""
        own, cost = self.own(values), self._cost(best, values, true)
        if own not in among and not self._is_tolerable(best, values, true):
            return _Fit(None, own)
        closer = best
        while (halved := self._halved_around_caches(closer, values)) != closer:
            closer = halved
        facts = zip(closer.limits, values, self._symbols, strict=True)
        closer = variant_of(
            n if symbol in self._costs.cache_batches and n < SMALLEST_PADDED else r for r, n, symbol in facts
        )
        saving = cost - self._cost(closer, values, true)
        pays = saving >= max(CACHE_SHARE * cost, CACHE_BYTES)
        return _Fit(best, None, cost, [(closer, saving)] if pays else (), true)

    def _around_caches(self, values: Sequence[Any], true: Estimate) -> Variant:
        """Always wide: ATen would copy the caches at each step, while another executable is built."""
        variant = self._wide(values)
        while not self._is_tolerable(variant, values, true, NEGLIGIBLE):
            if (halved := self._halved_around_caches(variant, values)) == variant:
                break
            variant = halved
        first_cost, is_length = self._cost(variant, values, true), self._are_cache_lengths()
        while any(is_length):
            pairs = zip(variant.limits, is_length, strict=True)
            longer = variant_of(
                (r[0], 2 * r[1]) if grows and isinstance(r, tuple) else r for r, grows in pairs
            )
            ends = [r[1] for r in itertools.compress(longer.limits, is_length) if isinstance(r, tuple)]
            if not ends or min(ends) > LONGEST_CACHE_LENGTH:
                break
            slowdown = NEGLIGIBLE if min(ends) <= USUAL_CACHE_LENGTH else FREE
            is_roomy = self._at_bounds(longer, values).largest <= ROOMY_BYTES
            if not is_roomy or self._cost(longer, values, true) > slowdown * first_cost:
                break
            variant = longer
        return variant

    def _halved_around_caches(self, variant: Variant, values: Sequence[Any]) -> Variant:
        choices = zip(variant.limits, _halved(variant, values).limits, self._are_cache_lengths(), strict=True)
        return variant_of(whole if is_length else half for whole, half, is_length in choices)

    def _are_cache_lengths(self) -> list[bool]:
        return [symbol in self._costs.cache_lengths for symbol in self._symbols]

    def _vote(self, values: Sequence[Any], fit: _Fit) -> Variant | None:
        """Credit this call to each closer fit. One of them just covers what its executable has served."""
        assert fit.serving and fit.true
        self._window_cost += fit.cost
        savings = dict(fit.savings)
        if self.reach is Reach.BUCKET and self._costs.grows_with_sizes and not self._costs.has_caches:
            mark = self._high_water.get(fit.serving)
            if mark is None or not buckets.covers(mark.limits, values):
                snug = _snug(fit.serving, values)
                mark = self._high_water[fit.serving] = _joined(snug, [mark] if mark else [])
            savings.setdefault(mark, fit.cost - self._cost(mark, values, fit.true))
        for variant, saving in savings.items():
            self._votes[variant] += 1
            self._savings[variant] += saving
        hot = [variant for variant in savings if self._votes[variant] >= HOT_CALLS]
        best = max(hot, key=self._savings.__getitem__, default=None)
        return best if best and self._savings[best] >= self._share * self._window_cost else None

    def _narrow(self, values: Sequence[Any]) -> Variant:
        def limit(size: int) -> Limit:
            low, high = buckets.bucket(size)
            return size if low == high else (SMALLEST_SHARED if self._costs.grows_with_sizes else low, high)

        return variant_of(limit(v) if size else None for v, size in zip(values, self._is_size, strict=True))

    def _wide(self, values: Sequence[Any]) -> Variant:
        def limit(size: int, is_batch: bool) -> Limit:
            smallest = SMALLEST_SHARED if is_batch and self._pads_small_batches else SMALLEST_PADDED
            return size if size < smallest else buckets.wide_bucket(size, is_batch)

        facts = zip(values, self._is_size, self._is_batch, strict=True)
        return variant_of(limit(value, is_batch) if is_size else None for value, is_size, is_batch in facts)

    def _is_small(self, values: Sequence[Any]) -> bool:
        """Whether its narrow bucket holds this shape alone."""
        return self.reach is Reach.BUCKET and self._narrow(values).tier == "exact"

    def _is_wide(self, true: Estimate) -> bool:
        return true.skipping > true.padded and self._costs.grows_with_sizes

    def _is_tolerable(
        self, variant: Variant, values: Sequence[Any], true: Estimate, slowdown: float = TOLERATED
    ) -> bool:
        bounds = self._at_bounds(variant, values)
        is_roomy = bounds.largest <= max(ROOMY_BYTES, 4 * true.largest)
        return is_roomy and self._costs.bucket(true, bounds) <= slowdown * self._costs.bucket(true, true)

    def _cost(self, variant: Variant, values: Sequence[Any], true: Estimate) -> float:
        if variant.tier == "exact":
            return self._costs.exact(true)
        return self._costs.bucket(true, self._at_bounds(variant, values))

    def _at_bounds(self, variant: Variant, values: Sequence[Any]) -> Estimate:
        if not self._costs.grows_with_sizes:
            return self._costs.at(values)
        if variant not in self._bounds:
            pairs = zip(variant.limits, values, strict=True)
            self._bounds[variant] = self._costs.at([r[1] if isinstance(r, tuple) else v for r, v in pairs])
        return self._bounds[variant]


def variant_of(limits: Iterable[Limit]) -> Variant:
    limits = tuple(limits)
    return Variant("bucket" if any(isinstance(limit, tuple) for limit in limits) else "exact", limits)


def _halved(variant: Variant, values: Sequence[Any]) -> Variant:
    """With each range halved that then still holds its symbol's value."""
    pairs = zip(variant.limits, values, strict=True)
    return variant_of(
        (r[0], r[1] // 2) if isinstance(r, tuple) and r[1] >= max(2 * n, 16) else r for r, n in pairs
    )


def _snug(variant: Variant, values: Sequence[Any]) -> Variant:
    """With each range ending where the narrow bucket of its symbol's value does."""
    pairs = zip(variant.limits, values, strict=True)
    return variant_of((r[0], buckets.bucket(n)[1]) if isinstance(r, tuple) else r for r, n in pairs)


def _joined(variant: Variant, others: Iterable[Variant]) -> Variant:
    """With each range as long as the longest among them."""
    columns = zip(variant.limits, *(other.limits for other in others), strict=True)
    return variant_of(
        max(r for r in column if isinstance(r, tuple)) if isinstance(column[0], tuple) else column[0]
        for column in columns
    )


def _is_too_large(true: Estimate) -> bool:
    is_much = 8 * true.inputs >= true.skipping + true.padded
    return true.inputs > (LARGE_COPY_BYTES if is_much else HUGE_COPY_BYTES)
