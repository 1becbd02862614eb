"""Attention's backward as one call."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_disc.kernel_specs import Access
from torch_disc.kernel_specs.training import AttentionGradients
from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.kernels import attention
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.views import Matrices

COST = 2.5  # beside the forward's


def has_kernel(query: Value, key: Value, value: Value) -> bool:
    is_alike = query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2]
    return is_alike and attention.has_kernel(query, key, value)


def gradients(operands: Sequence[Value], mask: Value | None, is_causal: bool, scale: Value) -> list[Value]:
    """Of the query, key and value. The mask has four axes, and a float32 for each key."""
    grad, query, key, value, result, logsumexp = operands
    b, call = query.builder, Call(query.builder)

    def read(x: Value, like: Value = query, may_widen: bool = True) -> Access:
        return attention.read_heads(call, x, like, may_widen)

    read_operands = (
        *(read(grad), read(query), read(key, key), read(value, key), read(result)),
        read(hlo.unsqueeze(logsumexp, 3), may_widen=False),
        call.read(Matrices(b.tensor(scale), 0, (), (), ())),
        None if mask is None else read(mask, may_widen=False),
    )
    description = AttentionGradients(
        call.extent(key.shape[:2]),
        call.argument(query.shape[1] // key.shape[1]),
        call.argument(query.shape[2]),
        call.argument(key.shape[2]),
        is_causal,
        int(query.shape[3]),
        int(value.shape[3]),
        *read_operands,
        attention.write_heads(call, torch.float32, query.shape),
        attention.write_heads(call, key.dtype, key.shape),
        attention.write_heads(call, value.dtype, value.shape),
    )
    results = call.emit(description, int(attention.work(query, key, value) * COST), [b.where])
    return [hlo.transpose(x, (0, 2, 1, 3)) for x in results]
