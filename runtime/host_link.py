"""Runs XLA's CPU client on torch's own memory."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence

import torch

from torch_disc.runtime import background, pjrt
from torch_disc.runtime.alignment import aligned
from torch_disc.runtime.compilers.xla import Link, Run, array_type
from torch_disc.specs import Executable, Program

_address = torch.Tensor.data_ptr
_from_dlpack = torch._C._from_dlpack  # the public one spends microseconds on other kinds of argument

REMEMBERED_ADDRESSES = 4096  # for each array type


class _Misaligned(Exception):
    pass


class _Buffers(dict[int, pjrt.Buffer]):
    """Buffers of one type, by address.

    A buffer owns nothing and is used only for a tensor that lies at its address now. So it cannot
    be stale or keep a weight alive, and a call pays one look-up for an input instead of an import.
    """

    def __init__(self, device: pjrt.Device, array: pjrt.ArrayType) -> None:
        self._device = device
        self._array = array

    def __missing__(self, address: int) -> pjrt.Buffer:
        if 0 in self._array.shape:
            place = pjrt.HOST_ALIGNMENT  # never read
        elif address == 0 or address % pjrt.HOST_ALIGNMENT:
            raise _Misaligned
        else:
            place = address
        if len(self) >= REMEMBERED_ADDRESSES:
            self.clear()
        buffer = self[address] = self._device.wrap_host_memory(place, self._array)
        return buffer


class HostLink(Link):
    def __init__(self, threads: int, flags: pjrt.Flags) -> None:
        super().__init__(pjrt.cpu_device(threads), flags)
        self._threads = threads
        self._buffers: weakref.WeakValueDictionary[pjrt.ArrayType, _Buffers] = weakref.WeakValueDictionary()

    def compile(self, stablehlo: str) -> bytes:
        if background.in_background():
            # XLA's own threads cannot be given a low priority or be stopped at exit. A process can.
            return background.run_compiler(*pjrt.cpu_compile_request(stablehlo, self.flags, self._threads))
        return super().compile(stablehlo)

    def on_tensors(self, run: Run, program: Program) -> Executable:
        arrays = map(array_type, program.inputs)
        tables = [self._buffers.setdefault(array, _Buffers(self.device, array)) for array in arrays]

        def execute(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            try:
                buffers = list(map(operator.getitem, tables, map(_address, inputs)))
            except _Misaligned:
                inputs = aligned(inputs, pjrt.HOST_ALIGNMENT)
                buffers = list(map(operator.getitem, tables, map(_address, inputs)))
            # Exporting a result waits for it, so `inputs` outlives the run.
            return list(map(_from_dlpack, map(pjrt.to_dlpack, run(buffers))))

        return execute
