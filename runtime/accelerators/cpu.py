"""The host's processor."""

from __future__ import annotations

import functools
import platform
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from torch_disc.runtime.accelerators.base import STANDARD_DTYPES, Accelerator
from torch_disc.specs import Capabilities

if TYPE_CHECKING:
    from torch_disc.runtime.compilers.xla import Link

XLA_FLAGS: dict[str, bool | int | str] = {}


class Cpu(Accelerator):
    name = "cpu"
    device_type = "cpu"
    compilers = {"xla": Capabilities(STANDARD_DTYPES)}  # noqa: RUF012

    def threads(self) -> int:
        return torch.get_num_threads()

    def fingerprint(self, device: torch.device) -> str:
        return f"{platform.machine()} {_instruction_sets()}"

    def link(self, device: torch.device) -> Link:
        from torch_disc.runtime.host_link import HostLink

        return HostLink(self.threads(), XLA_FLAGS)


@functools.cache
def _instruction_sets() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        with cpuinfo.open() as lines:
            for line in lines:
                label, _, features = line.partition(":")
                if label.strip() in ("flags", "Features"):
                    return " ".join(sorted(features.split()))
    return f"{platform.processor()} {torch.backends.cpu.get_cpu_capability()}"
