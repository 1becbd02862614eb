"""What the figures were measured on."""

from __future__ import annotations

import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench import measure


def describe(device: str) -> dict[str, Any]:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = (
        f"{processor[1] if processor else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    )
    return {
        "hardware": hardware if device == "cpu" else torch.cuda.get_device_name(device),
        "threads": torch.get_num_threads(),
        "matmul_gflops": measure.matmul_peak(device) / 1e9,
        "versions": {
            name: metadata.version(name) for name in ("torch", "jaxlib", "transformers", "onnxruntime")
        },
    }
