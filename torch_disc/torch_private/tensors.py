"""Tensors, below their public interface. Importing this starts neither Dynamo nor sympy."""

from __future__ import annotations

import operator

import torch
from torch._C import _from_dlpack as from_dlpack  # the public one spends microseconds on other arguments
from torch._C._dynamo.guards import _empty_strided_cpu as empty_strided_cpu  # type: ignore[attr-defined]
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = [
    "FakeTensor", "empty_strided_cpu", "from_dlpack", "is_fake", "is_traceable_wrapper_subclass", "pytree",
    "version", "without_modes",
]  # fmt: skip


def base_layout(tensor: torch.Tensor) -> list[int | torch.SymInt]:
    """The offset, sizes and strides of the tensor that it is a view of, or else its storage's size."""
    if (base := tensor._base) is None:
        return [tensor.untyped_storage().size()]
    return [base.storage_offset(), *base.shape, *base.stride()]


def may_overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """About two whose address ranges do. It is AOTAutograd's test, which knows interleaved views."""
    is_comparable = first.untyped_storage() is second.untyped_storage() and first.itemsize == second.itemsize
    return not is_comparable or bool(compute_overlapping_tensors([first, second], symbolic=False))


def version_witness(tensor: torch.Tensor) -> torch.Tensor:
    """It shares the tensor's version, and none of its memory."""
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    return witness


counted_version = operator.attrgetter("_version")  # it raises for a tensor made in inference mode


def version(tensor: torch.Tensor) -> int:
    """How many changes in place autograd has counted."""
    return 0 if tensor.is_inference() else tensor._version
