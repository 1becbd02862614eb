"""Everything that a caller can see of a call, and how far rounding alone could move it."""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from random_programs.program import NAMESPACE

# Of a program that eager cannot run.
REFUSALS = (RuntimeError, IndexError, TypeError, ValueError, NameError, ArithmeticError)
SHAKES = 3
WINOGRAD_ROUNDINGS = 3  # docs/differences.md


class Observation(NamedTuple):
    tensors: dict[str, torch.Tensor]  # the results, the inputs' memory afterwards, and the gradients
    strides: list[list[int]]
    aliases: list[int]


def observe(program, function, call, around_backward=contextlib.nullcontext):
    inputs, memories = zip(*(x.make(call) for x in program.inputs), strict=True)
    results = function(call.s, call.n, *inputs)
    tensors = {f"result {i}": y.detach() for i, y in enumerate(results)}
    tensors |= {f"memory of {x.name}": memory for x, memory in zip(program.inputs, memories, strict=True)}
    if roots := [y for y in results if y.requires_grad]:
        generator = torch.Generator().manual_seed(0)
        cotangents = [(torch.randint(-4, 5, y.shape, generator=generator) / 4).to(y.dtype) for y in roots]
        trained = {given.name: x for given, x in zip(program.inputs, inputs, strict=True) if given.trained}
        with around_backward():
            gradients = torch.autograd.grad(roots, list(trained.values()), cotangents, materialize_grads=True)
        tensors |= {f"gradient of {name}": x for name, x in zip(trained, gradients, strict=True)}
    addresses = [x.untyped_storage().data_ptr() for x in (*memories, *results) if x.numel()]
    strides = [
        [step for size, step in zip(y.shape, y.stride(), strict=True) if size > 1]
        for y in results
        if y.numel()
    ]
    return Observation(tensors, strides, [addresses.index(address) for address in addresses])


class _Shaking(TorchDispatchMode):
    """Moves each new floating result by about one rounding error."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            args = (_shaken(args[0].clone(), 1), *args[1:])  # its scores are rounded too, and may be large
        results = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            shake = functools.partial(
                _shaken, roundings=WINOGRAD_ROUNDINGS if _may_be_winograd(op, args) else 1
            )
            tree_map_only(torch.Tensor, shake, args[0] if results is None else results)  # as `_foreach_add_`
        return results


def _may_be_winograd(op, args):
    weight = {"convolution": 1, "convolution_backward": 2}.get(op.overloadpacket.__name__)
    return weight and args[weight].dtype == torch.float32 and args[weight].shape[2:] == (3, 3)


def _shaken(x, roundings):
    if x.is_floating_point() and x.numel():
        size = x.double().abs().nan_to_num(0, 0, 0)
        errors = torch.randn(x.shape) + torch.randn(())  # a rounded mean moves all elements alike
        x.copy_(x + roundings * torch.finfo(x.dtype).eps * errors * (size + size.mean()) / 2**0.5)
    return x


def shaken_runs(program, call):
    """Eager's observations, had each op that is not exact rounded in another way."""

    def function(s, n, *inputs):
        values = {**NAMESPACE, "s": s, "n": n}
        values |= {given.name: x for given, x in zip(program.inputs, inputs, strict=True)}
        for line in program.statements:
            with contextlib.nullcontext() if line.is_exact else _Shaking():
                exec(line.text, values)
        return [values[name] for name in program.results]

    torch.manual_seed(0)
    return [observe(program, function, call, _Shaking) for _ in range(SHAKES)]


def precise_run(program, call):
    """Eager's observation with float64 inputs, or None if it refuses them."""
    inputs = [replace(x, dtype=torch.float64) if x.dtype.is_floating_point else x for x in program.inputs]
    try:
        return observe(replace(program, inputs=tuple(inputs)), program.function(), call)
    except REFUSALS:
        return None
