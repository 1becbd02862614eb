"""The registry of accelerators: the built-in ones, then those of other packages."""

from __future__ import annotations

import functools
import importlib.metadata
import threading
import warnings
from collections.abc import Iterator

import torch

from torch_disc.errors import ConfigurationError, DiscWarning
from torch_disc.runtime.accelerators.base import Accelerator
from torch_disc.runtime.accelerators.cpu import Cpu
from torch_disc.runtime.accelerators.cuda import Cuda

ENTRY_POINT_GROUP = "torch_disc.accelerators"

_BUILT_IN = (Cpu(), Cuda())
_lock = threading.RLock()


def accelerators() -> dict[str, Accelerator]:
    return {accelerator.name: accelerator for accelerator in _each()}


def get_accelerator(name: str) -> Accelerator:
    """Return the accelerator of that name, such as "cpu"."""
    for accelerator in _each():
        if accelerator.name == name:
            return accelerator
    raise ConfigurationError(
        f"Unknown accelerator {name!r}. The accelerators are: {', '.join(accelerators())}."
    )


def accelerator_for(device: torch.device) -> Accelerator | None:
    """The one that serves a device's tensors unless an annotation names another."""
    return next((accelerator for accelerator in _each() if accelerator.device_type == device.type), None)


def _each() -> Iterator[Accelerator]:
    """Other packages are imported only if no built-in accelerator will do."""
    yield from _BUILT_IN
    with _lock:
        installed = _installed()
    yield from installed


@functools.cache
def _installed() -> tuple[Accelerator, ...]:
    found: list[Accelerator] = []
    for entry in sorted(importlib.metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        try:
            accelerator = _load(entry)
            if any(other.name == accelerator.name for other in (*_BUILT_IN, *found)):
                raise ValueError(f"the name {accelerator.name!r} is taken")
        except Exception as error:
            message = f"Ignoring the accelerator {entry.name!r} ({entry.value}): {error!r}"
            warnings.warn(message, DiscWarning, stacklevel=1)
        else:
            found.append(accelerator)
    return tuple(found)


def _load(entry: importlib.metadata.EntryPoint) -> Accelerator:
    target = entry.load()
    accelerator = target() if callable(target) else target
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"expected a torch_disc.Accelerator, found {accelerator!r}")
    return accelerator
