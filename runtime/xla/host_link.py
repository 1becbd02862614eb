"""Runs XLA's CPU client on torch's own memory."""

from __future__ import annotations

import ctypes
import math
import mmap
import operator
import weakref
from collections.abc import Callable, Sequence

import torch

from torch_disc.counters import count
from torch_disc.runtime import background, dispatch
from torch_disc.runtime.compilers.xla import Link, Run, array_type
from torch_disc.runtime.xla import pjrt
from torch_disc.runtime.xla.alignment import aligned
from torch_disc.specs import Executable, Program, TensorSpec
from torch_disc.torch_private.tensors import empty_strided_cpu, to_dlpack, without_modes

_address = torch.Tensor.data_ptr
_memcpy = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcpy", ctypes.CDLL(None))
)

REMEMBERED_ADDRESSES = 4096  # for each array type
REMEMBERED_LOANS = 64  # for each input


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
        self._seen: set[int] = set()  # a buffer takes kilobytes, so it is kept for an address that recurs

    def __missing__(self, address: int) -> pjrt.Buffer:
        if 0 in self._array.shape:
            place = pjrt.HOST_ALIGNMENT  # never read
        elif address == 0 or address % pjrt.HOST_ALIGNMENT:
            raise _Misaligned
        else:
            place = address
        if len(self._seen) >= REMEMBERED_ADDRESSES:
            self._seen.clear()
            self.clear()
        buffer = self._device.wrap_host_memory(place, self._array)
        if address in self._seen:
            self[address] = buffer
        self._seen.add(address)
        return buffer


class _Loans(dict[int, pjrt.Buffer]):
    """The same for one input that is overwritten. A run uses its buffer up, and returns the next."""

    def __init__(self, device: pjrt.Device, spec: TensorSpec) -> None:
        self._device = device
        self._dtype, self._shape = spec.dtype, array_type(spec).shape
        self._bytes = _bytes(spec)

    def __getitem__(self, address: int) -> pjrt.Buffer:
        if address == 0 or address % pjrt.HOST_ALIGNMENT:
            raise _Misaligned
        if (buffer := self.pop(address, None)) is not None:
            return buffer
        memory = (ctypes.c_char * self._bytes).from_address(address)
        with without_modes():
            capsule = to_dlpack(torch.frombuffer(memory, dtype=self._dtype).view(self._shape))
        return self._device.lend_host_memory(capsule)

    def settle(self, tensor: torch.Tensor, result: pjrt.Buffer) -> torch.Tensor:
        address, written = tensor.data_ptr(), pjrt.address(result)
        if written == address:
            if len(self) >= REMEMBERED_LOANS:
                self.clear()
            self[address] = result
        else:  # sharing is not promised by jaxlib
            count("input_copies")
            ctypes.memmove(address, written, self._bytes)
        return tensor


class HostLink(Link):
    overwrites_inputs = True

    def __init__(self, threads: int, flags: pjrt.Flags) -> None:
        super().__init__(pjrt.cpu_device(threads), flags)
        self._threads = threads
        self._buffers: weakref.WeakValueDictionary[pjrt.ArrayType, _Buffers] = weakref.WeakValueDictionary()

    def compile(self, stablehlo: str) -> bytes:
        if background.in_background():
            # XLA's own threads cannot be given a low priority or be stopped at exit. A process can.
            command, request = pjrt.cpu_compile_request(stablehlo, self.flags, self._threads)
            return background.run_compiler(command, request, pjrt.REJECTED_STATUS)
        return super().compile(stablehlo)

    def rehearse(self, run: Run, program: Program) -> None:
        """XLA builds each library kernel at its first run, in about 3 ms. Unwritten pages take no memory."""
        if program.overwrites:
            return
        arrays = map(array_type, program.inputs)
        with mmap.mmap(-1, max([1, *map(_bytes, program.inputs)]), flags=mmap.MAP_PRIVATE) as zeros:
            start = ctypes.addressof(ctypes.c_char.from_buffer(zeros))
            for result in run([self.device.wrap_host_memory(start, array) for array in arrays]):
                pjrt.address(result)

    def on_tensors(self, run: Run, program: Program) -> Executable:
        arrays = map(array_type, program.inputs)
        tables: list[dict[int, pjrt.Buffer]]
        tables = [self._buffers.setdefault(array, _Buffers(self.device, array)) for array in arrays]
        loans = {i: (j, _Loans(self.device, program.inputs[j])) for i, j in program.overwrites}
        for j, table in loans.values():
            tables[j] = table

        receivers = list(map(_receiver, program.outputs))
        sizes, lent = list(map(_bytes, program.inputs)), {j for _, j in program.overwrites}

        def execute(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            # Dynamo does not guard against inputs that share memory. The write-back takes a copy home.
            if lent and (shared := lent & _overlapping(inputs, sizes)):
                count("input_copies", len(shared))
                inputs = [x.detach().clone() if j in shared else x for j, x in enumerate(inputs)]
            try:
                buffers = list(map(operator.getitem, tables, map(_address, inputs)))
            except _Misaligned:
                inputs = aligned(inputs, pjrt.HOST_ALIGNMENT)
                buffers = list(map(operator.getitem, tables, map(_address, inputs)))
            # Receiving a result waits for it, so `inputs` outlives the run.
            if not loans:
                return list(map(operator.call, receivers, run(buffers)))
            return [
                loan[1].settle(inputs[loan[0]], result) if (loan := loans.get(i)) else receivers[i](result)
                for i, result in enumerate(run(buffers))
            ]

        return execute


def _bytes(spec: TensorSpec) -> int:
    return math.prod(array_type(spec).shape) * spec.dtype.itemsize


def _overlapping(tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> set[int]:
    """The positions of the dense tensors that share a byte with another."""
    found: set[int] = set()
    reach = farthest = 0
    for start, size, position in sorted(zip(map(_address, tensors), sizes, range(len(sizes)), strict=True)):
        if size and start < reach:
            found.update((position, farthest))
        if start + size > reach:
            reach, farthest = start + size, position
    return found


def _receiver(spec: TensorSpec) -> Callable[[pjrt.Buffer], torch.Tensor]:
    """A small result is copied, which is faster than sharing it, and leaves it resizable."""
    shape, dtype = array_type(spec).shape, spec.dtype
    size, strides = _bytes(spec), dispatch.dense_strides(shape, range(len(shape)))
    if size > dispatch.RESIZABLE_BYTES or spec.memory != "device":
        return _sharer(shape, strides, dtype, size)

    def copy(buffer: pjrt.Buffer) -> torch.Tensor:
        result = empty_strided_cpu(shape, strides, dtype)
        _memcpy(result.data_ptr(), pjrt.address(buffer), size)
        return result

    return copy


def _sharer(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, size: int
) -> Callable[[pjrt.Buffer], torch.Tensor]:
    """Not by DLPack, whose deleter only queues the buffer for jaxlib to free at some later call."""
    if not size:
        return lambda buffer: empty_strided_cpu(shape, strides, dtype)
    memory_at = (ctypes.c_char * size).from_address

    def share(buffer: pjrt.Buffer) -> torch.Tensor:
        memory = memory_at(pjrt.address(buffer))
        vars(memory)["owner"] = buffer
        return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, strides)

    return share
