"""Everything that a caller can see of a call."""

import contextlib

import torch

# Of a program that eager cannot run.
REFUSALS = (RuntimeError, IndexError, TypeError, ValueError, NameError, ArithmeticError)


def observe(program, function, call, around_backward=contextlib.nullcontext, in_float64=False):
    """Facts by name: each result and its layout, each input's memory afterwards, and each gradient."""
    inputs, memories = zip(*(x.make(call, in_float64, program.device) for x in program.inputs), strict=True)
    results = {f"result {i}": y for i, y in enumerate(function(call.s, call.n, *inputs))}
    tensors = {f"memory of {x.name}": memory for x, memory in zip(program.inputs, memories, strict=True)}
    tensors |= {name: y.detach() for name, y in results.items()}
    facts, owners = dict(tensors), {}
    for name, x in tensors.items():
        if x.numel():
            facts[f"base of {name}"] = owners.setdefault(x.untyped_storage().data_ptr(), name)
    for name, y in results.items():
        facts[f"requires_grad of {name}"] = y.requires_grad
        if y.numel():
            steps = zip(y.shape, y.stride(), strict=True)
            facts[f"strides of {name}"] = [step for size, step in steps if size > 1]
    if roots := [y for y in results.values() if y.requires_grad]:
        generator = torch.Generator().manual_seed(0)
        draws = (torch.randint(-4, 5, y.shape, generator=generator, device="cpu") for y in roots)
        cotangents = [(x / 4).to(y) for x, y in zip(draws, roots, strict=True)]
        trained = {given.name: x for given, x in zip(program.inputs, inputs, strict=True) if given.trained}
        with around_backward():
            gradients = torch.autograd.grad(roots, list(trained.values()), cotangents, materialize_grads=True)
        facts |= {f"gradient of {name}": x for name, x in zip(trained, gradients, strict=True)}
    return facts
