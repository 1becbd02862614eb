"""Vector code for quantized weights: exact integer sums, and ATen's packed int4."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from torch_disc.kernel_specs import Access, Digit, Factor, Product, Term
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import BYTE, FLOAT, SHORT, WORD, Code, Int, Val


def in_pairs(product: Product) -> Product:
    """An integer product of half the depth, whose elements are words of two int16.

    A word is as wide as a float32, so every form packs and moves it as one.
    """

    def paired(factor: Factor) -> Factor:
        [access] = factor.terms
        assert isinstance(access, Access) and factor.along_depth
        words = dataclasses.replace(access, dtype="int8 pair", columns=(Digit(0, 2),))
        return Factor((words,), True, factor.columns // 2)

    branches = (dataclasses.replace(b, weights=tuple(map(paired, b.weights))) for b in product.branches)
    return dataclasses.replace(
        product, depth=product.depth // 2, x=paired(product.x), branches=tuple(branches)
    )


def multiply_add(k: Code, x: Val, y: Val, total: Val) -> Val:
    """For an int32 total, x and y hold pairs. LLVM makes one instruction of their products."""
    if total.element == FLOAT:
        return k.fma(x, y, total)
    products = k.cast(k.bits(x, SHORT), WORD) * k.cast(k.bits(y, SHORT), WORD)
    even, odd = (k.shuffle(products, products, range(i, products.lanes, 2)) for i in (0, 1))
    return total + (even + odd)


def no_sums(k: Code, is_integer: bool) -> Val:
    return k.constant(0, WORD if is_integer else FLOAT, k.lanes)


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
