"""The host's processor."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from torch_disc.runtime.accelerators.base import STANDARD_DTYPES, Accelerator
from torch_disc.runtime.compilers import Compiler
from torch_disc.runtime.kernels import availability
from torch_disc.runtime.kernels.processors import host_processor, instruction_sets
from torch_disc.specs import Capabilities
from torch_disc.system.current import system
from torch_disc.torch_private.devices import cpu_settings
from torch_disc.traits import Defect, Feature, Trait

if TYPE_CHECKING:
    from torch_disc.runtime.compilers.xla import Link

_HOST = host_processor()

XLA_FLAGS: dict[str, bool | int | str] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_ftz": False,
    # The default starts every operation as early as it can, and so holds all their results at once.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Keeps barriers through fusion, so that rules can say what is stored.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # The default less YNNPACK's reductions, which lose NaN, miscount long rows and crash at rank 7.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
}
XLA_TRAITS = frozenset(
    {
        Trait.CHEAP_LOOPS,
        Trait.ROW_MAJOR_KERNELS,
        Trait.DUPLICATES_PRODUCERS,
        Trait.DEFERS_RESULTS,
        Trait.FUSES_SHORT_REDUCTIONS,
        Trait.BFLOAT16_DOT,
        Trait.SCALAR_KERNELS,
        Trait.SLOW_THIN_PRODUCTS,
        Trait.SCALAR_TRIGONOMETRY,
        Trait.WIDENS_BFLOAT16,
        Trait.CONVOLUTION_BY_PRODUCTS,
        Trait.WINOGRAD,
        *([Trait.GENERATED_KERNELS] if host_processor() else []),
        Trait.SLOW_SORT,
        *([Trait.X86_CASTS] if system.machine == "x86_64" else []),
    }
)

ROUNDING_TRAITS = (Trait.BFLOAT16_MATMUL, Trait.BFLOAT16_CONVOLUTION)

XLA_DEFECTS = frozenset({Defect.UPDATES_WHILE_READING})

IREE_FLAGS = {
    "iree-hal-target-device": "local",
    "iree-hal-local-target-device-backends": "llvm-cpu",
    "iree-llvmcpu-target-cpu": "host",
    "iree-llvmcpu-enable-ukernels": "all",
    "iree-opt-data-tiling": "true",
}
IREE_CAPABILITIES = Capabilities(
    # IREE's code is linked against a float32 math library only.
    STANDARD_DTYPES - {torch.float64, torch.complex64, torch.complex128},
    unbounded_shapes=True,
    missing=frozenset(
        {Feature.FFT, Feature.CHOLESKY, Feature.TRIANGULAR_SOLVE}  # their ops fall back
        | {
            Feature.BARRIER,
            Feature.DYNAMIC_GATHER,
            Feature.INDEX_BOUNDS,
            Feature.FULL_RANGE_MATH,
        }  # lowering.hlo works around these
    ),
    traits=frozenset({Trait.MATRIX_DOTS}),
)

_callers_threads: contextvars.ContextVar[int] = contextvars.ContextVar("threads")


@contextlib.contextmanager
def compiling_for(threads: int) -> Iterator[None]:
    """For a thread that builds another's code. Each thread has a count of its own in OpenMP."""
    token = _callers_threads.set(threads)
    try:
        yield
    finally:
        _callers_threads.reset(token)


class Cpu(Accelerator):
    name = "cpu"
    device_type = "cpu"
    compilers = {  # noqa: RUF012
        "xla": Capabilities(
            STANDARD_DTYPES,
            memory_kinds=frozenset({"device", "pinned_host"}),
            traits=XLA_TRAITS,
            defects=XLA_DEFECTS,
            blocking=_HOST.blocking if _HOST else None,
        ),
        "iree": IREE_CAPABILITIES,
    }

    def device(self, index: int | None = None) -> torch.device:
        return torch.device("cpu")

    def has_live_traits(self) -> bool:
        """Only on a matrix unit does rounding to bfloat16 gain anything."""
        is_overridden = getattr(self.live_traits, "__func__", None) is not Cpu.live_traits
        return is_overridden or self._has_matrix_unit()

    def live_traits(self) -> frozenset[Trait]:
        allowed = cpu_settings() if self._has_matrix_unit() else ()
        return frozenset(itertools.compress(ROUNDING_TRAITS, allowed))

    def _has_matrix_unit(self) -> bool:
        return any(each.blocking and each.blocking.has_matrix_unit for each in self.compilers.values())

    def threads(self) -> int:
        return _callers_threads.get(None) or torch.get_num_threads()

    def fingerprint(self, device: torch.device) -> str:
        return f"{system.name} {system.machine} {' '.join(sorted(instruction_sets()))}"

    def create_compiler(self, name: str, device: torch.device) -> Compiler:
        if name == "iree":
            from torch_disc.runtime.compilers.iree import IreeCompiler

            return IreeCompiler(self, device, IREE_FLAGS)
        from torch_disc.runtime.compilers.with_kernels import KernelCompiler

        compiler, processor = super().create_compiler(name, device), host_processor()
        return KernelCompiler(compiler, processor) if processor else compiler

    def link(self, device: torch.device) -> Link:
        from torch_disc.runtime.xla.host_link import HostLink

        return HostLink(self.threads(), XLA_FLAGS)


def usable_capabilities(
    accelerator: Accelerator, compiler: str, cache_dir: str | os.PathLike[str] | None = None
) -> Capabilities:
    """What it declares, less generated kernels where they do not work. That is worth one warning."""
    declared = accelerator.capabilities(compiler)
    if isinstance(accelerator, Cpu) and compiler == "xla" and not availability.check(cache_dir):
        return dataclasses.replace(declared, traits=declared.traits - {Trait.GENERATED_KERNELS})
    return declared
