"""Compiles a program and compares it with eager, one fact at a time. This runs in a worker."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from unexpected_warnings import none_swallowed

import torch_disc
from random_programs import kernels, layers
from random_programs.generator import generate
from random_programs.observing import REFUSALS, observe
from random_programs.rounding import Allowances
from support import compile_whole
from torch_disc.planning.mutation import in_place, overwrites
from torch_disc.runtime import dispatch
from torch_disc.runtime.xla import delivery

LONG_AXIS = 1 << 14
LONG_SUM_ERROR = 2.0**-10  # the most that float32 can lose in adding that many terms

_compilers_for_large = {}


class Verdict(NamedTuple):
    status: str  # "right", "failed", "excused" if each fault is PyTorch's own, or "invalid"
    problem: str = ""  # a line for each fault
    kernels: tuple[str, ...] = ()  # the kinds that ran


class Run(NamedTuple):
    """One call of a compiled program."""

    facts: dict  # those of `observe`, or "exception" alone
    lowered: list  # the programs of the regions that ran


def serve(job):
    """A seed gets its program, and a program its verdict."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", torch_disc.DiscWarning)
        if isinstance(job, int):
            return generate(job)
        if job.device == "cpu":
            return judge(job)
        torch.backends.cudnn.conv.fp32_precision = "ieee"  # shaking allows for no TF32
        with torch.device(job.device):  # for the statements that make tensors
            return judge(job)


def judge(program):
    try:
        wanted = {call: observe(program, program.function(), call) for call in program.calls}
    except REFUSALS as error:
        return Verdict("invalid", str(error))
    if not wanted:
        return Verdict("invalid", "Eager refuses every call.")
    ours, peers = _our_runs(program), _Peers(program)
    problems = {"failed": [], "excused": []}
    for number, (call, run) in enumerate(ours.items()):
        standard = Standard(program, call, wanted[call], kernels.winograd_results(run.lowered))
        for name, fault in standard.faults(run.facts).items():
            excuse = peers.excuse(call, name, run.facts.get(name), standard)
            line = f"call {number}, {name}: {fault}"
            problems["excused" if excuse else "failed"].append(f"{line} ({excuse})" if excuse else line)
    status = next((status for status, lines in problems.items() if lines), "right")
    kinds = kernels.kinds_in(each for run in ours.values() for each in run.lowered)
    return Verdict(status, "\n".join(problems.get(status, ())), tuple(sorted(kinds)))


class Standard:
    """What one call must give."""

    def __init__(self, program, call, want, winograd=()):
        self._program, self._call, self._want = program, call, want
        self._allowances = Allowances(program, call, want, winograd)

    def faults(self, facts):
        """By the name of each fact that is wrong, how it is."""
        if "exception" in facts:
            return {"exception": facts["exception"]}
        found = {name: self.fault(name, facts.get(name)) for name in self._want | facts}
        return {name: fault for name, fault in found.items() if fault}

    def fault(self, name, got):
        fault = self.difference(name, got, want := self._want.get(name))
        # Eager's own sums can be the worse ones.
        if fault and _are_alike(got, want) and want.is_floating_point() and name in self._precise:
            precise = self._precise[name]
            if self._has_long_sums and want.dtype == torch.float32 and _is_nearer(got, want, precise):
                return None
            return self.difference(name, got, precise.to(want.dtype)) and fault
        return fault

    @property
    def _has_long_sums(self):
        """The errors of many like terms add up, to far more than the one that shaking gives an op."""
        sizes = [self._call.size(size) for x in self._program.inputs for size in x.shape]
        return max(sizes, default=0) >= LONG_AXIS and not self._program.has_outliers

    def difference(self, name, x, y):
        """How two values of a fact differ by more than rounding, or None."""
        if not _are_alike(x, y):
            return None if _summary(x) == _summary(y) else f"{_summary(x)}, not {_summary(y)}"
        is_wrong, allowance = (x != y) & ~(x.isnan() & y.isnan()), torch.zeros(())
        if is_wrong.any() and y.is_floating_point() and _are_alike(y, self._want.get(name)):
            allowance = self._allowances[name]
            is_wrong &= ~((x.double() - y.double()).abs() <= allowance)
        if not is_wrong.any():
            return None
        errors = (x.double() - y.double()).abs().nan_to_num(torch.inf).masked_fill(~is_wrong, -1)
        worst = tuple(map(int, torch.unravel_index(errors.argmax(), y.shape))) if y.dim() else ()
        return (
            f"{int(is_wrong.sum())} of {y.numel()} elements differ. At {list(worst)} is {x[worst].item()}, "
            f"not {y[worst].item()}, where rounding allows {allowance.expand(y.shape)[worst]:.2g}"
        )

    @functools.cached_property
    def _precise(self):
        function = self._program.function(**layers.FOR_FLOAT64)
        try:
            return observe(self._program, function, self._call, in_float64=True)
        except REFUSALS:
            return {}


def _are_alike(x, y):
    return isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor) and _summary(x) == _summary(y)


def _is_nearer(got, want, precise):
    """Whether eager is off by no more than a long sum can explain, and we by no more than eager."""
    ours, eagers = ((x.double() - precise).abs().max() for x in (got, want))
    return bool(ours <= eagers <= LONG_SUM_ERROR * precise.abs().max())


def _summary(fact):
    return f"{fact.dtype} {list(fact.shape)}" if isinstance(fact, torch.Tensor) else fact


class _Peers:
    """What PyTorch's own tracing makes of a program. It is run only once there is a fault to excuse."""

    def __init__(self, program):
        self._program = program

    def excuse(self, call, name, got, standard):
        """One fact is excused if a peer has it wrong too, and ours equals the peer's."""

        def shares_it(runs):
            facts = runs[call].facts
            if "exception" in facts or name == "exception":
                return name == "exception" and facts.get(name) == got
            theirs = facts.get(name)
            return standard.fault(name, theirs) and not standard.difference(name, got, theirs)

        if shares_it(self._aot_eager):
            return "as under aot_eager"
        if name.startswith("strides") and shares_it(self._predicted):
            return "as tracing predicts"
        return None

    @functools.cached_property
    def _aot_eager(self):
        return self._runs("aot_eager")

    @functools.cached_property
    def _predicted(self):
        return self._runs(aot_autograd(fw_compiler=_with_traced_strides, keep_inference_input_mutations=True))

    def _runs(self, backend):
        compile = functools.partial(torch.compile, backend=backend, fullgraph=True)
        return _runs(self._program, self._program.function(), compile)


def _with_traced_strides(module, _):
    """Eager, with results laid out as PyTorch's fake kernels predict."""
    examples = [getattr(node, "meta", {}).get("val") for node in module.graph.output_node().args[0]]
    traced = [tuple(map(int, x.stride())) if isinstance(x, torch.Tensor) else None for x in examples]

    def laid_out(y, strides):
        is_same = strides is None or y.stride() == strides
        return y if is_same else y.new_empty_strided(y.shape, strides).copy_(y)

    return lambda *inputs: list(map(laid_out, module(*inputs), traced))


def _our_runs(program):
    def runs(**options):
        return _runs(program, program.function(flex=layers.flex), functools.partial(compile_whole, **options))

    with _as_large() if program.as_large else contextlib.nullcontext():
        found = runs(fallback=bool(program.in_aten), force_fallback=program.in_aten)
        # docs/differences.md: PyTorch runs such a graph. Its results are judged all the same.
        if any("writes through an `unfold`" in run.facts.get("exception", "") for run in found.values()):
            return runs(fallback=True)
    return found


@contextlib.contextmanager
def _as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_place, "MIN_BYTES", 0)
        patch.setattr(overwrites, "MIN_BYTES", 0)
        patch.setattr(dispatch, "COPIED_BYTES", 0)
        patch.setattr(delivery, "COPIED_BYTES", 4)  # the number of a failed check is always copied
        patch.setattr(delivery, "COPIED_TOGETHER_BYTES", 0)
        # A compiler's target names those limits, which keeps its executables apart in the cache.
        patch.setattr(torch_disc.get_accelerator("cpu"), "_instances", _compilers_for_large)
        yield


def _runs(program, function, compile):
    torch._dynamo.reset()
    compiled, runs = compile(function, dynamic=program.dynamic), {}
    with kernels.watching() as ran:
        for call in program.calls:
            try:
                with none_swallowed():
                    facts = observe(program, compiled, call)
            except Exception as error:
                facts = {"exception": _described(error)}
            runs[call] = Run(facts, ran.copy())
            ran.clear()
    return runs


def _described(error):
    """Without what names the backend, and without the graph's text that PyTorch appends."""
    cause = getattr(error, "inner_exception", error)
    message = str(cause).partition("\n\n")[0]
    return f"{type(cause).__name__}: {' '.join(message.split())[:600]}"
