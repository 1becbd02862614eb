"""The ways in which an OpInfo entry is exercised, and the calls that each makes."""

import copy
import math
import random
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_disc.execution.buckets import bucket

ENTRIES = {entry.full_name: entry for entry in op_db}


@dataclass(frozen=True)
class Sweep:
    description: str
    dtype: torch.dtype = torch.float32
    noncontiguous: bool = False
    permuted: bool = False
    gradients: bool = False
    dynamic: bool = False
    edge_values: bool = False

    def applies_to(self, entry, device="cpu"):
        if self.gradients:
            return entry.supports_autograd and self.dtype in entry.supported_backward_dtypes(device)
        if self.edge_values and not isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo):
            return False
        return self.dtype in entry.supported_dtypes(device)


_EDGES = "elementwise entries on zeros, poles, huge values, infinities and NaN"
SWEEPS = {
    **{
        name: Sweep(f"{name} inputs", getattr(torch, name))
        for name in ("float32", "float64", "bfloat16", "float16", "complex64", "int64", "uint8", "bool")
    },
    "noncontiguous": Sweep("float32 inputs with gaps between their elements", noncontiguous=True),
    "gradients": Sweep("float32 results and gradients", gradients=True),
    "dynamic": Sweep("float32 with `dynamic=True`, the padding filled with NaN", dynamic=True),
    "edges": Sweep(f"float32 {_EDGES}", edge_values=True),
    "float64-edges": Sweep("the same in float64", torch.float64, edge_values=True),
    "integer-edges": Sweep(
        "int32 elementwise entries around 0 and the limits", torch.int32, edge_values=True
    ),
    "permuted": Sweep("float32 inputs that are channels-last or transposed", permuted=True),
}


def samples(entry, sweep, seed=0, device="cpu"):
    """The entry's samples with their numbers, in a seeded order."""
    torch.manual_seed(seed)
    random.seed(seed)
    found = list(entry.sample_inputs_func(entry, device, sweep.dtype, sweep.gradients))
    if sweep.edge_values:
        found = _on_edge_values(entry, sweep.dtype, found)
    numbers = list(range(len(found)))
    random.Random(f"{entry.full_name} {sweep} {seed}").shuffle(numbers)
    if sweep.dynamic:
        numbers.sort(key=lambda i: not _gets_padded(found[i]))
    return [(i, found[i]) for i in numbers]


def laid_out(sample, sweep, number):
    if sweep.noncontiguous:
        return sample.noncontiguous()
    rng = random.Random(number)

    def permuted(x):
        if not isinstance(x, torch.Tensor) or x.dim() < 2 or x.layout != torch.strided:
            return x
        axes = list(range(x.dim()))
        order = rng.choice([[0, *axes[2:], 1], axes[::-1], rng.sample(axes, len(axes))])
        return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)

    return sample.transform(permuted) if sweep.permuted else sample


def _gets_padded(sample):
    tensors = [x for x in tree_leaves((sample.input, sample.args)) if isinstance(x, torch.Tensor)]
    return any(size < bucket(size)[1] for x in tensors if x.numel() for size in x.shape)


def _on_edge_values(entry, dtype, ordinary):
    if dtype.is_floating_point:
        sizes = [
            0,
            1e-30,
            1e-6,
            0.3,
            0.5,
            1,
            1.5,
            2,
            2.5,
            3,
            8,
            20,
            88.5,
            100,
            1000,
            2**23 + 1,
            1e30,
            math.inf,
        ]
        values = torch.tensor([*sizes, *(-float(x) for x in sizes), math.nan], dtype=dtype)
    else:
        sizes = [1, 2, 3, 7, 31, 32, 33, 64, 65, 1000, torch.iinfo(dtype).max]
        values = torch.tensor([*sizes, *(-x for x in sizes), 0], dtype=dtype)
    first = ordinary[0]
    values = values.to(first.input.device)
    if isinstance(entry, UnaryUfuncInfo):  # long enough for the widest vector instructions
        return [SampleInput(values.repeat(16), args=first.args, kwargs=first.kwargs)]
    # An integer division would raise on the first of these.
    grids = [torch.cartesian_prod(values, right).T.contiguous() for right in (values, values[values != 0])]
    return [SampleInput(x.clone(), args=(y.clone(),), kwargs=first.kwargs) for x, y in grids]


def fresh_arguments(sample):
    """A copy that keeps strides and offsets, since some entries write to their inputs."""

    def duplicate(x):
        twin = copy.deepcopy(x.detach()) if x.layout == torch.strided else x.detach().clone()
        return twin.requires_grad_(x.requires_grad)

    def holds_tensors(x):
        return isinstance(x, torch.Tensor) or (isinstance(x, list | tuple) and any(map(holds_tensors, x)))

    def copied(x):
        return tree_map_only(torch.Tensor, duplicate, x) if holds_tensors(x) else x

    return [copied(x) for x in (sample.input, *sample.args)], {k: copied(v) for k, v in sample.kwargs.items()}
