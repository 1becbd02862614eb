"""Where the elements of a moved tensor lie in the one that it was moved from, so that no copy is made."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.kernel_ir.accesses import COLUMN_RUN
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.ir.shapes import Dim, NeedsStaticSizes, is_static, numel

Modes: TypeAlias = tuple[tuple[int, int], ...]  # sizes and strides, slowest first

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.bool)


@dataclass(frozen=True)
class Move:
    """Each axis of the result is an axis of the operand, or a repetition; with its start, size and step."""

    shape: tuple[int, ...]  # of the operand
    axes: tuple[tuple[int | None, int, int, int], ...]

    @classmethod
    def transposition(cls, shape: Sequence[int], permutation: Sequence[int]) -> Move:
        return cls(tuple(shape), tuple((axis, 0, shape[axis], 1) for axis in permutation))

    @classmethod
    def onto(cls, count: int, modes: Sequence[tuple[int, int]]) -> Move | None:
        """From so many elements in a row to these modes, if they reach each element."""
        order = sorted((i for i, (_, stride) in enumerate(modes) if stride), key=lambda i: -modes[i][1])
        if merged([modes[i] for i in order]) != View.dense(count).modes:
            return None
        axes = ((order.index(i) if stride else None, 0, size, 1) for i, (size, stride) in enumerate(modes))
        return cls(tuple(modes[i][0] for i in order), tuple(axes))

    @classmethod
    def of(cls, op: Operation) -> Move | None:
        if op.name not in ("transpose", "slice", "broadcast_in_dim"):
            return None
        shape, result, given = op.operands[0].shape, op.results[0].shape, op.attributes
        if op.name == "transpose":
            return cls.transposition(shape, given["permutation"])
        if op.name == "slice":
            return cls(shape, tuple(zip(itertools.count(), given["start_indices"], result, given["strides"])))
        sources = {to: axis for axis, to in enumerate(given["broadcast_dimensions"]) if shape[axis] != 1}
        return cls(shape, tuple((sources.get(axis), 0, size, 1) for axis, size in enumerate(result)))

    @property
    def repeats(self) -> bool:
        return any(axis is None and size != 1 for axis, _, size, _ in self.axes)


@dataclass(frozen=True)
class View:
    """The elements in row-major order, whatever their shape."""

    start: int
    modes: Modes

    @classmethod
    def dense(cls, count: int) -> View:
        return cls(0, merged(((count, 1),)))

    def split(self, shape: Sequence[int]) -> list[Modes] | None:
        """The modes of each axis, if none straddles two."""
        rest, axes = list(self.modes), []
        for size in reversed(shape):
            own: list[tuple[int, int]] = []
            while size > 1:
                length, stride = rest.pop()
                if length > size and length % size == 0:
                    rest.append((length // size, stride * size))
                    length = size
                if size % length:
                    return None
                own.insert(0, (length, stride))
                size //= length
            axes.append(tuple(own))
        return axes[::-1]

    def moved(self, move: Move) -> View | None:
        if (axes := self.split(move.shape)) is None:
            return None
        start, modes = self.start, []
        for axis, first, size, step in move.axes:
            if axis is None:
                modes.append((size, 0))
            elif size == move.shape[axis]:
                modes += axes[axis]
            elif len(axes[axis]) == 1:
                [(_, stride)] = axes[axis]
                start += first * stride
                modes.append((size, stride * step))
            else:
                return None
        return View(start, merged(modes))


def merged(modes: Sequence[tuple[int, int]]) -> Modes:
    result: list[tuple[int, int]] = []
    for size, stride in modes:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size != 1:
            result.append((size, stride))
    return tuple(result)


@dataclass(frozen=True)
class Matrices:
    """A tensor's memory, read as a batch of matrices."""

    tensor: Tensor
    start: int
    batches: Modes
    rows: Modes
    columns: Modes
    numbers: Matrices | None = None  # of the tensor's rows, if each row is one that is looked up

    @classmethod
    def of(
        cls, tensor: Tensor, moves: Sequence[Move], sizes: Sequence[int], view: View | None = None
    ) -> Matrices | None:
        """After `moves` of the whole or of a `view`, if vectors can then be loaded along the columns."""
        view = view or View.dense(tensor.numel)
        for move in moves:
            view = view and view.moved(move)
        is_known = tensor.dtype in (*DTYPES, torch.int32)  # which is only written, by an integer product
        if not is_known or view is None or (axes := view.split(sizes)) is None:
            return None
        columns = axes[2]
        if columns and (columns[-1][1] > 1 or (len(columns) > 1 and columns[-1][0] % COLUMN_RUN)):
            return None
        return cls(tensor, view.start, axes[0], axes[1], columns)


class Unpadded:
    """Turns places in a tensor's padded shape into places in its memory, which has no padding."""

    def __init__(self, x: Tensor) -> None:
        # Strides change just outside each axis of changing size. Each is here as stored and as it truly is.
        axes = [len(x.shape), *(a for a in range(len(x.shape) - 1, 0, -1) if not is_static(x.true_shape[a]))]
        self._steps = [(math.prod(x.shape[axis:]), numel(x.true_shape[axis:])) for axis in axes]

    def offset(self, stored: int) -> Dim:
        total: Dim = 0
        for step, true_step in reversed(self._steps):
            count, stored = divmod(stored, step)
            total = total + count * true_step
        return total

    def modes(self, stored: Modes) -> tuple[tuple[int, Dim], ...]:
        """A mode that runs on across a change of stride is split there."""
        found: list[tuple[int, Dim]] = []
        for size, stride in reversed(stored):
            for step, _ in self._steps:
                if stride < step <= (size - 1) * stride:
                    if step % stride or size % (step // stride):
                        raise NeedsStaticSizes("the sizes of a cache that is read across its padding")
                    found.append((step // stride, self.offset(stride)))
                    size, stride = size // (step // stride), step
            found.append((size, self.offset(stride)))
        return tuple(reversed(found))


def looked_up(op: Operation, moves: Sequence[Move], sizes: Sequence[int]) -> Matrices | None:
    """The table of a gather of whole rows, if each row is one of them."""
    if op.name != "gather" or len(op.operands[0].shape) != 2 or sizes[0] != 1:
        return None
    (table, numbers), width = op.operands, op.operands[0].shape[1]
    axes = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    is_rows = list(op.attributes["slice_sizes"]) == [1, width] and list(axes.start_index_map) == [0]
    result = Matrices.of(op.results[0], moves, sizes) if is_rows and numbers.dtype.is_signed else None
    if result is None or result.columns != ((width, 1),) or numbers.dtype.itemsize < 4:
        return None
    if any(step % width for step in (result.start, *(stride for _, stride in result.rows))):
        return None
    rows = tuple((size, stride // width) for size, stride in result.rows)
    return Matrices(
        table,
        0,
        (),
        ((table.shape[0], width),),
        result.columns,
        Matrices(numbers, result.start // width, (), rows, ()),
    )


def is_widening(op: Operation) -> bool:
    """A conversion that changes no value, which a kernel makes as it loads."""
    if op.name != "convert" or not op.results[0].dtype.is_floating_point:
        return False
    source, target = op.operands[0].dtype, op.results[0].dtype
    return target in DTYPES and source in DTYPES[:-1] and source.itemsize < target.itemsize


def source_of(tensor: Tensor, moves: tuple[Move, ...]) -> tuple[Tensor, tuple[Move, ...]] | None:
    """One step back, if that only moves or widens elements."""
    if (op := tensor.producer) is None or 0 in tensor.shape:
        return None
    if op.name == "reshape" or is_widening(op):
        return op.operands[0], moves
    return (op.operands[0], (move, *moves)) if (move := Move.of(op)) else None


def in_runs(
    x: Tensor, sizes: tuple[int, int, int], moves: tuple[Move, ...] = (), may_widen: bool = True
) -> Matrices | None:
    """The earliest tensor in which each row of `x` is one run."""
    chain = [(x, moves)]
    while (source := source_of(*chain[-1])) and (may_widen or source[0].dtype == x.dtype):
        chain.append(source)
    candidates = (Matrices.of(tensor, its_moves, sizes) for tensor, its_moves in reversed(chain))
    return next(
        (found for found in candidates if found and found.columns == View.dense(sizes[2]).modes), None
    )
