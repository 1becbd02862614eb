"""Up to four rows: the time goes to reading the weight, so it is read once, in its own order and type."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from torch_disc.kernel_specs import ITEM_BYTES, Access, Apply, Branch, Factor, Product, Term
from torch_disc.runtime.kernels import vectors
from torch_disc.runtime.kernels.code import BYTE, FLOAT, WORD, Int, Val, Variable, ceil_div, round_up
from torch_disc.runtime.kernels.formulas import Batch, Line
from torch_disc.runtime.kernels.int4 import Int4
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.pairs import multiply_add, no_sums, word_of
from torch_disc.runtime.kernels.processors import CACHE_LINE
from torch_disc.runtime.kernels.products import parts

DEEPEST = 1 << 16
DOT_BLOCK = 32  # features of a task, where each is a run of the weight's memory
WIDEST_BLOCK = 2048  # and where they lie side by side
TOGETHER = 4  # lines of the weight
AHEAD = 4096  # bytes of the weight that are on their way from memory
MOST_VECTORS = 4  # of a line, in one turn of the loop
HALVES = ("bfloat16", "float16")


def _is_half(product: Product) -> bool:
    last = product.x.terms[-1]
    return product.is_bfloat16 or getattr(last, "dtype", getattr(last, "op", "")) in HALVES


def fits(product: Product) -> bool:
    return product.x.along_depth and product.depth <= DEEPEST


def write(k: Kernel, product: Product) -> None:
    Thin(k, product).write()


class _Weight:
    """A weight along the depth, as an inner term times a scale that is the same within a run of columns."""

    def __init__(self, factor: Factor, is_half: bool) -> None:
        self.terms: Sequence[Term] = factor.terms
        accesses = [term for term in factor.terms if isinstance(term, Access)]
        sizes = (access.columns[-1].size for access in accesses if len(access.columns) > 1)
        self.run = math.gcd(*(size for size in sizes if isinstance(size, int)))  # 0: the whole line
        self.varies: list[bool] = []  # within a run
        for term in factor.terms:
            is_read = isinstance(term, Access) and bool(term.columns and term.columns[-1].stride)
            self.varies.append(is_read or any(self.varies[i] for i in getattr(term, "operands", ())))
        self.inner = len(factor.terms) - 1
        self.scale: int | None = None
        if all(term.dtype in ("int8", "uint8") for term in accesses if self.varies[factor.terms.index(term)]):
            self._factor_out(is_half)

    def _factor_out(self, is_half: bool) -> None:
        """Rounding each dequantized element would take longer than all the rest. A half product skips it."""
        terms = self.terms

        def unrounded(number: int) -> int:
            term = terms[number]
            return term.operands[0] if is_half and isinstance(term, Apply) and term.op in HALVES else number

        last = terms[unrounded(self.inner)]
        if isinstance(last, Apply) and last.op == "multiply":
            scale, inner = sorted(last.operands, key=self.varies.__getitem__)
            if not self.varies[scale]:
                self.inner, self.scale = unrounded(inner), scale


class Thin:
    def __init__(self, k: Kernel, product: Product) -> None:
        assert isinstance(product.rows.count, int)
        self.k, self.product, self.rows = k, product, range(product.rows.count)
        self.word = word_of(product)
        self.weights = [weight for branch in product.branches for weight in branch.weights]
        self.x = [k.scratch(4 * round_up(product.depth, k.lanes)) for _ in self.rows]
        most = max(len(branch.weights) for branch in product.branches)
        self.sums = [[k.scratch(4 * WIDEST_BLOCK) for _ in self.rows] for _ in range(most)]
        self.packed = [int4 for weight in self.weights if (int4 := Int4.of(weight.terms))]
        # For each size of an int4 group, the sums of x's groups.
        self.group_sums = {
            size: [k.scratch(4 * product.depth // size) for _ in self.rows]
            for size in sorted({int4.group for int4 in self.packed})
        }
        self.is_finite = k.variable(k.index(0).eq(0))  # all of those sums
        if self.packed:
            self.low_bits = k.scratch(4)  # LLVM would apply a constant mask to bytes, and widen them twice
            k.store(self.low_bits, k.constant(15, WORD))

    def write(self) -> None:
        k, product, batches = self.k, self.product, self.k.number(self.product.batches.count)
        size: Int = math.lcm(DOT_BLOCK, *(int4.block for int4 in self.packed))
        if not all(weight.along_depth or Int4.of(weight.terms) for weight in self.weights):
            share = ceil_div(parts.block_count(product, 1), ceil_div(k.workers, k.max(batches, 1)))
            size = k.min(round_up(share, size), WIDEST_BLOCK // size * size)
        blocks, held = parts.block_count(product, size), k.variable(-1)
        for task in k.tasks(batches * blocks):
            batch = k.index(k.place(product.batches, task // blocks))
            with k.when(held.value.ne(batch)):
                self.copy_rows(batch)
                held.value = batch
            for branch, first, count in parts.blocks_of(k, product, task % blocks, size):
                self.task(branch, batch, first, count)

    def task(self, branch: Branch, batch: Int, first: Val, count: Val, top: Int = 0) -> None:
        sums = self.sums[: len(branch.weights)]
        for weight, own in zip(branch.weights, sums, strict=True):
            if int4 := Int4.of(weight.terms):
                self.nibbles(weight, int4, first, count, own)
            elif weight.along_depth:
                self.dots(weight, batch, first, count, own)
            else:
                self.scaled_lines(weight, batch, first, count, own, 2 * TOGETHER)
        epilogue = parts.Epilogue(self.k, branch, batch)
        for row in self.rows:
            epilogue(top + row, first, count, [own[row] for own in sums])

    def copy_rows(self, batch: Int, top: Int = 0) -> None:
        k, depth, x = self.k, self.product.depth, Batch(self.k, self.product.x.terms, batch)
        for row, target in enumerate(self.x):
            parts.copy_line(k, x, top + row, 0, depth, depth, target)
            for size, sums in self.group_sums.items():
                for group in k.range(0, depth // size):
                    total = vectors.folded(k, k.load(target + group * (4 * size), FLOAT, size), operator.add)
                    k.store(sums[row] + group * 4, total)
                    self.is_finite.value &= (total * 0).eq(0)

    def dots(self, factor: Factor, batch: Int, first: Val, count: Val, sums: list[Val]) -> None:
        k, source, depth = self.k, Batch(self.k, factor.terms, batch), self.product.depth
        together = min(TOGETHER, k.processor.registers // 2 // len(self.rows))
        weight, access = _Weight(factor, _is_half(self.product)), parts.bulk(factor)
        item = ITEM_BYTES[access.dtype] * k.number(access.columns[0].stride) if access else 4
        span = math.gcd(weight.run, min(max(CACHE_LINE // item, k.lanes), MOST_VECTORS * k.lanes))
        whole = depth // span * span
        for feature in k.range(0, count, together):
            lines = [source.line(first + k.min(feature + i, count - 1)) for i in range(together)]
            totals = [[k.variable(no_sums(k, self.word)) for _ in self.rows] for _ in lines]
            for start, stop, length in ((0, whole, span), (whole, depth, depth - whole)):
                for step in k.range(start, stop, span):
                    if access:  # the lines that follow are one run, as a rule
                        line_bytes = parts.bytes_of(access, k.number(access.lines[-1].stride))
                        ahead = lines[0].starts[access] + (line_bytes + step * item) * together
                        for part in range(0, together * length * item, CACHE_LINE):
                            k.prefetch(ahead + (AHEAD + part))
                    for line, own in zip(lines, totals, strict=True):
                        self.add_span(weight, line, step, length, own)
            for i, own in enumerate(totals):
                for at, total in zip(sums, own, strict=True):
                    k.store(at + (feature + i) * 4, vectors.folded(k, total.value, operator.add))

    def add_span(self, weight: _Weight, line: Line, step: Int, length: int, totals: list[Variable]) -> None:
        """`length` columns of one line, all within one run."""
        k, head = self.k, line.at(step)
        found = [total.value if weight.scale is None else k.floats(-0.0) for total in totals]
        for offset in range(0, length, k.lanes):
            ragged = length - offset if length - offset < k.lanes else None
            vector = line.at(step + offset, ragged)
            for number in (number for number, varies in enumerate(weight.varies) if not varies):
                vector.known[number] = functools.partial(head.__getitem__, number)
            values = vector[weight.inner]
            if ragged:  # a formula may make anything of the lanes past the end
                values = k.select(k.first_lanes(ragged, k.lanes), values, 0)
            rows = [k.load(at + (step + offset) * 4, FLOAT, k.lanes, ragged) for at in self.x]
            found = [
                multiply_add(k, self.word, row, values, so_far)
                for row, so_far in zip(rows, found, strict=True)
            ]
        for total, part in zip(totals, found, strict=True):
            total.value = part if weight.scale is None else k.fma(part, head[weight.scale], total.value)

    def clear(self, count: Val, sums: list[Val]) -> None:
        for feature in self.k.range(0, count, self.k.lanes):
            for at in sums:
                self.k.store(at + feature * 4, self.k.floats(0))

    def scaled_lines(
        self, weight: Factor, batch: Int, first: Val, count: Val, sums: list[Val], most: int
    ) -> None:
        k, source, depth = self.k, Batch(self.k, weight.terms, batch), self.product.depth
        self.clear(count, sums)
        whole = depth // most * most
        for start, stop, together in ((0, whole, most), (whole, depth, 1)):
            for step in k.range(start, stop, together):
                lines = [source.line(step + i) for i in range(together)]
                factors = [[k.splat(k.load(at + (step + i) * 4)) for i in range(together)] for at in self.x]
                for feature, ragged in vectors.runs(k, count, weight.columns, k.lanes):
                    values = [line.read(first + feature, ragged) for line in lines]
                    for at, own in zip(sums, factors, strict=True):
                        total = own[0] * values[0]
                        for factor, value in zip(own[1:], values[1:], strict=True):
                            total = k.fma(factor, value, total)
                        k.store(at + feature * 4, total + k.load(at + feature * 4, FLOAT, k.lanes))

    def nibbles(self, weight: Factor, int4: Int4, first: Val, count: Val, sums: list[Val]) -> None:
        """The codes are summed as they are, and each group's offset, scale and zero are applied after."""
        k, source = self.k, Batch(self.k, weight.terms, 0)
        with k.when(~self.is_finite.value):  # that would turn an infinity into NaN
            self.scaled_lines(weight, 0, first, count, sums, 1)
        with k.when(self.is_finite.value):
            self.clear(count, sums)
            size = (
                int4.block // 2
            )  # in bytes; of these, as many are taken at a time as leave the sums in registers
            lanes = math.gcd(
                size, k.lanes * (1 << (k.processor.registers // 4 // len(self.rows)).bit_length() - 1)
            )
            for feature in k.range(0, count, int4.block):
                for group in k.range(0, self.product.depth // int4.group):
                    starts = source.line(group * int4.group).starts
                    codes = starts[int4.codes] + (first + feature) * (self.product.depth // 2)
                    scales = starts[int4.scales] + parts.bytes_of(int4.scales, 2 * (first + feature))
                    for part in range(0, parts.bytes_of(int4.scales, 2 * int4.block), CACHE_LINE):
                        k.prefetch(scales + (parts.bytes_of(int4.scales, 2 * int4.block) + part))
                    for byte in k.range(0, size, lanes):
                        found = self.code_sums(int4, codes + byte, group, lanes)
                        for row, (low, high) in enumerate(found):
                            own = sums[row] + feature * 4
                            x_sum = k.splat(k.load(self.group_sums[int4.group][row] + group * 4), lanes)
                            for column, coded in self.by_feature(int4, byte, low, high):
                                at = scales + parts.bytes_of(int4.scales, 2 * column)
                                scale, zero = int4.scale_and_zero(k, at, lanes)
                                total = k.fma(x_sum, zero, k.load(own + column * 4, FLOAT, lanes))
                                k.store(
                                    own + column * 4, k.fma(k.fma(x_sum, -int4.OFFSET, coded), scale, total)
                                )

    def code_sums(self, int4: Int4, codes: Val, group: Int, lanes: int) -> list[tuple[Val, Val]]:
        """For each row, a group's sums with the low and with the high codes of `lanes` bytes.

        A whole byte is the low code plus 16 times the high one, so the high one need not be taken out.
        """
        k, size = self.k, int4.block // 2
        chains = 2 if 4 * len(self.rows) * lanes <= k.lanes * k.processor.registers // 2 else 1
        totals = [
            [[k.variable(k.floats(0, lanes)) for _ in range(2)] for _ in self.rows] for _ in range(chains)
        ]
        low_bits = k.splat(k.load(self.low_bits, WORD), lanes)
        steps = math.gcd(int4.group, max(CACHE_LINE // size, chains))
        for step in k.range(0, int4.group, steps):
            for part in range(0, steps * size, CACHE_LINE):
                k.prefetch(codes + (step * size + AHEAD + part))
            for i in range(steps):
                whole = k.cast(k.load(codes + (step + i) * size, BYTE, lanes), WORD, signed=False)
                values = [k.cast(x, FLOAT) for x in (whole & low_bits, whole)]
                for at, own in zip(self.x, totals[i % chains], strict=True):
                    factor = k.splat(k.load(at + (group * int4.group + step + i) * 4), lanes)
                    for value, total in zip(values, own, strict=True):
                        total.value = k.fma(factor, value, total.value)
                k.keep_order()
        found = []
        for row in self.rows:
            low, whole = (functools.reduce(operator.add, (c[row][i].value for c in totals)) for i in (0, 1))
            found.append((low, (whole - low) * (1 / 16)))
        return found

    def by_feature(self, int4: Int4, byte: Int, low: Val, high: Val) -> list[tuple[Int, Val]]:
        """The same sums as two runs of features, each with its place in the block."""
        if int4.in_halves:
            return [(byte, low), (byte + int4.block // 2, high)]
        lanes = low.lanes
        order = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
        return [(2 * byte + i, self.k.shuffle(low, high, order[i : i + lanes])) for i in (0, lanes)]
