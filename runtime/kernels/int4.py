"""Reads ATen's packed int4 weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_disc.kernel_specs import Access, Term
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import BYTE, FLOAT, WORD, Code, Int, Val


@dataclass(frozen=True)
class Int4:
    """The operands of an "int4" term. An element is (its code - OFFSET) * scale + zero."""

    OFFSET = 8

    codes: Access
    scales: Access

    @classmethod
    def of(cls, terms: Sequence[Term]) -> Int4 | None:
        match terms:
            case (Access() as codes, Access() as scales, last) if getattr(last, "op", "") == "int4":
                return cls(codes, scales)
        return None

    @property
    def in_halves(self) -> bool:
        """Whether a byte's two features are half a block apart; otherwise they are neighbours."""
        return bool(self.codes.columns[-1].stride)

    @property
    def block(self) -> int:
        return 2 * _plain(self.codes.lines[0].stride)

    @property
    def group(self) -> int:
        return _plain(self.scales.lines[-1].size)

    def scale_and_zero(self, k: Code, address: Val, lanes: int) -> list[Val]:
        if self.scales.dtype == "bfloat16":
            words = k.load(address, WORD, lanes)
            return [k.bits(x, FLOAT) for x in (words << 16, words & -0x10000)]
        both = vectors.read(k, address, self.scales.dtype, 2 * lanes)
        return [k.shuffle(both, both, range(i, 2 * lanes, 2)) for i in (0, 1)]

    def read(self, k: Code, codes: Val, scales: Val, column: Int, lanes: int) -> Val:
        """A vector of features, which is never ragged: ATen takes only multiples of 16."""
        if self.in_halves:
            found = k.cast(k.load(codes, BYTE, lanes), WORD, signed=False)
            found >>= k.cast(k.index(column // (self.block // 2) % 2 * 4), WORD)
        else:
            own = k.load(codes, BYTE, lanes // 2)
            found = k.cast(k.shuffle(own, own, [i // 2 for i in range(lanes)]), WORD, signed=False)
            found >>= k.constant([0, 4] * (lanes // 2), WORD)
        return k.fma(k.cast((found & 15) - self.OFFSET, FLOAT), *self.scale_and_zero(k, scales, lanes))


def _plain(number: object) -> int:
    assert isinstance(number, int), "a weight's lines are fixed"
    return number
