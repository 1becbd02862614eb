"""Moves between lanes, and loops over the vectors of a row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from torch_disc.kernel_ir.accesses import ITEM_BYTES
from torch_disc.runtime.kernels.code import FLOAT, HALF, INDEX, WORD, Code, Int, Val
from torch_disc.runtime.kernels.tiles import Tile

Read: TypeAlias = Callable[[Int, int | None], Val]  # from a column, and the size of a ragged vector


def local(k: Code, *shape: int, dtype: str = "float32") -> Tile:
    """A small tile on the stack."""
    return Tile.dense(k, k.stack(math.prod(shape) * ITEM_BYTES[dtype]), dtype, shape)


def rounded(k: Code, x: Val, dtype: str) -> Val:
    """To the nearest value of a float type, and to the even one of two."""
    if dtype != "bfloat16":
        return k.cast(k.cast(x, HALF), FLOAT) if dtype == "float16" else x
    # The processor's own instruction for this would flush subnormals.
    bits = k.bits(x, WORD)
    nearest = k.bits((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000, FLOAT)
    return k.select(x.eq(x), nearest, float("nan"))


def runs(
    k: Code, length: int, count: Int | None = None, lanes: int = 0, unroll: int = 1
) -> Iterator[tuple[Int, int | None]]:
    """Loops over a row of `length`, or `count` of its columns, which are whole vectors unless it ends there.

    Gives each vector's offset, and for the ragged last one its size.
    """
    count, lanes = length if count is None else count, lanes or k.lanes
    ragged = length % lanes
    whole = count // lanes * lanes if ragged else count
    unrolled = whole // (unroll * lanes) * (unroll * lanes) if unroll > 1 else 0
    for offset in k.range(0, unrolled, unroll * lanes):
        yield from ((offset + i * lanes, None) for i in range(unroll))
    if length >= lanes:
        for offset in k.range(unrolled, whole, lanes):
            yield offset, None
    if ragged:
        with k.when(whole < count):
            yield whole, ragged


def indices(k: Code, first: Int, lanes: int) -> Val:
    """That many, counting up from the first."""
    return k.constant(range(lanes), INDEX) + first


def reader(row: Tile) -> Read:
    return lambda column, ragged: row[column].read(ragged)


def copy(k: Code, read: Read, target: Tile, length: int, count: Int | None = None) -> None:
    """The last vector is filled up."""
    for column, ragged in runs(k, length, count):
        target[column].write(read(column, ragged))


def copy_transposed(
    k: Code, rows: Sequence[Read], target: Tile, length: int, count: Int | None = None
) -> None:
    """Each column of one vector's worth of rows becomes a row of `target`."""
    for column, ragged in runs(k, length, count):
        store_transposed(k, [read(column, ragged) for read in rows], target, column, ragged)


def store_transposed(
    k: Code, square: Sequence[Val], target: Tile, top: Int = 0, rows: int | None = None
) -> None:
    for i, row in enumerate(transposed(k, square)[:rows]):
        target[top + i].store(row)


def transposed(k: Code, rows: Sequence[Val]) -> list[Val]:
    """Of a square. Runs of four lanes move first, since shuffles within such a run are the cheap ones."""
    lanes, rows = len(rows), list(rows)
    span = lanes // 2
    while span >= 4:
        low = [j - span + lanes if j & span else j for j in range(lanes)]
        high = [j + lanes if j & span else j + span for j in range(lanes)]
        for i in (i for i in range(lanes) if not i & span):
            pair = rows[i], rows[i + span]
            rows[i], rows[i + span] = k.shuffle(*pair, low), k.shuffle(*pair, high)
        span //= 2

    def mix(x: Val, y: Val, picks: Sequence[int]) -> Val:
        return k.shuffle(x, y, [run + p % 4 + p // 4 * lanes for run in range(0, lanes, 4) for p in picks])

    columns = []
    for a, b, c, d in zip(*(rows[i::4] for i in range(4)), strict=True):
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper, lower = mix(a, b, picks), mix(c, d, picks)
            columns += [mix(upper, lower, (0, 1, 4, 5)), mix(upper, lower, (2, 3, 6, 7))]
    return columns


def folded(k: Code, x: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """All lanes combined into a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(k.shuffle(x, x, range(half)), k.shuffle(x, x, range(half, 2 * half)))
    return k.lane(x, 0)
