"""The shim between torch's tensors, in any layout, and an executable's dense arrays."""

from __future__ import annotations

import builtins
import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from torch_disc.counters import count, totals
from torch_disc.errors import DiscError
from torch_disc.specs import Executable, Program, TensorSpec
from torch_disc.traits import Trait

# A compiler's buffer cannot be resized. Results this small are cheap to copy into one that can.
RESIZABLE_BYTES = 16 * 1024


class Layout(NamedTuple):
    """How eager PyTorch would lay out a result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


def padded_buffer(spec: TensorSpec, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(shape, dtype=spec.dtype, device=spec.device)


class Launcher:
    """Calls one executable.

    `guarded` lists the inputs that are known to match their specs, as Dynamo's guards show for
    weights. The others are inspected on every call, and copied or padded if they must be.
    """

    def __init__(self, program: Program, executable: Executable, guarded: Collection[int] = ()) -> None:
        self.program = program
        self.executable = executable
        tensor_count = len(program.inputs) - len(program.scalars)
        self._adapters = [
            (i, _adapter(spec)) for i, spec in enumerate(program.inputs[:tensor_count]) if i not in guarded
        ]
        self._scalar_specs = program.inputs[tensor_count:]
        self._output_specs = program.outputs[: -1 if program.checks else None]
        self._clones = not getattr(executable, "returns_resizable", False)
        self._restorers: tuple[object, list[Callable[[torch.Tensor], torch.Tensor]]] = (None, [])

    def __call__(
        self,
        tensors: Sequence[torch.Tensor],
        scalars: Sequence[int | float],
        layouts: Sequence[Layout],
        shapes: Sequence[tuple[int, ...]] | None = None,
    ) -> list[torch.Tensor]:
        """`shapes` are the true shapes of the inputs, which a padded program's specs do not tell."""
        inputs = list(tensors)
        for i, adapt in self._adapters:
            inputs[i] = adapt(inputs[i], shapes and shapes[i])
        if scalars:
            specs = self._scalar_specs
            inputs += [
                torch.full((), x, dtype=s.dtype, device=s.device) for x, s in zip(scalars, specs, strict=True)
            ]

        outputs = self.executable(inputs)
        totals.executions += 1
        if self.program.checks and (failure := int(outputs.pop())):
            check = self.program.checks[failure - 1]
            raise _exception_type(check.exception)(f"{check.message} ({check.where})")

        known, restorers = self._restorers
        if known is not layouts:
            self._restorers = (layouts, restorers := self._make_restorers(layouts))
        return list(map(operator.call, restorers, outputs))

    def is_transparent(self, layouts: Sequence[Layout]) -> bool:
        """Whether a call is no more than a call of the executable."""
        has_work = self._adapters or self._scalar_specs or self.program.checks
        return not has_work and all(restore is _unchanged for restore in self._make_restorers(layouts))

    def _make_restorers(self, layouts: Sequence[Layout]) -> list[Callable[[torch.Tensor], torch.Tensor]]:
        pairs = zip(self._output_specs, layouts, strict=True)
        restorers = [_restorer(spec, layout, self._clones) for spec, layout in pairs]
        if getattr(self.executable, Trait.OVERWRITES_INPUTS, False):
            for i, _ in self.program.overwrites:
                restorers[i] = _unchanged
        return restorers


def _exception_type(name: str) -> type[Exception]:
    found = getattr(builtins, name, None) or getattr(torch.linalg, name.lstrip("_"), None)
    return found if isinstance(found, type) and issubclass(found, Exception) else RuntimeError


def _stored_sizes(spec: TensorSpec, true_shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(true if size is None else size for size, true in zip(spec.shape, true_shape, strict=True))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def _same_addresses(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, first, second, strict=True))


def _adapter(spec: TensorSpec) -> Callable[[torch.Tensor, Any], torch.Tensor]:
    """Makes a tensor's bytes the array that `spec` describes. The executable would misread any other."""
    fixed = None not in spec.shape
    fixed_strides = dense_strides(_stored_sizes(spec, spec.order), spec.order) if fixed else None

    def adapt(tensor: torch.Tensor, true_shape: tuple[int, ...] | None) -> torch.Tensor:
        shape = tensor.shape
        expected = true_shape or (spec.shape if fixed else _stored_sizes(spec, shape))
        if shape != expected or tensor.dtype != spec.dtype:
            raise DiscError(
                f"Compiled code expected a {spec.dtype} tensor of shape {list(expected)}, and got a "
                f"{tensor.dtype} one of shape {list(shape)}. If a custom op made it, its fake "
                "implementation is wrong."
            )
        stored: Any = spec.shape if fixed else _stored_sizes(spec, shape)
        strides = fixed_strides or dense_strides(stored, spec.order)
        plain = shape == stored and tensor.device == spec.device and not (tensor.is_neg() or tensor.is_conj())
        if plain and (tensor.stride() == strides or _same_addresses(shape, tensor.stride(), strides)):
            return tensor
        count("input_copies")
        buffer = padded_buffer(spec, [math.prod(stored)])
        buffer.as_strided_(shape, strides).copy_(tensor.detach())
        return buffer.as_strided_(stored, strides)

    return adapt


def _unchanged(array: torch.Tensor) -> torch.Tensor:
    return array


@functools.lru_cache(maxsize=1024)
def _restorer(spec: TensorSpec, layout: Layout, clones: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Turns an array as the executable stores it into the tensor that eager would return."""
    shape, strides, offset = layout
    stored = _stored_sizes(spec, shape)
    stored_strides = dense_strides(stored, spec.order)
    small = math.prod(shape) * spec.dtype.itemsize <= RESIZABLE_BYTES and spec.memory == "device"
    small &= clones or stored != shape  # a link goes by the padded size
    unchanged = (stored, stored_strides, offset) == layout and list(spec.order) == sorted(spec.order)
    if unchanged:
        return torch.Tensor.clone if small else _unchanged
    if not small and not offset and _same_addresses(shape, stored_strides, strides):
        # Set in place: a view would be tracked by autograd, and forbid later in-place ops.
        return lambda array: array.as_strided_(shape, strides)

    length = offset + (
        0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    )
    distinct = [size if step else min(size, 1) for size, step in zip(shape, strides, strict=True)]

    def copy(array: torch.Tensor) -> torch.Tensor:
        result = array.new_empty(length).as_strided_(distinct, strides, offset)
        return result.copy_(array.as_strided_(distinct, stored_strides)).as_strided_(shape, strides, offset)

    return copy
