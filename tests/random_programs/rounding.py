"""How far rounding alone could move a call's results. It is measured, by shaking eager's own arithmetic."""

import contextlib
import functools
import math
import re
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from random_programs.observing import observe
from random_programs.program import LARGEST_VALUE, is_exact

aten = torch.ops.aten

SHAKES = 3
MARGIN = 8  # over the largest change that shaking made
WINOGRAD_ROUNDINGS = 3  # docs/differences.md


class Allowances:
    """For one call. `winograd` has a (statement's number, part) for each result of a Winograd kernel."""

    def __init__(self, program, call, want, winograd):
        self._program, self._call, self._want, self._winograd = program, call, want, winograd
        self._is_exact = all(line.is_exact for line in program.statements)

    def __getitem__(self, name):
        """One number, or one for each element if an outlier reaches only some."""
        y = self._want[name]
        changes = [(run[name].double() - y).abs().nan_to_num(0, 0) for run in self._shaken_runs]
        moved = torch.stack(changes).amax(0)
        largest = moved.max()
        # A fused op may cancel terms of about 1, and give zeros that shaking leaves alone.
        has_floor = largest > 0 or (name.startswith("gradient") and not self._is_exact)
        if self._program.has_outliers:
            is_reached = self._with_nans[name].isnan()
            largest = torch.where(is_reached, largest, moved.masked_fill(is_reached, 0).max())
        return MARGIN * (largest + torch.finfo(y.dtype).eps * bool(has_floor))

    @functools.cached_property
    def _with_nans(self):
        """A NaN in each outlier's place shows which elements are computed from one."""
        probe = replace(self._program, fill=math.nan)
        return observe(probe, probe.function(), self._call)

    @functools.cached_property
    def _shaken_runs(self):
        torch.manual_seed(0)
        return [self._shaken_run() for _ in range(SHAKES)]

    def _shaken_run(self):
        program, by_weight = self._program, set()
        shaking = functools.partial(_Shaking, by_weight, program.has_outliers)

        def function(s, n, *inputs):
            values = {**program.namespace(), "s": s, "n": n}
            values |= {given.name: x for given, x in zip(program.inputs, inputs, strict=True)}
            for number, line in enumerate(program.statements):
                parts = {part for where, part in self._winograd if where == number}
                by_weight.update((_memory(values[name]), part) for name in line.reads for part in parts)
                with contextlib.nullcontext() if line.is_exact and "result" not in parts else shaking():
                    exec(line.text, values)
            return [values[name] for name in program.results]

        return observe(program, function, self._call, functools.partial(shaking, self._is_exact))


def _memory(x):
    return x.untyped_storage().data_ptr()


class _Shaking(TorchDispatchMode):
    """Moves each new floating result by about one rounding error."""

    def __init__(self, winograd, has_outliers, spares_exact=False):
        super().__init__()
        self._winograd, self._has_outliers, self._spares_exact = winograd, has_outliers, spares_exact

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or op is aten._unsafe_view.default:
            return op(*args, **kwargs)
        by_winograd = self._made_by_winograd(op, args)
        if re.fullmatch(r"_scaled_dot_product_\w+_attention(_for_cpu)?", op.overloadpacket.__name__):
            args = (self._shake(args[0].clone()), *args[1:])  # its scores are rounded too, and may be large
        if self._has_outliers:
            written = int(op._schema.is_mutable)
            args = (*args[:written], *tree_map_only(torch.Tensor, _with_outliers_shaken, args[written:]))
        results = op(*args, **kwargs)
        made = args[0] if results is None else results  # as by `_foreach_add_`
        for i, x in enumerate(made if isinstance(made, list | tuple) else [made]):
            if isinstance(x, torch.Tensor):
                if i in by_winograd:
                    self._shake(x, WINOGRAD_ROUNDINGS if x.dtype == torch.float32 else 1)
                elif not (self._spares_exact and x.dtype.itemsize >= 4 and is_exact(x)):
                    self._shake(x)
        return results

    def _made_by_winograd(self, op, args):
        """The numbers of those results of an op. A convolution is known by its weight, which is its own."""
        if op is aten.convolution.default:
            weight, parts = args[1], ["result"]
        elif op is aten.convolution_backward.default:
            weight, parts = args[2], ["input's gradient", "weight's gradient"]
        else:
            return []
        return [i for i, part in enumerate(parts) if (_memory(weight), part) in self._winograd]

    def _shake(self, x, roundings=1):
        if not (x.is_floating_point() and x.numel()):
            return x
        size = x.double().abs().nan_to_num(0, 0, 0)
        # The typical size stands for the terms that cancelled. An outlier must not lend its size to the rest.
        typical = size.masked_fill(size > LARGEST_VALUE, 0).mean() if self._has_outliers else size.mean()
        # A rounded mean moves all elements alike.
        errors = (torch.randn(x.shape) + torch.randn(())).to(x.device)
        return x.copy_(x + roundings * torch.finfo(x.dtype).eps * errors * (size + typical) / 2**0.5)


def _with_outliers_shaken(x):
    """Where two outliers cancel, their rounding errors remain."""
    if not x.is_floating_point() or not (is_outlier := x.abs() > LARGEST_VALUE).any():
        return x
    return x.clone().mul_(1 + 2 * torch.finfo(x.dtype).eps * torch.randn(x.shape).to(x) * is_outlier)
