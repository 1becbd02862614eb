"""What the forms of a product share: blocks of the depth, packing, and the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_disc.kernel_specs import COLUMN_RUN, ITEM_BYTES, Access, Branch, Digit, Factor, Product
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, Int, Val, ceil_div, round_up
from torch_disc.runtime.kernels.formulas import Batch
from torch_disc.runtime.kernels.kernel import Kernel

DEEPEST_BLOCK = 768
DEEPEST_TURNED_BLOCK = 256  # so that many features share each transposition of x


def depth_block(product: Product) -> int:
    """Each block is summed from zero, which bounds the error. Any number of rows gets the same order."""
    deepest = (DEEPEST_BLOCK if product.x.along_depth else DEEPEST_TURNED_BLOCK) // product.taps
    return round_up(ceil_div(product.depth, ceil_div(product.depth, max(deepest, 1))), COLUMN_RUN)


def in_place(factor: Factor) -> Access | None:
    """Its memory, if a tile can read that as it is."""
    match factor.terms:
        case (Access(dtype="float32", columns=(digit,)) as access,) if (
            factor.along_depth and digit.stride == 1
        ):
            return access
    return None


def bulk(factor: Factor) -> Access | None:
    """The buffer that has an element for each of the factor's, and so is worth prefetching."""
    accesses = (term for term in factor.terms if isinstance(term, Access))
    return next((a for a in accesses if a.lines and len(a.columns) == 1 and a.columns[0].stride), None)


def bytes_of(access: Access, elements: Any) -> Any:
    return elements * ITEM_BYTES[access.dtype]


def read_at(k: Kernel, access: Access, line: Val, column: Int, lanes: int, ragged: int | None) -> Val:
    return vectors.read(k, line + bytes_of(access, column), access.dtype, lanes, ragged)


def blocks_of(k: Kernel, product: Product, block: Val, size: Int) -> Iterator[tuple[Branch, Val, Val]]:
    """The branches' features follow each other in blocks. Gives the first feature and the count of one."""
    first: Any = 0
    for branch in product.branches:
        end = first + ceil_div(branch.features, size)
        with k.when((block >= first) & (block < end)):
            start = (block - first) * size
            yield branch, start, k.min(size, branch.features - start)
        first = end


def block_count(product: Product, size: Int) -> Any:
    return sum(ceil_div(branch.features, size) for branch in product.branches)


def copy_line(k: Kernel, source: Batch, line: Int, first: Int, count: Int, length: int, target: Val) -> None:
    """`count` columns from `first`, as float32. The last vector is filled up."""
    read = source.line(line).read
    for offset, ragged in vectors.runs(k, count, length, k.lanes):
        k.store(target + offset * 4, read(first + offset, ragged))


def pack_lines(
    k: Kernel, source: Batch, numbers: Sequence[Int], first: Int, count: Int, length: int,
    target: Val, stride: Int, order: Callable[[Int], Int] = lambda column: column,
) -> None:  # fmt: skip
    """The same columns of a vector's worth of lines, transposed."""
    lines = list(map(source.line, numbers))
    vectors.transpose_lines(
        k,
        lambda line, offset, ragged: lines[line].read(first + offset, ragged),
        vectors.runs(k, count, length, k.lanes),
        target,
        stride,
        order,
    )


class Epilogue:
    def __init__(self, k: Kernel, branch: Branch, batch: Int) -> None:
        self.k, self.features = k, branch.features
        self.formula = Batch(k, branch.epilogue.terms, batch, branch.epilogue.stores)

    def memory(self, row: Int, first: Int) -> list[tuple[Val, int]]:
        """Where it will read or write a row's own elements from feature `first`, with their size."""
        starts = self.formula.line(row).starts.items()
        own = ((at, bytes_of(a, 1)) for a, at in starts if a.lines and a.columns == (Digit(0, 1),))
        return [(at + first * item, item) for at, item in own]

    def __call__(self, row: Int, first: Int, count: Int, sums: Sequence[Val]) -> None:
        """Finish `count` features of a row from `first`, given each weight's sums for them."""
        k, line = self.k, self.formula.line(row)
        for offset, ragged in vectors.runs(k, count, self.features, k.lanes):
            vector = line.at(first + offset, ragged)
            vector.computed = [k.load(start + offset * 4, FLOAT, k.lanes) for start in sums]
            vector.store(line.stores)
