"""Runs a PJRT device on the tensors of a torch device other than the host's."""

from __future__ import annotations

import logging
import math
import operator
import weakref
from collections.abc import Hashable, Sequence
from typing import Protocol

import numpy as np
import torch

from torch_disc.counters import count
from torch_disc.runtime.compilers.xla import Link, Run, array_type
from torch_disc.runtime.dispatch import dense_strides
from torch_disc.runtime.xla import pjrt
from torch_disc.runtime.xla.destinations import with_destinations
from torch_disc.runtime.xla.dlpack import Lender
from torch_disc.specs import Executable, Program, TensorSpec
from torch_disc.torch_private.tensors import storage_at

log = logging.getLogger(__name__)

_address = torch.Tensor.data_ptr

REMEMBERED_ADDRESSES = 4096  # for each array type


class Streams(Protocol):
    """torch's streams on one device. A handle is a stream as DLPack numbers it."""

    def signal(self, handle: int) -> int:
        """Have another stream wait for what is queued on torch's current one, and return that one."""

    def synchronize(self) -> None:
        """Have the host wait for the current stream."""


class _Misaligned(Exception):
    pass


class _Buffers(dict[int, pjrt.Buffer]):
    """Buffers of one type, by address. Each owns nothing, and is used only for a tensor that lies there."""

    def __init__(self, device: pjrt.Device, spec: TensorSpec, alignment: int) -> None:
        self._device, self._alignment = device, alignment
        self._lender = Lender(spec.dtype, array_type(spec).shape, spec.device)
        self._is_empty = 0 in spec.shape

    def new(self, address: int, ready: int | None = None) -> pjrt.Buffer:
        if self._is_empty:
            address = self._alignment  # never read
        elif address % self._alignment:
            raise _Misaligned
        return self._lender.lend(address, self._device.from_dlpack, ready)

    def keep(self, address: int, buffer: pjrt.Buffer) -> None:
        if len(self) >= REMEMBERED_ADDRESSES:
            self.clear()
        self[address] = buffer

    def __missing__(self, address: int) -> pjrt.Buffer:
        self.keep(address, buffer := self.new(address))
        return buffer

    def take(self, address: int) -> pjrt.Buffer:
        buffer = self.pop(address, None)
        return self.new(address) if buffer is None else buffer


class DlpackLink(Link):
    """Reads torch's memory and writes into it. The host waits for neither side.

    torch allocates each result, and that memory is donated to the executable as an extra argument. The
    executable waits for torch's current stream, and that stream for the executable. So a call is ordered
    like any kernel on that stream, which is all that torch's allocator asks.
    """

    convention = "donated results"

    def __init__(self, device: pjrt.Device, flags: pjrt.Flags, alignment: int, streams: Streams) -> None:
        super().__init__(device, flags)
        self.alignment, self.streams = alignment, streams
        self._tables: weakref.WeakValueDictionary[Hashable, _Buffers] = weakref.WeakValueDictionary()

    def module(self, program: Program) -> str:
        return with_destinations(program.stablehlo, _written_in_place(program))

    def buffers(self, spec: TensorSpec, role: str) -> _Buffers:
        """A donated buffer is used up, so inputs and results have tables of their own."""
        return self._tables.setdefault((array_type(spec), role), _Buffers(self.device, spec, self.alignment))

    def on_tensors(self, run: Run, program: Program) -> Executable:
        return _Call(self, run, program)


def _written_in_place(program: Program) -> list[int]:
    return [i for i, spec in enumerate(program.outputs) if spec.memory == "device" and 0 not in spec.shape]


class _Call:
    def __init__(self, link: DlpackLink, run: Run, program: Program) -> None:
        self._link, self._run = link, run
        self._ready = link.device.ready_stream()
        self._sources = [link.buffers(spec, "input") for spec in program.inputs]
        self._outputs = [(array_type(spec).shape, spec.dtype, spec.device) for spec in program.outputs]
        self._written = [(i, link.buffers(program.outputs[i], "result")) for i in _written_in_place(program)]
        self._pinned = [
            (i, s) for i, s in enumerate(program.outputs) if s.memory != "device" and 0 not in s.shape
        ]
        self._is_proven = False  # whether the client has been seen to write where it was asked to

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        try:
            buffers = list(map(operator.getitem, self._sources, map(_address, inputs)))
        except _Misaligned:
            inputs = list(map(self._aligned, inputs))
            buffers = list(map(operator.getitem, self._sources, map(_address, inputs)))
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in self._outputs]
        if self._written:
            results = self._write(buffers, outputs)
        else:
            self._link.streams.synchronize()
            results = self._run(buffers)
        for i, spec in self._pinned:
            outputs[i] = _at_address(results[i], spec)
        return outputs

    def _aligned(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.data_ptr() % self._link.alignment == 0:
            return tensor
        count("input_copies")
        return tensor.detach().clone()

    def _write(self, buffers: list[pjrt.Buffer], outputs: list[torch.Tensor]) -> list[pjrt.Buffer]:
        # Only a new buffer can wait for a stream, and one is enough to hold back the whole executable.
        (first, table), *others = self._written
        stream = self._link.streams.signal(self._ready)
        buffers.append(table.new(_address(outputs[first]), self._ready))
        buffers += [table.take(_address(outputs[i])) for i, table in others]
        results = self._run(buffers)
        pjrt.to_dlpack(results[first], stream)  # for the wait that it queues
        if self._is_proven or self._prove(results, outputs, stream):
            for i, table in others:
                table.keep(_address(outputs[i]), results[i])
        return results

    def _prove(self, results: list[pjrt.Buffer], outputs: list[torch.Tensor], stream: int) -> bool:
        """PJRT lets a client decline a donation. Its own memory is then copied, before it can reuse that."""
        declined = [i for i, _ in self._written if pjrt.address(results[i]) != _address(outputs[i])]
        if declined:
            log.debug("Copying %d results that the client wrote to its own memory", len(declined))
            for i in declined:
                outputs[i].copy_(torch.from_dlpack(pjrt.to_dlpack(results[i], stream)))
            self._link.streams.synchronize()
        self._is_proven = not declined
        return self._is_proven


def _at_address(buffer: pjrt.Buffer, spec: TensorSpec) -> torch.Tensor:
    """Pinned host memory has an address on the device too, so the tensor keeps eager's device."""
    array = array_type(spec)
    length = math.prod(array.shape) * spec.dtype.itemsize
    storage = storage_at(pjrt.address(buffer), spec.device, length)
    vars(storage)["disc_owner"] = buffer
    strides = dense_strides(array.shape, range(len(array.shape)))
    return torch.empty(0, dtype=spec.dtype, device=spec.device).set_(storage, 0, array.shape, strides)


class CopyingLink(Link):
    """Moves every tensor through the host, which asks nothing of a plugin but that it runs."""

    def on_tensors(self, run: Run, program: Program) -> Executable:
        def execute(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            count("input_copies", len(inputs))
            results = run(list(map(self._upload, inputs, program.inputs)))
            return list(map(_download, results, program.outputs))

        return execute

    def _upload(self, tensor: torch.Tensor, spec: TensorSpec) -> pjrt.Buffer:
        array = array_type(spec)
        stored = tensor.detach().cpu().permute(spec.order).clone(memory_format=torch.contiguous_format)
        data = stored.as_strided([stored.numel()], [1]).view(torch.uint8).numpy()
        return self.device.put(data.view(array.dtype).reshape(array.shape))


def _download(buffer: pjrt.Buffer, spec: TensorSpec) -> torch.Tensor:
    data = pjrt.to_numpy(buffer)
    result = torch.empty(data.shape, dtype=spec.dtype, device="cpu")
    result.view(-1).view(torch.uint8).numpy()[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return result.to(spec.device)
