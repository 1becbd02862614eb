"""Lets a region write rows into an input's own memory, and still leave it whole if a check fails.

The planner makes each such write a `write_rows`, and puts one `undo_on_failure` last.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import Dim
from torch_disc.lowering.kernels.swaps import swap_rows
from torch_disc.lowering.ops.positions import checked, from_start, put, selected
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten


def write_rows(
    op: Any, x: torch.Tensor, axis: int, place: Any, rows: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """What `op` makes of `x`, then the positions that it writes along `axis`, and what they held."""
    positions = torch.arange(x.size(axis), device=x.device)
    if op is aten.index_put.default:
        new = op(x, [*[None] * axis, place], rows)
    elif op is aten.index_copy.default:
        new = op(x, axis, place, rows)
    elif op is aten.select_scatter.default:
        new = op(x, rows, axis, place)
    else:
        start = slice(place, None).indices(x.size(axis))[0]
        place = slice(start, start + rows.size(axis))
        new = op(x, rows, axis, place.start, place.stop)
    positions = positions[place].reshape(-1).clone()
    return new, positions, x.index_select(axis, positions)


def undo_on_failure(
    written: Sequence[torch.Tensor], writes: Sequence[Sequence[Any]], results: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    """Nothing in ATen, which raises at the check itself.

    `writes` has each tensor's (axis, positions, old rows), last first. `results` may have read the tensors.
    """
    return tuple(written)


@lowers(write_rows)
def _write_rows(
    op: Any, x: Value, axis: int, place: Value | Dim, rows: Value, *, out: Sequence[TensorType]
) -> tuple[Value, ...]:
    hlo.require_static(x, range(x.rank))  # a padded copy would be written, and not the input
    if isinstance(place, Value):
        positions = checked(place, x.shape[axis], IndexError, wrap=op is aten.index_put.default)
    elif op is aten.select_scatter.default:
        positions, rows = hlo.iota(x.builder, (1,), 0) + selected(x, axis, place), hlo.unsqueeze(rows, axis)
    else:
        positions = hlo.iota(x.builder, out[1].shape, 0) + from_start(x, axis, place)
    new, old = _swap(x, axis, positions, hlo.broadcast(rows.to(x.dtype), out[2].shape))
    return new, positions, old


@lowers(undo_on_failure)
def _undo_on_failure(
    written: Sequence[Value], writes: Sequence[Sequence[Any]], results: Sequence[Value], *, b: Builder
) -> Sequence[Value]:
    if b.failure is None:
        return written
    # Once every reader has finished, so that the compiler needs no copy for them.
    failure = hlo.together([b.failure, *results, *(old for chain in writes for *_, old in chain)])[0]
    restored = []
    for x, chain in zip(written, writes, strict=True):
        for axis, positions, old in chain:
            x, _ = _swap(x, axis, hlo.where(hlo.ne(failure, 0), positions, -1), old)
        restored.append(x)
    return restored


def _swap(x: Value, axis: int, positions: Value, rows: Value) -> tuple[Value, Value]:
    """`x` with these rows, and the rows that it had. A bad position is passed over."""
    if x.builder.takes_kernels:
        return swap_rows(x, axis, positions, rows)
    return put(x, positions, axis, rows), hlo.take(x, positions, axis)
