"""Attention whose scores and mask are formulas. A tile with nothing visible is skipped."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_disc.kernel_specs import Access, Term
from torch_disc.kernel_specs.language import FlexAttention
from torch_disc.runtime.kernels import elementary
from torch_disc.runtime.kernels.attention import Tiled
from torch_disc.runtime.kernels.code import BOOL, BYTE, Val
from torch_disc.runtime.kernels.formulas import Batch, Line
from torch_disc.runtime.kernels.heads import Head
from torch_disc.runtime.kernels.kernel import Kernel


def write_flex_attention(k: Kernel, flex: FlexAttention) -> None:
    _Flex(k, flex).write()


class _Flex(Tiled):
    def __init__(self, k: Kernel, flex: FlexAttention) -> None:
        super().__init__(k, flex.attention)
        self.flex, self.is_staged = flex, k.variable(k.constant(False, BOOL))
        self.accesses += tuple(term for term in (*flex.score, *flex.is_visible) if isinstance(term, Access))

    def line(self, terms: Sequence[Term], head: Head, key: Val) -> Line:
        starts = {term: head.address(term, key) for term in terms if isinstance(term, Access)}
        return Line(Batch(self.k, terms, 0), starts)

    def stage(self, head: Head, first: Val, count: Val) -> None:
        """Not before a query sees one of these keys."""
        self.is_staged.value = False

    def attend(self, head: Head, position: Val, query: Val, first_key: Val, keys: Val) -> None:
        k = self.k
        seen = k.variable(k.constant(0, BYTE, self.panel))
        for key in k.range(first_key, first_key + keys):
            visible = self.line(self.flex.is_visible, head, key).at(position, lanes=self.panel)
            seen.value |= k.cast(visible[len(self.flex.is_visible) - 1], BYTE)
        with k.when(k.any(seen.value.ne(0))):
            with k.when(~self.is_staged.value):
                super().stage(head, first_key, keys)
                self.is_staged.value = True
            super().attend(head, position, query, first_key, keys)

    def add_mask(self, head: Head, position: Val, first_key: Val, keys: Val) -> None:
        k = self.k
        for key in k.range(0, keys):
            score, mask = (
                self.line(own, head, first_key + key) for own in (self.flex.score, self.flex.is_visible)
            )
            for half in self.halves:
                at, column = self.scores + key * self.stride + half, position + half // 4
                vector = score.at(column)
                vector.computed = [self.load(at)]
                k.store(at, k.select(mask.read(column), vector[len(score.terms) - 1], -math.inf))

    def logsumexp(self, top: Val, total: Val) -> Val:
        return self.k.select(total.eq(0), -math.inf, top + elementary.log(self.k, total))
