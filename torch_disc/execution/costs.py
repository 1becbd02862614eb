"""Estimates what a region's call costs at any sizes, so that buckets are chosen before anything is built.

The unit is the time that it takes to move one byte. The figures are rough: they only have to tell padding
that is cheap from padding that is not.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from torch_disc.execution.codegen import size_function
from torch_disc.kernel_ir.cost import MULTIPLY_ADDS_PER_BYTE
from torch_disc.lowering.caches import ATTENTION, unpadded_caches
from torch_disc.lowering.ir.flops import flops, is_product
from torch_disc.lowering.ir.graph import Graph, Node, Var, leaves, map_leaves
from torch_disc.lowering.ir.shapes import Dim, Shape, Size, is_static, numel, symbols_of
from torch_disc.torch_private.symbolic import ValueRanges, bound_sympy

CALL_BYTES, PADDED_TENSOR_BYTES = 150_000, 50_000  # Python's work for a call, and for each tensor in a bucket


class Estimate(NamedTuple):
    skipping: float  # the work of generated kernels, which stop at the true sizes
    padded: float  # the work that runs over padding too
    inputs: float  # the bytes of the inputs whose sizes change
    outputs: float
    largest: float  # the bytes of the largest such tensor, intermediates included


class Costs:
    def __init__(self, body: Graph, has_kernels: bool) -> None:
        self._body = body
        self._symbols = list(leaves(body.inputs, Size))
        self._known = symbols_of(self._symbols)
        # The nodes whose kernels skip padding. Until a lowering tells, those are all that products lead to.
        self._skipping = _products_and_after(body) if has_kernels else set()
        self._are_known = not has_kernels
        self._caches = unpadded_caches(body) if has_kernels else {}
        self._count_tensors()

    def _count_tensors(self) -> None:
        """An unpadded cache costs nothing, but for attention's work on it."""
        self._unpadded = set[Var]().union(*self._caches.values())
        sides = (leaves(side, Var) for side in (self._body.inputs, self._body.outputs))
        self._changing = [_changing(var for var in side if var not in self._unpadded) for side in sides]
        self._overhead = PADDED_TENSOR_BYTES * sum(map(len, self._changing))
        if not self._caches:
            self._overhead += PADDED_TENSOR_BYTES * len(self._symbols)
        shapes = [
            [cache.tensor.shape[axis] for axis in cache.tensor.dense_order or ()] for cache in self._caches
        ]
        self.cache_lengths = symbols_of(size for shape in shapes for size in shape[1:])
        self.cache_batches = symbols_of(shape[0] for shape in shapes) - self.cache_lengths

    @property
    def has_caches(self) -> bool:
        return bool(self._caches)

    def learn_kernels(self, labels: Collection[str]) -> bool:
        """From a bucket's `Program.skipping`. Returns whether that changes the estimates."""
        skipping = {node for node, label in self._body.labels().items() if label in labels}
        if self._are_known:  # they only get fewer, so that revising a bucket comes to an end
            if self._skipping <= skipping:
                return False
            skipping &= self._skipping
        self._skipping, self._are_known = skipping, True
        if self._caches and all(node.name != ATTENTION for node in skipping):
            self._caches = {}
            self._count_tensors()
        vars(self).pop("_evaluate", None)
        return True

    def at(self, values: Sequence[Any]) -> Estimate:
        *sums, sizes = self._evaluate(*values)
        return Estimate._make([*(each / MULTIPLY_ADDS_PER_BYTE for each in sums), max(sizes, default=0)])

    def exact(self, true: Estimate) -> float:
        return CALL_BYTES + true.skipping + true.padded + true.inputs

    def bucket(self, true: Estimate, bounds: Estimate) -> float:
        """A call with the `true` sizes, in an executable that is built for `bounds`."""
        copies = 2 * (true.inputs + true.outputs)
        return CALL_BYTES + self._overhead + copies + true.skipping + bounds.padded + bounds.inputs

    @functools.cached_property
    def grows_with_sizes(self) -> bool:
        """Whether smaller sizes fit where larger ones do. `n - m` and `1000 // n` are reasons why not."""

        def bound(size: Size, low: int) -> Any:
            return bound_sympy(size.expr, dict.fromkeys(size.expr.free_symbols, ValueRanges(low, 256))).upper

        sizes = {size for var in self._tensors for size in var.tensor.shape if isinstance(size, Size)}
        return all(size.expr.is_Symbol or bound(size, 2) <= 2 * bound(size, 193) for size in sizes)

    @functools.cached_property
    def _tensors(self) -> list[Var]:
        used = dict.fromkeys(var for node in self._body.nodes for var in node.inputs + node.outputs)
        return [var for var in used if var.type and symbols_of(var.type.shape) <= self._known]

    @functools.cached_property
    def _evaluate(self) -> Any:
        known = set(self._tensors)
        # XLA fuses a pointwise op into the next. So does a kernel, unless it is a product's.
        fusing = {node for node in self._skipping if not is_product(node)}
        readers = (node for node in self._body.nodes if not _is_pointwise(node) and node not in fusing)
        stored = set(self._body.outputs).union(*(node.inputs for node in readers))
        skipping, padded = _Sum(), _Sum()
        for node in _distinct(self._body.nodes) if self._caches else self._body.nodes:
            if not known.issuperset(node.inputs + node.outputs) or not self._unpadded.isdisjoint(
                node.outputs
            ):
                continue
            if self._caches and _converts_weights(node):
                continue
            if not node.is_view and node.name not in ("aten.clone", "aten._unsafe_view"):
                work = skipping if node in self._skipping else padded
                work.add_tensors((var for var in node.outputs if var in stored or not _is_pointwise(node)), 2)
                work.add_product(node)
        sides = [_Sum().add_tensors(side).summed() for side in self._changing]
        padded_tensors = _changing(var for var in self._tensors if var not in self._unpadded)
        shapes = {(var.tensor.dtype.itemsize, *var.tensor.shape) for var in padded_tensors}
        return size_function(
            self._symbols, (skipping.summed(), padded.summed(), *sides, [*map(numel, shapes)])
        )


class _Sum(collections.Counter[Shape]):
    """Multiply-adds, as factors by shape: sympy is too slow to add them up node by node."""

    def add_tensors(self, tensors: Iterable[Var], passes: int = 1) -> _Sum:
        """A result takes two passes: one writes it, into fresh pages, and one reads it."""
        for var in tensors:
            self[var.tensor.shape] += passes * var.tensor.dtype.itemsize * MULTIPLY_ADDS_PER_BYTE
        return self

    def add_product(self, node: Node) -> None:
        if is_product(node):
            self[(flops(node) // 2,)] += 1
            self.add_tensors(var for var in node.inputs if is_static(*var.tensor.shape))  # its weights

    def summed(self) -> Dim:
        return sum(factor * numel(shape) for shape, factor in self.items())


def batch_symbols(graph: Graph) -> set[sympy.Symbol]:
    """The symbols in the first axis of an input whose other axes change too."""
    shapes = [var.tensor.shape for var in leaves(graph.inputs, Var) if var.type]
    firsts = [(symbols_of(shape[:1]), symbols_of(shape[1:])) for shape in shapes]
    return set().union(*(first for first, rest in firsts if rest)).difference(*(rest for _, rest in firsts))


def _distinct(nodes: Iterable[Node]) -> Iterable[Node]:
    """XLA computes once what each layer repeats, such as the float form of a mask as long as the cache."""
    firsts: dict[str, Node] = {}
    numbers: dict[Var, int] = {}

    def numbered(x: Any) -> Any:
        return f"%{numbers.setdefault(x, id(x))}" if isinstance(x, Var) else x

    for node in nodes:
        key = id(node) if node.subgraphs else (node.op, map_leaves(numbered, (node.args, dict(node.kwargs))))
        first = firsts.setdefault(repr(key), node)
        numbers.update(zip(node.outputs, map(id, first.outputs), strict=False))
    return firsts.values()


def _converts_weights(node: Node) -> bool:
    """A product's kernel does that as it reads them. Counted, it would hide the cost of padding."""
    is_elementwise = node.name == "aten._to_copy" or _is_pointwise(node)
    return is_elementwise and not _changing(node.outputs)


def _changing(tensors: Iterable[Var]) -> list[Var]:
    return [var for var in tensors if not is_static(*var.tensor.shape)]


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.op, "tags", ())


def _products_and_after(body: Graph) -> set[Node]:
    reached, nodes = set[Var](), set[Node]()
    for node in body.nodes:
        sums_padding = not _changing(var for var in node.outputs if var.type)  # as a weight's gradient does
        if not sums_padding and (is_product(node) or not reached.isdisjoint(node.inputs)):
            reached.update(node.outputs)
            nodes.add(node)
    return nodes
