"""Runs one OpInfo entry through torch.compile, and compares it with eager."""

import contextlib
import dataclasses
import functools
import time
import warnings
from unittest import mock

import torch
from torch.testing._comparison import default_tolerances
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_disc
from opinfo import exceptions
from opinfo.sweeps import ENTRIES, SWEEPS, fresh_arguments, laid_out, samples
from support import counting

SAMPLES_PER_GRAPH = 12
# From best to worst. An entry has the worst status of its samples.
STATUSES = ("skipped", "compiled", "fallback", "graph break", "failed")


@dataclasses.dataclass
class Verdict:
    entry: str
    sweep: str
    limit: int | None
    status: str = "skipped"
    samples: int = 0  # those that were compared
    excused: int = 0  # those that aot_eager gets wrong too
    fallback_ops: list[str] = dataclasses.field(default_factory=list)
    tiers: list[str] = dataclasses.field(default_factory=list)
    problems: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0.0
    device: str = "cpu"
    seed: int = 0
    existing: int = 0  # all the entry's samples, whatever the limit

    @property
    def is_complete(self):
        """Whether the entry had no samples beyond the limit."""
        return self.limit is None or self.existing <= self.limit

    def note(self, status):
        self.status = max(self.status, status, key=STATUSES.index)


def judge(entry_name, sweep_name, limit=None, seed=0, device="cpu", earlier=None):
    """`earlier` is a verdict with a lower limit, whose samples are counted and not run again."""
    verdict, start = Verdict(entry_name, sweep_name, limit, device=device, seed=seed), time.process_time()
    done = 0
    if earlier and earlier.seed == seed and not earlier.problems:
        verdict, done = dataclasses.replace(earlier, limit=limit, problems=[]), earlier.limit
    if exceptions.lookup(exceptions.SKIPS, entry_name, sweep_name):
        return verdict
    # OpInfo wraps random ops in a call of manual_seed, which would break the graph.
    unseeded = mock.patch.object(common_methods_invocations, "wrapper_set_seed", _call)
    with unseeded, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", torch_disc.DiscWarning)
        trial = _Trial(verdict)
        cases = trial.cases(done)
        for first in range(0, len(cases), SAMPLES_PER_GRAPH):
            trial.check(cases[first : first + SAMPLES_PER_GRAPH])
    verdict.seconds = round(verdict.seconds + time.process_time() - start, 2)
    return verdict


def _call(op, *args, **kwargs):
    return op(*args, **kwargs)


def _generator_states(device):
    states = [] if device == "cpu" else [torch.get_device_module(device).get_rng_state()]
    return torch.cat([torch.get_rng_state(), *states])


@dataclasses.dataclass
class _Case:
    number: int
    sample: object
    want: list
    has_values: bool


class _Trial:
    def __init__(self, verdict):
        self.verdict = verdict
        self.entry, self.sweep = ENTRIES[verdict.entry], SWEEPS[verdict.sweep]
        mispredicted = exceptions.mispredicts_strides(verdict.entry, self.sweep.permuted)
        self.has_strides = not (self.sweep.gradients or mispredicted)

    def cases(self, done):
        cases, found = [], samples(self.entry, self.sweep, self.verdict.seed, self.verdict.device)
        self.verdict.existing = len(found)
        for number, sample in sorted(found[done : self.verdict.limit], key=lambda pair: pair[0]):
            sample = laid_out(sample, self.sweep, number)
            before = _generator_states(self.verdict.device)
            try:
                (want,) = self.run([sample], lambda function: function, self.for_eager)
            except Exception:
                continue  # eager refuses this sample, so there is nothing to compare with
            has_values = torch.equal(before, _generator_states(self.verdict.device))
            cases.append(
                _Case(number, sample, want, has_values and self.entry.name not in exceptions.UNINITIALIZED)
            )
        return cases

    def for_eager(self, arguments):
        args, kwargs = arguments
        is_open = self.entry.name in exceptions.STABLE_REFERENCE and len(args) == 1 and not kwargs
        return (args, {"stable": True}) if is_open else arguments

    def run(self, batch, wrap, convert=lambda arguments: arguments):
        """For each sample: its results, its inputs afterwards, and their gradients."""
        op = self.entry.op

        def call_all(calls):
            return [op(*args, **kwargs) for args, kwargs in calls]

        calls = [convert(fresh_arguments(sample)) for sample in batch]
        results = wrap(call_all)(calls)
        inputs = [[x for x in tree_leaves(call) if isinstance(x, torch.Tensor)] for call in calls]
        gradients = _gradients(batch, results, inputs) if self.sweep.gradients else [[]] * len(batch)
        if self.entry.name in exceptions.ANY_TIE:
            results = list(map(functools.partial(_follow_indices, self.entry.name), calls, results))
        return [tree_leaves(parts) for parts in zip(results, inputs, gradients, strict=True)]

    def check(self, cases):
        """Many samples share a graph, and are tried one by one if it fails."""
        try:
            status, change = self.compile_and_compare(cases)
        except Exception as error:
            if len(cases) > 1:
                excused = self.verdict.excused
                for case in cases:
                    if len(self.verdict.problems) < 2:
                        self.check([case])
                if not self.verdict.problems and self.verdict.excused == excused:
                    self.fail("the samples together", error)
            elif self.aot_eager_is_right(cases):
                self.fail(f"sample {cases[0].number}, {cases[0].sample.summary()}", error)
            else:
                self.verdict.excused += 1
            return
        self.verdict.note(status)
        self.verdict.samples += len(cases)
        self.verdict.fallback_ops = sorted({*self.verdict.fallback_ops, *change.fallback_ops})
        self.verdict.tiers = sorted({*self.verdict.tiers, *change.tiers})

    def fail(self, what, error):
        self.verdict.note("failed")
        self.verdict.problems.append(f"{what}: {type(error).__name__}: {' '.join(str(error).split())[:500]}")

    def compile_and_compare(self, cases):
        status = self.verdict.status if self.verdict.status in ("fallback", "graph break") else "compiled"
        while True:
            options = {"fallback": status != "compiled", "blocking": True}
            try:
                with counting() as change:
                    self.compare(cases, backend="disc", fullgraph=status != "graph break", options=options)
                return status, change
            except torch_disc.UnsupportedError:
                if status != "compiled":
                    raise
                status = "fallback"
            except torch._dynamo.exc.BackendCompilerFailed:
                raise
            except torch._dynamo.exc.TorchDynamoException:
                if status == "graph break":
                    raise
                status = "graph break"

    def aot_eager_is_right(self, cases):
        for fullgraph in (True, False):
            try:
                self.compare(cases, backend="aot_eager", fullgraph=fullgraph)
                return True
            except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError):
                continue
            except Exception:
                break
        return False

    def compare(self, cases, **how):
        torch._dynamo.reset()
        wrap = functools.partial(torch.compile, dynamic=self.sweep.dynamic, **how)
        for case, results in zip(cases, self.run([case.sample for case in cases], wrap), strict=True):
            for i, (got, want) in enumerate(zip(results, case.want, strict=True)):
                if not isinstance(want, torch.Tensor):
                    assert got == want or (got != got and want != want), f"got {got} instead of {want}"
                    continue
                assert (got.shape, got.dtype) == (want.shape, want.dtype), (
                    f"got {got.dtype}{list(got.shape)} instead of {want.dtype}{list(want.shape)}"
                )
                assert got.device == want.device, f"got a result on {got.device} instead of {want.device}"
                if self.has_strides:
                    assert _strides(got) == _strides(want), f"got strides {got.stride()}, not {want.stride()}"
                if case.has_values:
                    self.compare_values(
                        got.detach(), want.detach(), functools.partial(self.reference, case, i)
                    )

    def compare_values(self, got, want, reference):
        rtol, atol = self.tolerances(want.dtype)
        try:
            torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
        except AssertionError:
            exact = reference()
            if exact is None or not _as_accurate(got, want, exact, rtol, atol):
                raise

    def reference(self, case, index):
        """The result in double precision, where there is one."""

        def widen(x):
            if not (x.is_floating_point() or x.is_complex()):
                return x
            return x.detach().to(torch.promote_types(x.dtype, torch.float64)).requires_grad_(x.requires_grad)

        with contextlib.suppress(RuntimeError):  # such as from a `dtype=` argument that no longer fits
            convert = functools.partial(tree_map_only, torch.Tensor, widen)
            return self.run([case.sample], lambda function: function, convert)[0][index].detach()

    def tolerances(self, dtype):
        """The defaults, or what the entry itself asks for when it is compared with another implementation."""
        if own := exceptions.lookup(exceptions.TOLERANCES, self.verdict.entry, self.verdict.sweep):
            return own[:2]
        rtol, atol = default_tolerances(dtype)
        for info in self.entry.decorators:
            if getattr(info, "device_type", None) not in (None, self.verdict.device):
                continue
            for decorator in getattr(info, "decorators", [info]):
                if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                    rtol, atol = max(rtol, decorator.d[dtype].rtol), max(atol, decorator.d[dtype].atol)
                elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                    atol = max(atol, decorator.d[dtype])
        return rtol, atol


def _as_accurate(got, want, exact, rtol, atol):
    """Whether each element is close to eager's, or within twice eager's worst error of the exact one."""
    if not (want.is_floating_point() or want.is_complex()):
        return False
    error = (want.to(exact.dtype) - exact).abs().nan_to_num(0, 0, 0)
    # Capped, so that one huge element cannot excuse errors in small ones.
    slack = torch.minimum(2 * error.max(), exact.abs().nan_to_num(0, 0, 0) + 1)
    got = got.to(exact.dtype)
    close = functools.partial(torch.isclose, got, rtol=rtol, atol=atol, equal_nan=True)
    within = (got - exact).abs() <= slack + atol
    return bool((close(want.to(exact.dtype)) | close(exact.to(want.dtype).to(exact.dtype)) | within).all())


def _strides(x):
    if x.layout != torch.strided or x.numel() == 0:
        return None
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def _gradients(batch, results, inputs):
    outputs, cotangents = [], []
    for sample, result in zip(batch, results, strict=True):
        generator = torch.Generator().manual_seed(0)
        for y in tree_leaves(sample.output_process_fn_grad(result)):
            if isinstance(y, torch.Tensor) and y.requires_grad:
                outputs.append(y)
                cotangents.append(
                    (torch.randint(-16, 17, y.shape, generator=generator) / 8).to(y.device, y.dtype)
                )
    if outputs:
        torch.autograd.backward(outputs, cotangents)
    leaves = [[x for x in group if x.requires_grad and x.is_leaf] for group in inputs]
    return [[torch.zeros_like(x) if x.grad is None else x.grad for x in group] for group in leaves]


def _follow_indices(name, call, result):
    (args, kwargs), (values, indices), position = call, result, exceptions.ANY_TIE[name]
    x, dim = args[0], args[position] if position < len(args) else kwargs.get("dim", -1)
    kept = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    assert name != "topk" or not kept.dim() or (kept.sort(dim).values.diff(dim=dim) != 0).all()
    return values, x.gather(dim, kept).reshape(values.shape)
