"""Runs a PJRT device on the tensors of a torch device other than the host's."""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from torch_disc.counters import count
from torch_disc.runtime import pjrt
from torch_disc.runtime.compilers.xla import Link, Run, array_type
from torch_disc.runtime.dispatch import dense_strides
from torch_disc.specs import Executable, Program, TensorSpec


class Event(Protocol):
    def query(self) -> bool:
        """Whether the work before it has finished."""


class Streams(Protocol):
    """torch's streams on one device. A handle is a stream as DLPack numbers it."""

    def signal(self, handle: int) -> None:
        """Have another stream wait for what is queued on torch's current one."""

    def current(self) -> int: ...

    def record(self) -> Event:
        """An event at the end of the current stream."""


class DlpackLink(Link):
    """Shares torch's inputs through DLPack. With `streams`, the host waits for neither side.

    PJRT's allocator knows nothing of torch's streams, so it would reuse a result that a queued kernel has
    yet to read. Results are therefore copied into torch's memory, and released once that copy has run.
    """

    def __init__(
        self, device: pjrt.Device, flags: pjrt.Flags, alignment: int, streams: Streams | None = None
    ) -> None:
        super().__init__(device, flags)
        self._alignment = alignment
        self._streams = streams
        self._in_flight: collections.deque[tuple[Event, Any]] = collections.deque()
        self._lock = threading.Lock()

    def on_tensors(self, run: Run, program: Program) -> Executable:
        streams = self._streams

        def execute(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            self._release_finished()
            arrays = list(map(self._stored, inputs, program.inputs))
            ready = None
            if streams:
                streams.signal(ready := self.device.ready_stream())
            buffers = [self.device.from_dlpack(torch.to_dlpack(array), ready) for array in arrays]
            results = run(buffers)
            outputs = list(map(self._result, results, program.outputs))
            if streams:
                self._in_flight.append((streams.record(), (arrays, buffers, results)))
            return outputs

        return execute

    def _stored(self, tensor: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
        """The row-major array that the module takes."""
        shape = array_type(spec).shape
        array = tensor.detach().as_strided(shape, dense_strides(shape, range(len(shape))))
        if array.data_ptr() % self._alignment == 0:
            return array
        count("input_copies")
        return array.clone()

    def _result(self, buffer: pjrt.Buffer, spec: TensorSpec) -> torch.Tensor:
        shape = array_type(spec).shape
        if spec.memory != "device" and 0 not in shape:
            return _at_address(buffer, spec)
        stream = self._streams.current() if self._streams else None
        return torch.from_dlpack(pjrt.to_dlpack(buffer, stream)).clone()

    def _release_finished(self) -> None:
        with self._lock:
            while self._in_flight and self._in_flight[0][0].query():
                self._in_flight.popleft()


def _at_address(buffer: pjrt.Buffer, spec: TensorSpec) -> torch.Tensor:
    """Pinned host memory has an address on the device too, so the tensor keeps eager's device."""
    array = array_type(spec)
    length = math.prod(array.shape) * spec.dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(pjrt.address(buffer), spec.device, length)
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
