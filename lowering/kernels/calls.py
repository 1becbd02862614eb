"""Gathers one stage's buffers and run-time numbers. Its call stays a placeholder until `emit.py`."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from jaxlib.mlir import ir

from torch_disc.kernel_ir.accesses import DENSE, Access, Argument, Axis, Extent, Gather, Mode, Number
from torch_disc.kernel_ir.blocking import ceil_div, round_up
from torch_disc.kernel_ir.graph import Buffer, Memory
from torch_disc.kernel_ir.schedule import Schedule, Split
from torch_disc.kernel_ir.stages import Attention, AttentionGradients, FlexAttention, Stage
from torch_disc.lowering.hlo.builder import Builder, Type, Value
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.ir.shapes import Dim, NeedsStaticSizes, Shape, is_static, numel, to_sympy
from torch_disc.lowering.kernels.views import Matrices, Modes, Unpadded

PART_UNIT = 32  # a part of a split reduction starts where a vector does, or a step of a matrix unit


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _changing_factors(shape: Sequence[Dim]) -> collections.Counter[sympy.Expr]:
    sizes = (to_sympy(size) for size in shape if not is_static(size))
    return collections.Counter(x for size in sizes for x in sympy.Mul.make_args(size) if not x.is_number)


class Layout(NamedTuple):
    """An access, with the sizes that its description leaves to the call."""

    start: int
    batches: Modes
    rows: Modes
    columns: Modes


@dataclass
class PendingKernel:
    """The stages that a placeholder stands for. Its operands past `operands` are only waited for."""

    calls: list[Call]
    operands: int
    workspaces: list[Type]  # further results, which only the kernel itself reads


class Call:
    """An operand's buffer is numbered by its place in the placeholder's operands, counting from 1."""

    stage: Stage
    work: float
    serves: Sequence[str]  # the ATen op and the user's line of each part
    labels: list[str]  # of the nodes whose work it does
    locations: tuple[list[ir.Location], list[ir.Location]]  # of what it exists for, and of all its parts

    def __init__(self, b: Builder) -> None:
        self.b, self.schedule = b, Schedule()
        self.buffers: list[Buffer] = []
        self.layouts: dict[int, Layout] = {}  # by buffer
        self.arguments: list[Shape] = []  # the factors of each
        self.pixels: int | None = None  # the buffer of the channels-last images that its window slides over
        self.rows_are_sequences = False  # a bucket of them often holds just a few
        self.operands: list[Tensor] = []
        self._results: list[Type] = []
        self._extents = list[Dim]()  # the sizes of all their axes

    def argument(self, *factors: Dim) -> Argument:
        """Their product."""
        self.arguments.append(factors)
        return Argument(len(self.arguments) - 1)

    def bound(self, number: Number) -> int:
        """Its largest value in any call."""
        if isinstance(number, int):
            return number
        return math.prod(map(int, self.b.stored_shape(self.arguments[number.index])))

    def axis(self, modes: Sequence[tuple[int, Dim]], is_fixed: bool = False) -> Axis:
        """Unless it is fixed, other sizes and strides take the same kernel."""
        if all(stride == 0 for _, stride in modes):
            return ()
        number: Callable[[Any], Number] = int if is_fixed else self.argument
        return tuple(Mode(number(size) if i else 0, number(stride)) for i, (size, stride) in enumerate(modes))

    def extent(self, shape: Sequence[Dim]) -> Extent:
        """Of some axes taken as one, without their padding."""
        self._extents += shape
        count, shape = self.argument(*shape), [size for size in shape if size != 1]
        if is_static(*shape[1:]):
            return Extent(count)
        strides = (numel(self.b.stored_shape(shape[axis + 1 :])) for axis in range(len(shape)))
        return Extent(
            count, tuple(Mode(*map(self.argument, pair)) for pair in zip(shape, strides, strict=True))
        )

    def add_buffer(self, buffer: Buffer, layout: Layout | None = None) -> int:
        self.buffers.append(buffer)
        if layout:
            self.layouts[len(self.buffers) - 1] = layout
        return len(self.buffers) - 1

    def take(
        self,
        x: Tensor,
        memory: Memory = Memory.OPERAND,
        layout: Layout | None = None,
        skips_padding: bool = False,
    ) -> int:
        """Another operand. Gives its buffer."""
        if x.is_unpadded and not skips_padding:
            raise NeedsStaticSizes("the sizes of a cache that a kernel other than attention reads")
        self.operands.append(x)
        return self.add_buffer(Buffer(memory, len(self.operands)), layout)

    def give(self, dtype: torch.dtype, shape: Sequence[Dim], layout: Layout | None = None) -> int:
        """Another result, row-major. Gives its buffer."""
        self._results.append((dtype, shape))
        return self.add_buffer(Buffer(Memory.RESULT, len(self._results) - 1), layout)

    def read(self, source: Matrices, has_fixed_rows: bool = False, memory: Memory = Memory.OPERAND) -> Access:
        x = source.tensor
        gather = Gather(self.read(source.numbers), self.argument(x.shape[0] - 1)) if source.numbers else None
        layout = None if gather else Layout(source.start, source.batches, source.rows, source.columns)
        return Access(
            self.take(x, memory, layout),
            dtype_name(x.dtype),
            self.argument(source.start),
            self.axis(source.batches),
            self.axis(source.rows, has_fixed_rows),
            self.axis(source.columns, is_fixed=True),
            gather,
        )

    def read_whole(self, x: Tensor, batches: Modes = (), rows: Modes = ()) -> Access:
        return self.read(Matrices(x, 0, batches, rows, ()))

    def read_valid(self, source: Matrices) -> Access:
        """For a stage that never reads padding, and so can read a tensor that has none."""
        if not source.tensor.is_unpadded:
            return self.read(source)
        assert not source.numbers
        true = Unpadded(source.tensor)
        return Access(
            self.take(source.tensor, skips_padding=True),
            dtype_name(source.tensor.dtype),
            self.argument(true.offset(source.start)),
            self.axis(true.modes(source.batches)),
            self.axis(true.modes(source.rows)),
            self.axis(true.modes(source.columns), is_fixed=True),
        )

    def write(
        self, dtype: torch.dtype, shape: Sequence[Dim], batches: Modes, rows: Modes, has_columns: bool = True
    ) -> Access:
        buffer = self.give(dtype, shape, Layout(0, batches, rows, ()))
        return Access(buffer, dtype_name(dtype), 0, self.axis(batches), self.axis(rows), DENSE * has_columns)

    def split(self, length: int, least: int, most_parts: int) -> int:
        """Split-K, of a reduction over so many indices. Each result gets a first axis for the parts.

        The shape alone decides, so any number of threads gives the same sums. Returns a part's length.
        """
        part = round_up(max(least, ceil_div(length, most_parts)), PART_UNIT)
        parts = ceil_div(length, part)
        [size] = {numel(self.b.stored_shape(shape)) for _, shape in self._results}
        self._results = [(dtype, (parts, *shape)) for dtype, shape in self._results]
        if parts > 1:
            self.schedule = Schedule(split=Split(*map(self.argument, (parts, part, size))))
        return min(part, length)

    @property
    def skips_padding(self) -> bool:
        """Whether its work follows the true sizes: each that changes in a result is in one of its extents."""
        if isinstance(self.stage, Attention | FlexAttention | AttentionGradients):
            return True
        extents = _changing_factors(self._extents)
        return bool(extents) and all(_changing_factors(shape) <= extents for _, shape in self._results)

    def emit(
        self, stage: Stage, work: float, parts: Sequence[Operation] = (), anchors: int = 1
    ) -> list[Value]:
        """`work` is in the unit of `cost.py`. It serves the op that is being lowered, or else `parts`.

        The first `anchors` of those are what it exists for.
        """
        b, self.stage, self.work = self.b, stage, work
        self.serves = list(dict.fromkeys(op.where for op in parts)) or [b.where]
        self.labels = [op.label for op in parts] or [b.label]
        locations = [op.ir.location for op in parts] or [ir.Location.current]
        self.locations = locations[:anchors], locations
        with locations[0]:
            results = b.emit_many("custom_call", list(map(b.value, self.operands)), self._results)
        b.kernel_calls[b.operations[-1]] = PendingKernel([self], len(self.operands), [])
        return results

    def also_serves(self, parts: Sequence[Operation]) -> None:
        """Producers that one of its formulas has taken in."""
        self.serves = list(dict.fromkeys([*self.serves, *(op.where for op in parts)]))
        self.labels += (op.label for op in parts)
        self.locations[1].extend(op.ir.location for op in parts)
