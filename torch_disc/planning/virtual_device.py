"""A place for a value or an op, any part of which may be left open."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_disc.errors import ConfigurationError, PlacementError
from torch_disc.runtime.accelerators import Accelerator
from torch_disc.runtime.memory import MemoryKind

ATEN = "aten"  # the compiler that is none: PyTorch's own kernels

_interned: dict[tuple[Any, ...], VirtualDevice] = {}


@dataclass(frozen=True, eq=False, init=False)
class VirtualDevice:
    """None leaves a field open. Equal virtual devices are one object."""

    accelerator: str | None
    index: int | None
    compiler: str | None
    memory: MemoryKind | None

    def __new__(
        cls,
        accelerator: Accelerator | str | None = None,
        index: int | None = None,
        compiler: str | None = None,
        memory: MemoryKind | str | None = None,
    ) -> VirtualDevice:
        fields = _validated(accelerator, index, compiler, memory)
        made = object.__new__(cls)
        vars(made).update(fields)
        return _interned.setdefault(tuple(fields.values()), made)

    def __reduce__(self) -> tuple[Any, ...]:
        return VirtualDevice, (self.accelerator, self.index, self.compiler, self.memory)

    @property
    def known(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        return ", ".join(_assignment(*item) for item in self.known.items()) or "unconstrained"


def _validated(accelerator: Any, index: Any, compiler: Any, memory: Any) -> dict[str, Any]:
    kinds = [kind.value for kind in MemoryKind]
    name = accelerator.name if isinstance(accelerator, Accelerator) else accelerator
    if isinstance(name, MemoryKind) or name in kinds:
        raise ConfigurationError(f"{name!r} is a memory kind, not an accelerator. Pass it as memory=.")
    if not isinstance(name, str | None):
        raise ConfigurationError(f"The accelerator is {name!r}. Give its name, such as 'cuda'.")
    if index is not None and (type(index) is not int or index < 0):
        raise ConfigurationError(f"The index is {index!r}. Give an integer from 0.")
    if not isinstance(compiler, str | None):
        raise ConfigurationError(f"The compiler is {compiler!r}. Give its name: 'xla', 'iree' or 'aten'.")
    if not isinstance(memory, MemoryKind | None) and memory not in kinds:
        raise ConfigurationError(f"{memory!r} is no memory kind. The kinds are: {', '.join(kinds)}.")
    kind = None if memory is None else MemoryKind(memory)
    return {"accelerator": name, "index": index, "compiler": compiler, "memory": kind}


def _assignment(name: str, value: Any) -> str:
    return f"{name}={value.value if isinstance(value, MemoryKind) else value!r}"


UNCONSTRAINED = VirtualDevice()


@dataclass(frozen=True, eq=False)
class Constraint:
    """A virtual device, and the user's line that asked for each of its known fields."""

    device: VirtualDevice = UNCONSTRAINED
    origins: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, where: str, device: VirtualDevice) -> Constraint:
        return cls(device, dict.fromkeys(device.known, where))

    def without(self, names: Iterable[str]) -> Constraint:
        kept = self.origins.keys() - names
        if len(kept) == len(self.origins):
            return self
        device = VirtualDevice(**{name: getattr(self.device, name) for name in kept})
        return Constraint(device, {name: self.origins[name] for name in kept})

    def demand(self, name: str) -> str:
        return f"{_assignment(name, getattr(self.device, name))} at {self.origins[name]}"


NO_CONSTRAINT = Constraint()


def join(constraints: Iterable[Constraint], subject: str) -> Constraint:
    """What satisfies them all, field by field. `subject` names what they constrain."""
    owners: dict[str, Constraint] = {}
    for constraint in constraints:
        for name, value in constraint.device.known.items():
            first = owners.setdefault(name, constraint)
            if getattr(first.device, name) != value:
                raise PlacementError(
                    f"Two annotations disagree about {subject}:\n"
                    f"  {first.demand(name)}\n  {constraint.demand(name)}\n"
                    "Change one of them. If two values share this op, annotate its result too."
                )
    if not owners:
        return NO_CONSTRAINT
    device = VirtualDevice(**{name: getattr(owner.device, name) for name, owner in owners.items()})
    return Constraint(device, {name: owner.origins[name] for name, owner in owners.items()})
