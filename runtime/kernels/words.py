"""Products whose instructions take two or four steps along K at once.

Those steps fill a word as wide as a float32, so every form packs and moves it as one, in a shorter product.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace

from torch_disc.kernel_ir.accesses import BFLOAT16_PAIR, BIASED_QUAD, INT8_PAIR, INT8_QUAD, Access, Mode
from torch_disc.kernel_ir.expressions import Apply
from torch_disc.kernel_ir.stages import Arithmetic, Factor, Gemm
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import FLOAT, SHORT, WORD, Code, Int, Val
from torch_disc.runtime.kernels.formulas import Matrix
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.tiles import QUAD_BIAS

STEPS = {INT8_PAIR: 2, BFLOAT16_PAIR: 2, INT8_QUAD: 4, BIASED_QUAD: 4}
_CHAINS = 4  # of sums that overlap


def in_words(gemm: Gemm, steps: int) -> Gemm:
    def joined(factor: Factor, quad: str = BIASED_QUAD) -> Factor:
        if gemm.arithmetic is Arithmetic.BFLOAT16 and not factor.stored_as("bfloat16"):
            return Factor((*factor.terms, Apply(BFLOAT16_PAIR, ())), True, factor.columns // steps)
        [access] = factor.terms
        assert isinstance(access, Access) and factor.along_k
        dtype = quad if steps == 4 else INT8_PAIR if access.dtype == "int8" else BFLOAT16_PAIR
        return Factor(
            (replace(access, dtype=dtype, columns=(Mode(0, steps),)),), True, factor.columns // steps
        )

    branches = tuple(replace(branch, weights=tuple(map(joined, branch.weights))) for branch in gemm.branches)
    return replace(gemm, k=gemm.k // steps, a=joined(gemm.a, INT8_QUAD), branches=branches)


def word_of(gemm: Gemm) -> str:
    """What four bytes of its packed A hold."""
    return gemm.a.kind if gemm.a.kind in STEPS else "float32"


def steps_per_column(factor: Factor) -> int:
    """Of its accesses. Those of a word that is computed still count single steps."""
    return 2 if factor.terms[-1] == Apply(BFLOAT16_PAIR, ()) else 1


def stored_words(factor: Factor) -> Access | None:
    """Its memory, if a microkernel can take its words from there."""
    last = factor.terms[-1]
    if isinstance(last, Access) and last.dtype in (BFLOAT16_PAIR, INT8_QUAD):
        return last
    return factor.stored_as("float32")


def is_integer(word: str) -> bool:
    return word in (INT8_PAIR, INT8_QUAD)


def no_sums(k: Code, word: str) -> Val:
    return k.constant(0, WORD if is_integer(word) else FLOAT, k.lanes)


def multiply_add(k: Code, word: str, a: Val, weight: Val, total: Val) -> Val:
    if word == INT8_QUAD:
        return k.add_byte_products(weight, a, total)
    if word == INT8_PAIR:  # LLVM makes two instructions of this, or one with VNNI
        products = k.cast(k.bits(a, SHORT), WORD) * k.cast(k.bits(weight, SHORT), WORD)
        even, odd = (k.shuffle(products, products, range(i, products.lanes, 2)) for i in (0, 1))
        return total + (even + odd)
    return k.add_bfloat16_products(a, weight, total) if word == BFLOAT16_PAIR else k.fma(a, weight, total)


def excess(k: Kernel, gemm: Gemm, batch: Int, row: Int) -> Val | None:
    """What each of a row's sums has too much, if the weights are read with a bias."""
    if word_of(gemm) != INT8_QUAD:
        return None
    totals = [k.variable(no_sums(k, INT8_QUAD)) for _ in range(_CHAINS)]
    bias = k.constant(QUAD_BIAS, WORD, k.lanes)
    read = Matrix(k, gemm.a.terms, batch).row(row).reader(lanes=_CHAINS * k.lanes)
    for step, ragged in vectors.runs(k, gemm.k, lanes=_CHAINS * k.lanes):
        words = read(step, ragged)
        for i, total in enumerate(totals):
            part = k.shuffle(words, words, range(i * k.lanes, (i + 1) * k.lanes))
            total.value = k.add_byte_products(bias, part, total.value)
    return vectors.folded(k, functools.reduce(operator.add, (x.value for x in totals)), operator.add)
