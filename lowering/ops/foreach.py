"""The foreach ops that optimizers use, as one op per tensor. The compiler fuses each tensor's chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_disc.lowering.frontend.decompositions import decomposes
from torch_disc.torch_private.operators import schema

aten = torch.ops.aten

_NAMED_ALIKE = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac lerp
    lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc
"""


def _norm(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


def _sum_of_powers(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return x.to(dtype or x.dtype).abs().pow(ord).sum()


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _NAMED_ALIKE.split()},
    "addcdiv": lambda x, y, z, value=1: torch.addcdiv(x, y, z, value=value),
    "addcmul": lambda x, y, z, value=1: torch.addcmul(x, y, z, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "powsum": _sum_of_powers,
    "zero": torch.zeros_like,
}


# These read their factors out of a tensor, which cannot be traced.
_UNTRACEABLE = (aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor)


def _for_each(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def apply(*args: Any, **kwargs: Any) -> list[Tensor]:
        count = next(len(arg) for arg in args if isinstance(arg, Sequence))
        columns = [arg if isinstance(arg, Sequence) else [arg] * count for arg in args]
        return [function(*row, **kwargs) for row in zip(*columns, strict=True)]

    return apply


for _name, _function in _FUNCTIONS.items():
    # Not every release has them all.
    if _packet := getattr(aten, f"_foreach_{_name}", None):
        _overloads = [getattr(_packet, name) for name in _packet.overloads()]
        _functional = [op for op in _overloads if not schema(op).is_mutable and op not in _UNTRACEABLE]
        decomposes(*_functional)(_for_each(_function))
