"""NVIDIA GPUs, through JAX's PJRT plugin."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
from typing import TYPE_CHECKING

import torch

from torch_disc.errors import CompileError, DiscError
from torch_disc.runtime.accelerators.base import STANDARD_DTYPES, Accelerator
from torch_disc.specs import Capabilities
from torch_disc.traits import Trait

if TYPE_CHECKING:
    from torch_disc.runtime.compilers.xla import Link

ALIGNMENT = 16  # what XLA's kernels assume of an input
LEGACY_DEFAULT_STREAM = 1  # DLPack's number for the stream that torch calls 0

XLA_FLAGS: dict[str, bool | int | str] = {}
XLA_TRAITS = frozenset({Trait.HALF_PRODUCTS, Trait.LARGE_ATTENTION_BLOCKS, Trait.FUSED_ATTENTION_KERNELS})


class Cuda(Accelerator):
    name = "cuda"
    device_type = "cuda"
    compilers = {  # noqa: RUF012
        "xla": Capabilities(
            STANDARD_DTYPES, memory_kinds=frozenset({"device", "pinned_host"}), traits=XLA_TRAITS
        )
    }

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def device(self, index: int | None = None) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)

    def live_traits(self) -> frozenset[Trait]:
        # These also reflect the older allow_tf32 flags, which raise if the user has set the newer ones.
        settings = {
            Trait.TF32_MATMUL: torch.backends.cuda.matmul.fp32_precision,
            Trait.TF32_CONVOLUTION: torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        }
        return frozenset(trait for trait, precision in settings.items() if precision == "tf32")

    def fingerprint(self, device: torch.device) -> str:
        gpu = torch.cuda.get_device_properties(device)
        return (
            f"{gpu.name} sm_{gpu.major}{gpu.minor} x{gpu.multi_processor_count} "
            f"driver {_driver_version()} {_plugin()}"
        )

    def link(self, device: torch.device) -> Link:
        from torch_disc.runtime.xla import pjrt
        from torch_disc.runtime.xla.device_link import DlpackLink

        plugin = _plugin()
        try:
            client = pjrt.jax_plugin_client("cuda", client_options(device.index))
        except pjrt.Error as error:
            raise CompileError(
                f"JAX's CUDA plugin ({plugin}) did not start: {error}\n"
                f"To reinstall it, run: {install_command()}"
            ) from error
        return DlpackLink(pjrt.Device(client), XLA_FLAGS, ALIGNMENT, CudaStreams(device))


class CudaStreams:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._external = functools.cache(functools.partial(torch.cuda.ExternalStream, device=device))

    def signal(self, handle: int) -> int:
        if torch.cuda.is_current_stream_capturing():
            raise DiscError(
                "Compiled code runs on XLA's stream, so torch.cuda.graph cannot capture it. "
                "Call it outside the capture: XLA makes CUDA graphs of its own."
            )
        current = torch.cuda.current_stream(self._device)
        self._external(handle).wait_stream(current)
        return current.cuda_stream or LEGACY_DEFAULT_STREAM

    def synchronize(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()


def client_options(index: int) -> dict[str, object]:
    """By default the client opens every GPU, and takes three quarters of each from torch."""
    return {"platform_name": "cuda", "preallocate": False, "visible_devices": [index]}


def install_command() -> str:
    """For the plugin that matches both torch's CUDA libraries and the installed jaxlib."""
    major = (torch.version.cuda or "13").partition(".")[0]
    return f'pip install "jax[cuda{major}]=={importlib.metadata.version("jaxlib")}"'


def _plugin() -> str:
    for entry in importlib.metadata.entry_points(group="jax_plugins"):
        if "cuda" in entry.name and entry.dist:
            return f"{entry.dist.name} {entry.dist.version}"
    raise CompileError(f"JAX's CUDA plugin is not installed. Run: {install_command()}")


def _driver_version() -> int:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value
