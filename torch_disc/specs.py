"""The frozen types that pass between lowering and the runtime."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from torch_disc.errors import ConfigurationError
from torch_disc.kernel_ir.blocking import Blocking
from torch_disc.traits import Defect, Feature, Trait

E = TypeVar("E", bound=enum.StrEnum)

# A result this small is faster to copy than to share.
COPIED_BYTES = 16 * 1024


@dataclass(frozen=True)
class TensorSpec:
    """One input or output of a program: a dense array whose axes lie in memory in `order`."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]  # None: known only at run time
    device: torch.device
    order: tuple[int, ...]  # slowest axis first
    memory: str = "device"

    @property
    def stored_shape(self) -> tuple[int | None, ...]:
        """The row-major shape of the bytes, which is the shape in the module's signature."""
        return tuple(self.shape[axis] for axis in self.order)


@dataclass(frozen=True)
class Check:
    """A condition that eager PyTorch tests at run time, and what it raises when that fails."""

    exception: str  # the name of a built-in exception type
    message: str
    where: str = ""  # the op and the user's line
    asserted: bool = False  # on a GPU, eager asserts it there, and the host does not wait


@dataclass(frozen=True)
class KernelSpec:
    """A generated kernel that a module calls."""

    name: str  # the custom call's target
    kind: str  # those of its stages, as in "Gemm+Depthwise"
    graph: str  # as JSON, which only the generator decodes


@dataclass(frozen=True)
class Program:
    """A verified StableHLO module, and how to call its `main`."""

    stablehlo: str  # text, with source locations
    digest: str  # of the text without source locations
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # The last len(scalars) inputs are 0-d tensors that hold these symbols' values.
    scalars: tuple[str, ...] = ()
    # If there are any, the last output is an int32: 0, or the 1-based number of the first failure.
    checks: tuple[Check, ...] = ()
    # (output, input): that input is updated in place, unless a check fails, and is returned as that output.
    overwrites: tuple[tuple[int, int], ...] = ()
    kernels: tuple[KernelSpec, ...] = ()  # each once, however often the module calls it
    kernel_ops: tuple[str, ...] = ()  # the op, such as "aten.mm", behind each of those calls
    skipping: tuple[str, ...] = ()  # the labels of the nodes whose kernels skip a bucket's padding
    without_kernels: tuple[str, ...] = ()  # the ops that no kernel took, each with the reason
    takes_directory: bool = False  # of prepared weights, as its last tensor
    # The outputs in `overwrites` that need no donation. The module returns a meaningless byte for each.
    written_by_kernels: tuple[int, ...] = ()
    # The small outputs in `overwrites` that the module returns as usual, for the link to copy back.
    copied_back: tuple[int, ...] = ()


@dataclass(frozen=True)
class Target:
    """Everything besides the program that decides which machine code a compiler emits."""

    accelerator: str
    compiler: str
    version: str
    hardware: str  # CPU features, or GPU architecture and driver
    devices: tuple[str, ...]
    threads: int
    flags: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Artifact:
    """A serialized executable, valid for its target alone."""

    binary: bytes
    target: Target


@dataclass(frozen=True)
class Capabilities:
    """What a compiler can do on an accelerator. Placement, lowering and the tests all read it."""

    dtypes: frozenset[torch.dtype]
    unbounded_shapes: bool = False  # one executable takes any size, with no padding
    memory_kinds: frozenset[str] = frozenset({"device"})
    missing: frozenset[Feature] = frozenset()
    traits: frozenset[Trait] = frozenset()
    defects: frozenset[Defect] = frozenset()
    blocking: Blocking | None = None  # for the built-in CPU's generated kernels

    def __post_init__(self) -> None:
        """Members may be given by name."""
        vars(self).update(
            missing=_members(Feature, self.missing),
            traits=_members(Trait, self.traits),
            defects=_members(Defect, self.defects),
        )


def _members(kind: type[E], names: Iterable[str]) -> frozenset[E]:
    known = {member.value: member for member in kind}
    if unknown := sorted(set(names) - known.keys()):
        what = kind.__name__.lower()
        raise ConfigurationError(f"There is no {what} {str(unknown[0])!r}. Choose from: {', '.join(known)}.")
    return frozenset(known[name] for name in names)


# Takes inputs that are dense as their specs say, and gives outputs of their `stored_shape`.
TensorFunction: TypeAlias = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
# The same, with the values of `Program.scalars` apart. It may give the number of a failed check as an int.
BoundFunction: TypeAlias = Callable[[Sequence[torch.Tensor], Sequence[int | float]], list[Any]]


def taking_numbers(function: TensorFunction, program: Program) -> BoundFunction:
    """Makes a tensor of each number, for a function that can remember nothing between calls."""
    specs = program.inputs[len(program.inputs) - len(program.scalars) :]

    def call(tensors: Sequence[torch.Tensor], numbers: Sequence[int | float]) -> list[torch.Tensor]:
        made = (
            torch.full((), x, dtype=s.dtype, device=s.device) for x, s in zip(numbers, specs, strict=True)
        )
        return function([*tensors, *made] if specs else tensors)

    return call


class Executable:
    """A loaded program. Only the call must be written, and `load` may return a bare function instead."""

    returns_resizable = False  # whether every result's storage can grow
    overwrites_inputs = False  # whether a result in `Program.overwrites` comes back as the input itself

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        raise NotImplementedError

    def bind(self, program: Program) -> BoundFunction:
        """A function for calls that follow one another, which may remember what it has prepared for them."""
        return taking_numbers(self, program)

    def rehearse(self, program: Program) -> None:
        """Spare the first call whatever is set up then. It is called in the background."""

    def optimized_text(self) -> str | None:
        """What the compiler made of the module, if it tells."""
        return None

    def temporary_bytes(self) -> int | None:
        return None

    @staticmethod
    def of(loaded: TensorFunction) -> Executable:
        """What a compiler's `load` returned, with the defaults for whatever it lacks."""
        return loaded if isinstance(loaded, Executable) else _Completed(loaded)


class _Completed(Executable):
    def __init__(self, run: TensorFunction) -> None:
        self._run = run
        declared = (name for name in vars(Executable) if not name.startswith("_"))
        vars(self).update({name: getattr(run, name) for name in declared if hasattr(run, name)})

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._run(inputs)
