"""The registry of accelerators."""

from __future__ import annotations

import functools

import torch

from torch_disc.runtime.accelerators.base import Accelerator
from torch_disc.runtime.accelerators.cpu import Cpu


@functools.cache
def accelerators() -> dict[str, Accelerator]:
    return {"cpu": Cpu()}


def accelerator_for(device: torch.device) -> Accelerator | None:
    return next((a for a in accelerators().values() if a.device_type == device.type), None)
