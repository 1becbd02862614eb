"""The operations that a Builder has emitted, as a graph that passes can walk without asking MLIR."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxlib.mlir import ir

from torch_disc.lowering.ir.shapes import Shape


@dataclass(eq=False)
class Tensor:
    ir: ir.Value
    dtype: torch.dtype
    shape: tuple[int, ...]  # as stored
    true_shape: Shape
    producer: Operation | None = None
    users: list[Operation] = field(default_factory=list)
    is_unpadded: bool = False  # it is an input's memory, which has `true_shape` and not `shape`
    is_bfloat16_int4: bool = False  # it is unpacked from an int4 weight with scales of that type
    recipe: Callable[..., int | None] | None = None  # its term, where its rule knows a way past its producers

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def users_past_reshapes(self) -> Iterator[Operation]:
        pending = list(self.users)
        while pending:
            yield (op := pending.pop())
            if op.name == "reshape":
                pending += op.results[0].users


@dataclass(eq=False)
class Operation:
    ir: ir.Operation
    name: str  # with no dialect
    operands: list[Tensor]  # followed by whatever its regions read, or a kernel waits for
    results: list[Tensor]
    attributes: Mapping[str, Any]
    nested: list[Operation]  # in its regions
    where: str  # the ATen op and the user's line
    label: str
