"""Products whose instructions take two steps of the depth at once.

A pair is as wide as a float32, so every form packs and moves it as one, in a product of half the depth.
"""

from __future__ import annotations

from dataclasses import replace

from torch_disc.kernel_specs import Access, Digit, Factor, Height, Product
from torch_disc.runtime.kernels.code import FLOAT, SHORT, WORD, Code, Val
from torch_disc.runtime.kernels.processors import Processor

INT8_PAIR, BFLOAT16_PAIR = "int8 pair", "bfloat16 pair"  # the first is widened to two int16


def in_pairs(product: Product, processor: Processor) -> Product:
    """The same product, in pairs if it can be."""
    factors = [product.x, *(weight for branch in product.branches for weight in branch.weights)]
    is_tiled = product.height != Height.THIN and product.window is None
    if not (
        product.is_integer or (processor.multiplies_bfloat16 and is_tiled and all(map(_has_pairs, factors)))
    ):
        return product

    def paired(factor: Factor) -> Factor:
        [access] = factor.terms
        assert isinstance(access, Access) and factor.along_depth
        return Factor(
            (replace(access, dtype=f"{access.dtype} pair", columns=(Digit(0, 2),)),),
            True,
            factor.columns // 2,
        )

    branches = tuple(
        replace(branch, weights=tuple(map(paired, branch.weights))) for branch in product.branches
    )
    return replace(product, depth=product.depth // 2, x=paired(product.x), branches=branches)


def _has_pairs(factor: Factor) -> bool:
    match factor.terms:
        case (Access(dtype="bfloat16", columns=(Digit(stride=1),)),):
            return factor.along_depth and factor.columns % 2 == 0
    return False


def word_of(product: Product) -> str:
    """What four bytes of its packed factors hold."""
    dtype = getattr(product.x.terms[-1], "dtype", "")
    return dtype if dtype in (INT8_PAIR, BFLOAT16_PAIR) else "float32"


def no_sums(k: Code, word: str) -> Val:
    return k.constant(0, WORD if word == INT8_PAIR else FLOAT, k.lanes)


def multiply_add(k: Code, word: str, x: Val, y: Val, total: Val) -> Val:
    if word == INT8_PAIR:  # LLVM makes two instructions of this, or one with VNNI
        products = k.cast(k.bits(x, SHORT), WORD) * k.cast(k.bits(y, SHORT), WORD)
        even, odd = (k.shuffle(products, products, range(i, products.lanes, 2)) for i in (0, 1))
        return total + (even + odd)
    return k.add_bfloat16_products(x, y, total) if word == BFLOAT16_PAIR else k.fma(x, y, total)
