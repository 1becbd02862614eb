"""The cheap ways to a GPU's streams and memory that Inductor's generated code takes too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch._C._dynamo import guards

Allocate = Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]

assert_on_device: Callable[[torch.Tensor, str], None] = torch._assert_async
# From a shape, strides and a dtype, on the current device.
empty_strided_cuda: Allocate = guards._empty_strided_cuda


def current_cuda_stream(index: int) -> int:
    """The handle alone. `torch.cuda.current_stream` takes several microseconds."""
    return torch._C._cuda_getCurrentRawStream(index)
