"""Emits MLIR operations on values whose sizes may be symbolic.

A Value's `shape` is always its true shape. How a Size in it is stored depends on the module:

- exact: every size was substituted, and rules see plain ints;
- padded: the axis has its bucket's largest length, and whatever lies past the true length is
  garbage, which the primitives in `hlo` keep out of every result;
- unbounded: the axis is `?`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import sympy
import torch
from jaxlib.mlir import ir

from torch_disc.kernel_ir.blocking import Blocking
from torch_disc.lowering.hlo import folding
from torch_disc.lowering.hlo.operations import OPERATIONS
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.ir.dtypes import ELEMENTS, to_numpy
from torch_disc.lowering.ir.shapes import Dim, NeedsStaticSizes, Scalar, Shape, Size, numel, substitute
from torch_disc.specs import Capabilities, Check
from torch_disc.torch_private.symbolic import ValueRanges, bound_sympy
from torch_disc.traits import Trait

Operand: TypeAlias = "Value | Scalar"
Type: TypeAlias = tuple[torch.dtype, Sequence[Dim]]


@dataclass(frozen=True)
class Sizes:
    """What a module knows about its symbols. The others are passed to it at run time."""

    exact: Mapping[sympy.Symbol, int | float] = field(default_factory=dict)
    buckets: Mapping[sympy.Symbol, tuple[int, int]] = field(default_factory=dict)  # inclusive
    unbounded: bool = False


def _binary(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        function = OPERATIONS[name]
        return function(other, self) if reflected else function(self, other)

    return method


@dataclass(frozen=True)
class Transposed:
    source: Value
    permutation: tuple[int, ...]


@dataclass(frozen=True)
class Broadcast:
    source: Value
    axes: tuple[int, ...]  # where each of the source's went


@dataclass(frozen=True)
class Reshaped:
    source: Value


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the module. Operators broadcast, and give a Python number the tensor's dtype."""

    builder: Builder
    ir: ir.Value
    dtype: torch.dtype
    shape: Shape
    origin: Transposed | Broadcast | Reshaped | None = None  # lets a consumer work on the source

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return numel(self.shape)

    def to(self, dtype: torch.dtype) -> Value:
        return OPERATIONS["convert"](self, dtype)

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {list(self.shape)})"

    def __bool__(self) -> bool:
        raise TypeError("A Value has no truth value while lowering: use hlo.where.")

    def __neg__(self) -> Value:
        return OPERATIONS["negate"](self)

    def __invert__(self) -> Value:
        return OPERATIONS["invert"](self)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)  # truncates integers
    __and__, __rand__ = _binary("and_"), _binary("and_", True)
    __or__, __ror__ = _binary("or_"), _binary("or_", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")


class Builder:
    """The state of one module while it is built, inside an MLIR context, location and insertion point."""

    def __init__(
        self, sizes: Sizes, capabilities: Capabilities, pause: Callable[[], None],
        take_anchor: Callable[[object], list[Value] | str],
    ) -> None:  # fmt: skip
        """`take_anchor` gives an anchor's results, or why it gets no kernel."""
        self.pause = pause
        self._take_anchor = take_anchor
        self.sizes = sizes
        self.capabilities = capabilities
        self.symbols: dict[sympy.Symbol, Value] = {}
        self.checks: list[Check] = []
        self.failure: Value | None = None  # the number of the first check that failed, or 0
        self.deferred_checks: list[tuple[Value, Check]] | None = None
        self.opaque_true: Value | None = None  # set inside loops, where it stands in for barriers
        self.where = ""  # the op and the user's line that are being lowered
        self.label = ""  # and that node's label in its graph, or that of the branch or loop around it
        self.unread: set[Hashable] = set()  # the graph's results that nothing reads or returns
        self.operations: list[Operation] = []  # of the present block, if kernels may replace some
        self._tensors: dict[ir.Value, Tensor] = {}
        self.kernel_calls: dict[Operation, Any] = {}  # what each placeholder of a kernel stands for
        self.rejections: dict[str, str] = {}  # why an op has no kernel, by its `where`
        self.strided_reads: set[ir.Value] = set()  # gathers at fixed steps, too large to be worth storing
        self.zero_bordered: dict[Value, tuple[Value, Shape]] = {}  # to its source, and the zeros before that
        self.batch_sizes: set[Dim] = set()  # of unpadded caches, which often hold just a few sequences
        self._records = Trait.GENERATED_KERNELS in capabilities.traits and not sizes.unbounded
        self._known: dict[ir.Value, folding.Known] = {}
        self._depth = 0  # of regions
        self._memo: dict[Hashable, Any] = {}
        self._types: dict[Hashable, ir.Type] = {}
        self._bounds: dict[Size, int] = {}
        self._specialized: dict[Size, Any] = {}

    @property
    def takes_kernels(self) -> bool:
        """Not in a branch or a loop."""
        return self._records and not self._depth

    @property
    def blocking(self) -> Blocking:
        """Only where it takes kernels."""
        assert self.capabilities.blocking
        return self.capabilities.blocking

    def offer(self, anchor: object) -> list[Value] | None:
        """The results of one of `lowering.anchors`, if a kernel takes it."""
        if not self.takes_kernels:
            return None
        if isinstance(taken := self._take_anchor(anchor), str):
            self.rejections[self.where] = taken
            return None
        return taken

    def specialize(self, value: Any) -> Any:
        """Substitute the symbols whose values this module is built for."""
        if not isinstance(value, Size):
            return value
        if value not in self._specialized:
            self._specialized[value] = substitute(value, self.sizes.exact)
        return self._specialized[value]

    def is_padded(self, size: Dim) -> bool:
        return isinstance(size, Size) and not self.sizes.unbounded

    def is_unbounded(self, *sizes: Dim) -> bool:
        return self.sizes.unbounded and any(isinstance(size, Size) for size in sizes)

    def stored(self, size: Dim) -> Dim:
        """The length that an axis of this size has in memory."""
        if not isinstance(size, Size) or self.sizes.unbounded:
            return size
        if size not in self._bounds:
            if not size.expr.free_symbols <= self.sizes.buckets.keys():
                raise NeedsStaticSizes(f"a bound on {size}")
            ranges = {symbol: ValueRanges(*bucket) for symbol, bucket in self.sizes.buckets.items()}
            upper = bound_sympy(size.expr, ranges).upper
            if not isinstance(upper, sympy.Integer):
                raise NeedsStaticSizes(f"a bound on {size}")
            self._bounds[size] = max(int(upper), 1)
        return self._bounds[size]

    def stored_shape(self, shape: Sequence[Dim]) -> Shape:
        return tuple(map(self.stored, shape))

    def tensor_type(self, dtype: torch.dtype, shape: Sequence[Dim]) -> ir.Type:
        key = (dtype, tuple(shape))
        if key not in self._types:
            unknown = ir.ShapedType.get_dynamic_size()
            lengths = [unknown if isinstance(n, Size) else n for n in self.stored_shape(shape)]
            self._types[key] = ir.RankedTensorType.get(lengths, ir.Type.parse(ELEMENTS[dtype][0]))
        return self._types[key]

    def emit_many(
        self,
        name: str,
        operands: Sequence[Value],
        results: Sequence[Type],
        bodies: Sequence[Callable[[ir.Region], None]] = (),
        **attributes: Any,
    ) -> list[Value]:
        """Emit an operation. A bare name is StableHLO's; ints, bools and int lists become attributes."""
        known = [self._known.get(x.ir) for x in operands]
        if results and folding.may_fold(name, known):
            before = [self.stored_shape(x.shape) for x in operands]
            after = [self.stored_shape(shape) for _, shape in results]
            if (i := folding.operand_to_hide(name, known, before, after, attributes)) is not None:
                operands = [*operands[:i], OPERATIONS["barrier"](operands[i]), *operands[i + 1 :]]
                known[i] = None
        operation = ir.Operation.create(
            name if "." in name else f"stablehlo.{name}",
            results=[self.tensor_type(*result) for result in results],
            operands=[operand.ir for operand in operands],
            attributes={key: _attribute(value) for key, value in attributes.items()},
            regions=len(bodies),
        )
        outer, self.operations = self.operations, []
        for index, fill in enumerate(bodies):
            fill(operation.regions[index])
        nested, self.operations = self.operations, outer
        values = [Value(self, operation.results[i], t, tuple(s)) for i, (t, s) in enumerate(results)]
        if constness := folding.known_result(name, known):
            self._known.update((x.ir, constness) for x in values)
        if self._records:
            inner = {x.ir for op in nested for x in op.results}
            inner.update(x for region in operation.regions for block in region for x in block.arguments)
            captured = [x for op in nested for x in op.operands if x.ir not in inner]
            read, made = [*map(self.tensor, operands), *captured], list(map(self.tensor, values))
            outer.append(
                Operation(
                    operation, name.rpartition(".")[2], read, made, attributes, nested, self.where, self.label
                )
            )
            for tensor in made:
                tensor.producer = outer[-1]
        return values

    def tensor(self, x: Value) -> Tensor:
        if (found := self._tensors.get(x.ir)) is None:
            found = self._tensors[x.ir] = Tensor(
                x.ir, x.dtype, tuple(map(int, self.stored_shape(x.shape))), x.shape
            )
        return found

    def value(self, x: Tensor) -> Value:
        """With its padding counted as elements."""
        return Value(self, x.ir, x.dtype, x.shape)

    def emit(
        self,
        name: str,
        operands: Sequence[Value],
        dtype: torch.dtype,
        shape: Sequence[Dim],
        **attributes: Any,
    ) -> Value:
        return self.emit_many(name, operands, [(dtype, shape)], **attributes)[0]

    def body(
        self, function: Callable[..., Value | Sequence[Value]], parameters: Sequence[Type]
    ) -> Callable[[ir.Region], None]:
        """A region for `emit_many`, made by calling `function` on its parameters."""

        def fill(region: ir.Region) -> None:
            block = region.blocks.append(*(self.tensor_type(*parameter) for parameter in parameters))
            with ir.InsertionPoint(block), self._scope():
                arguments = [
                    Value(self, block.arguments[i], t, tuple(s)) for i, (t, s) in enumerate(parameters)
                ]
                results = function(*arguments)
                self.emit_many("return", [results] if isinstance(results, Value) else results, [])

        return fill

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        # Nothing made inside is visible outside, and a reducer may use nothing from outside.
        outer, self._memo = self._memo, {}
        self._depth += 1
        try:
            yield
        finally:
            self._memo, self._depth = outer, self._depth - 1

    @contextlib.contextmanager
    def deferring_checks(self) -> Iterator[list[tuple[Value, Check]]]:
        """Collect the checks, each with what must be true, for the caller to make."""
        outer, self.deferred_checks = self.deferred_checks, []
        try:
            yield self.deferred_checks
        finally:
            self.deferred_checks = outer

    def bind(self, symbol: sympy.Symbol, value: Value) -> None:
        """Give a symbol a value that the module computes."""
        self.symbols[symbol] = value
        self._memo.clear()  # a loop's condition and its body may each bind the same symbol

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Reuse a value that was emitted earlier in this block."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def constant(self, data: Any, dtype: torch.dtype) -> Value:
        """A number, nested list or NumPy array."""
        array = to_numpy(data, dtype)

        def make() -> Value:
            tensor_type = self.tensor_type(dtype, array.shape)
            if dtype == torch.bool:
                # MLIR's raw layout of i1 differs between releases.
                return self.constant(array, torch.uint8).to(dtype) if array.size != 1 else splat(tensor_type)
            raw = array.view(np.uint16) if dtype == torch.bfloat16 else array
            value = ir.DenseElementsAttr.get(raw, type=tensor_type.element_type, shape=array.shape)
            return self.emit("constant", [], dtype, array.shape, value=value)

        def splat(tensor_type: ir.Type) -> Value:
            value = ir.DenseElementsAttr.get_splat(tensor_type, ir.BoolAttr.get(bool(array)))
            return self.emit("constant", [], dtype, array.shape, value=value)

        return self.once((dtype, array.shape, array.tobytes()), make)


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int | Size):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), int(value))
    if isinstance(value, list | tuple | range):
        return ir.DenseI64ArrayAttr.get([int(item) for item in value])
    return value
