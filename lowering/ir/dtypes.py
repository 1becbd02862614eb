"""Element types, and PyTorch's rules for choosing among them."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
import torch

# MLIR's name for each type that can be lowered, and the NumPy type that holds its constants.
ELEMENTS: dict[torch.dtype, tuple[str, type]] = {
    torch.bool: ("i1", np.bool_),
    torch.uint8: ("ui8", np.uint8),
    torch.uint16: ("ui16", np.uint16),
    torch.uint32: ("ui32", np.uint32),
    torch.uint64: ("ui64", np.uint64),
    torch.int8: ("i8", np.int8),
    torch.int16: ("i16", np.int16),
    torch.int32: ("i32", np.int32),
    torch.int64: ("i64", np.int64),
    torch.float16: ("f16", np.float16),
    torch.bfloat16: ("bf16", ml_dtypes.bfloat16),
    torch.float32: ("f32", np.float32),
    torch.float64: ("f64", np.float64),
    torch.complex64: ("complex<f32>", np.complex64),
    torch.complex128: ("complex<f64>", np.complex128),
}


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The type that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def precise(dtype: torch.dtype, available: frozenset[torch.dtype]) -> torch.dtype:
    """The double-precision type of the same kind, if the compiler has it."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return wide if wide in available else opmath(dtype)


def lowest(dtype: torch.dtype) -> bool | int | float:
    if dtype == torch.bool:
        return False
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> bool | int | float:
    if dtype == torch.bool:
        return True
    return math.inf if dtype.is_floating_point else torch.iinfo(dtype).max


def to_numpy(data: object, dtype: torch.dtype) -> np.ndarray:
    """Cast as C does: integers wrap, and floats overflow to infinity."""
    array = np.asarray(data)
    if np.iscomplexobj(array) and not dtype.is_complex and dtype != torch.bool:
        array = array.real
    with np.errstate(all="ignore"):
        return array.astype(ELEMENTS[dtype][1], order="C")
