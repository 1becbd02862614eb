"""NVIDIA GPUs, through JAX's PJRT plugin."""

from __future__ import annotations

import ctypes
import importlib.metadata
from typing import TYPE_CHECKING, Any

import torch

from torch_disc.errors import CompileError
from torch_disc.runtime.accelerators.base import STANDARD_DTYPES, Accelerator
from torch_disc.specs import Capabilities
from torch_disc.torch_private.devices import cuda_settings
from torch_disc.traits import Trait

if TYPE_CHECKING:
    from torch_disc.runtime.compilers.xla import Link

XLA_FLAGS: dict[str, bool | int | str] = {
    # What goes into CUDA graphs. By default each convolution is launched apart, and splits the graph.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONVOLUTION,DYNAMIC_SLICE_FUSION"
    ),
    "xla_gpu_graph_min_graph_size": 2,
}
DETERMINISTIC_FLAGS = {
    "xla_gpu_deterministic_ops": True,
    # Without this, a scatter becomes a loop with one kernel for each index.
    "xla_gpu_enable_scatter_determinism_expander": True,
}
XLA_TRAITS = frozenset(
    {
        Trait.HALF_PRODUCTS,
        Trait.LARGE_ATTENTION_BLOCKS,
        Trait.FUSED_ATTENTION_KERNELS,
        Trait.OVERWRITES_INPUTS,
        Trait.DEVICE_ASSERTS,
    }
)


class Cuda(Accelerator):
    name = "cuda"
    device_type = "cuda"
    compilers = {  # noqa: RUF012
        "xla": Capabilities(
            STANDARD_DTYPES, memory_kinds=frozenset({"device", "pinned_host"}), traits=XLA_TRAITS
        )
    }
    _client: Any = None  # one for all the GPUs

    def device_count(self) -> int:
        return torch.cuda.device_count()

    def device(self, index: int | None = None) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device() if index is None else index)

    def live_traits(self) -> frozenset[Trait]:
        tf32_matmul, tf32_convolution, deterministic = cuda_settings()
        settings = {
            Trait.TF32_MATMUL: tf32_matmul,
            Trait.TF32_CONVOLUTION: tf32_convolution,
            Trait.DETERMINISTIC: deterministic,
        }
        return frozenset(filter(settings.get, settings))

    def flags(self) -> dict[str, bool | int | str]:
        return {**XLA_FLAGS, **(DETERMINISTIC_FLAGS if Trait.DETERMINISTIC in self.live_traits() else {})}

    def fingerprint(self, device: torch.device) -> str:
        gpu = torch.cuda.get_device_properties(device)
        return (
            f"{gpu.name} sm_{gpu.major}{gpu.minor} x{gpu.multi_processor_count} "
            f"driver {_driver_version()} {_plugin()}"
        )

    def link(self, device: torch.device) -> Link:
        from torch_disc.runtime.xla import pjrt
        from torch_disc.runtime.xla.cuda_link import CudaLink, client_options

        plugin = _plugin()
        with torch.cuda.device(device):  # starting the client makes each of its GPUs current in turn
            try:
                if self._client is None:
                    self._client = pjrt.jax_plugin_client("cuda", client_options(device.index))
            except pjrt.Error as error:
                raise CompileError(
                    f"JAX's CUDA plugin ({plugin}) did not start: {error}\n"
                    f"To reinstall it, run: {install_command()}"
                ) from error
            return CudaLink(self._client, device.index, self.flags())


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
