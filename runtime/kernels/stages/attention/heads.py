"""What the forms of attention share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.stages import Attention, Factor
from torch_disc.runtime.kernels import elementary, vectors
from torch_disc.runtime.kernels.code import Int, Val
from torch_disc.runtime.kernels.formulas import FormulaRow, Matrix
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.stages.writer import Writer
from torch_disc.runtime.kernels.tiles import Tile

# The running maximum starts here, so a query with every key masked gets weights of 0, and a result of 0.
FLOOR = torch.finfo(torch.float32).min


class Head(dict[Access, Tile]):
    """One batch of each tensor, as [position][feature]."""

    def __init__(
        self, k: Kernel, accesses: Iterable[Access | None], batch: Int, factors: Iterable[Factor] = ()
    ) -> None:
        super().__init__({access: k.tile(access)[batch] for access in accesses if access})
        self._matrices = {factor: Matrix(k, factor.terms, batch) for factor in factors}

    def row(self, factor: Factor, position: Int) -> FormulaRow:
        return self._matrices[factor].row(position)


def write_rounded(target: Tile, x: Val, count: Int | None) -> None:
    target.write(vectors.rounded(target.k, x, target.dtype), count)


class Forward(Writer[Attention]):
    def set_up(self) -> None:
        k, a = self.k, self.stage
        self.accesses: tuple[Access | None, ...] = (a.value, a.mask, a.result, a.logsumexp)
        self.batches, self.queries, self.keys = map(k.number, (a.batches.count, a.queries, a.keys))
        self.scale = k.flat(a.scale).load()
        self.row_length = k.max(self.queries, 1)  # how many queries in a row have the same spans

    def head(self, number: Int) -> Head:
        k, a = self.k, self.stage
        return Head(k, self.accesses, k.index_in(a.batches, number), (a.query, a.key))

    def spans(self, head: Head, first: Val, count: Int) -> Iterator[tuple[Int, Val]]:
        """A loop over the start and the stop of each run of keys that these queries attend to."""
        yield 0, self.keys_before(first + count)

    def keys_before(self, query: Any) -> Any:
        """How many keys the queries before this one see."""
        if self.stage.diagonal is None:
            return self.keys
        return self.k.min(self.keys, query + self.k.number(self.stage.diagonal))

    def logsumexp(self, top: Val, total: Val) -> Val:
        return self.k.select(total.eq(0), 0, top + elementary.log(self.k, total))
