"""Writes LLVM's text. No other file spells out an instruction.

A number that is known while generating stays a Python int, and takes the type of the value beside it.
"""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch_disc.runtime.kernels.processors import Processor

FLOAT, HALF, BOOL, BYTE, SHORT, WORD, INDEX, POINTER = "float", "half", "i1", "i8", "i16", "i32", "i64", "ptr"
VOID, BFLOAT, DOUBLE = "void", "bfloat", "double"
BYTES = {FLOAT: 4, HALF: 2, BFLOAT: 2, BYTE: 1, SHORT: 2, WORD: 4, INDEX: 8, POINTER: 8, DOUBLE: 8}
_MANGLED = {FLOAT: "f32", HALF: "f16", DOUBLE: "f64"}
_COMPARISONS = {
    "EQ": ("oeq", "eq"), "NE": ("une", "ne"), "LT": ("olt", "slt"),
    "LE": ("ole", "sle"), "GT": ("ogt", "sgt"), "GE": ("oge", "sge"),
}  # fmt: skip

_X86_FLUSH_BITS = 1 << 15 | 1 << 6  # of MXCSR: FTZ for results, and DAZ for operands
_ARM_FLUSH_BIT = 1 << 24  # of FPCR: FZ

Int: TypeAlias = "int | Val"


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Callable[[Val, Any], Val]:
    def apply(self: Val, other: Any) -> Val:
        k = self.code
        if self.element == POINTER:  # an offset in bytes
            offset = k.index(other)
            return k.emit(POINTER, self.lanes or offset.lanes, f"getelementptr i8, {self}, {offset}")
        self = k.as_wide_as(other, self)
        left, right = (k.like(self, other), self) if reflected else (self, k.like(self, other))
        name = on_floats if self.element in _MANGLED else on_integers
        return k.emit(self.element, self.lanes, f"{name} {left}, {right.name}")

    return apply


def _comparison(direction: str) -> Callable[[Val, Any], Val]:
    return lambda self, other: self.code.compare(direction, self, other)


@dataclass(frozen=True, eq=False)
class Val:
    """A scalar, or a vector of `lanes`. Integers divide and shift as unsigned, and compare as signed."""

    code: Code
    element: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return _type(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the kernel runs: use `when` or `select`.")

    def __neg__(self) -> Val:
        return self.code.emit(FLOAT, self.lanes, f"fneg {self}") if self.element == FLOAT else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", True)
    __floordiv__, __rfloordiv__ = _operator("", "udiv"), _operator("", "udiv", True)
    __mod__, __rmod__ = _operator("", "urem"), _operator("", "urem", True)
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("LT", "LE", "GT", "GE"))
    eq, ne = _comparison("EQ"), _comparison("NE")


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, first: Val) -> None:
        self._first, self._place = first, first.code.stack(BYTES.get(first.element, 1) * (first.lanes or 1))
        self.value = first

    @property
    def value(self) -> Val:
        first = self._first
        return first.code.emit(first.element, first.lanes, f"load {first.type}, {self._place}")

    @value.setter
    def value(self, new: Any) -> None:
        self._first.code.write(f"store {self._first.code.like(self._first, new)}, {self._place}")


class Module:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._functions: dict[Hashable, Code] = {}
        self._globals: dict[str, str] = {}

    def function(self, name: str, result: str, parameters: Sequence[str], public: bool = False) -> Code:
        return self.add(Code(self, name, result, parameters, public))

    def add(self, code: Code) -> Code:
        self._functions[code.address.name] = code
        return code

    def subroutine(self, key: Hashable, parameters: Sequence[str], write: Callable[..., None]) -> Val:
        """The function that `write(code, *parameters)` fills, made once for each key."""
        if key not in self._functions:
            code = Code(self, f"{write.__name__}.{len(self._functions)}", VOID, parameters, False)
            self._functions[key] = code
            write(code, *code.parameters)
            code.finish()
        return self._functions[key].address

    def declare(self, name: str, text: str) -> None:
        self._globals[name] = text

    def __str__(self) -> str:
        bits = self.processor.blocking.lanes * 32
        attributes = f'nounwind noinline "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        parts = [*self._globals.values(), *map(str, self._functions.values())]
        return "\n".join([*parts, f"attributes #0 = {{ {attributes} }}"])


class Code:
    """One function, while it is written."""

    def __init__(self, module: Module, name: str, result: str, types: Sequence[str], public: bool) -> None:
        self.module, self.processor, self.lanes = module, module.processor, module.processor.blocking.lanes
        self.parameters = [Val(self, element, 0, f"%p{i}") for i, element in enumerate(types)]
        self.address = Val(self, POINTER, 0, f"@{name}")
        linkage = "" if public else "internal "
        self._head = f"define {linkage}{result} @{name}({', '.join(map(str, self.parameters))}) #0 {{"
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._hoisted: dict[Hashable, Val] = {}

    def __str__(self) -> str:
        return "\n".join([self._head, *self._entry, *self._lines, "}"])

    def write(self, line: str) -> None:
        self._lines.append(line)

    def emit(self, element: str, lanes: int, instruction: str) -> Val:
        result = Val(self, element, lanes, f"%v{next(self._numbers)}")
        self.write(f"{result.name} = {instruction}")
        return result

    def once(self, key: Hashable, make: Callable[[], Val]) -> Val:
        """A value that is computed at the function's start, with no branch."""
        if key not in self._hoisted:
            lines, self._lines = self._lines, self._entry
            self._hoisted[key] = make()
            self._lines = lines
        return self._hoisted[key]

    # Values

    def constant(self, number: Any, element: str, lanes: int = 0) -> Val:
        """A number, or a sequence with one for each lane."""
        if isinstance(number, Sequence):
            items = ", ".join(f"{element} {_literal(item, element)}" for item in number)
            return Val(self, element, len(number), f"<{items}>")
        literal = _literal(number, element)
        return Val(self, element, lanes, f"splat ({element} {literal})" if lanes else literal)

    def index(self, number: Int) -> Val:
        return number if isinstance(number, Val) else self.constant(number, INDEX)

    def truth(self, condition: Val | bool) -> Val:
        return condition if isinstance(condition, Val) else self.constant(condition, BOOL)

    def floats(self, number: float, lanes: int | None = None) -> Val:
        return self.constant(number, FLOAT, lanes or self.lanes)

    def like(self, model: Val, value: Any) -> Val:
        if not isinstance(value, Val):
            return self.constant(value, model.element, model.lanes)
        return self.splat(value, model.lanes) if model.lanes and not value.lanes else value

    def as_wide_as(self, other: Any, x: Val) -> Val:
        """A scalar beside a vector stands in each of its lanes."""
        return self.like(other, x) if isinstance(other, Val) else x

    def variable(self, first: Int) -> Variable:
        return Variable(self.index(first))

    def compare(self, direction: str, x: Val, y: Any) -> Val:
        on_floats, on_integers = _COMPARISONS[direction]
        x = self.as_wide_as(y, x)
        name = f"fcmp {on_floats}" if x.element == FLOAT else f"icmp {on_integers}"
        return self.emit(BOOL, x.lanes, f"{name} {x}, {self.like(x, y).name}")

    def select(self, condition: Val | bool, yes: Any, no: Any) -> Any:
        if not isinstance(condition, Val):
            return yes if condition else no
        model = self.as_wide_as(condition, yes if isinstance(yes, Val) else self.index(no))
        choices = f"{self.like(model, yes)}, {self.like(model, no)}"
        return self.emit(model.element, model.lanes, f"select {condition}, {choices}")

    def min(self, x: Any, y: Any) -> Any:
        """y if either is NaN, as in x86's own instruction."""
        return self.select(x < y, x, y)

    def max(self, x: Any, y: Any) -> Any:
        return self.select(x > y, x, y)

    def divmod(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Of indices. No processor divides vectors of integers, but below 2^52 a double gives the same."""
        if not (isinstance(x, Val) and x.lanes):
            return x // y, x % y
        quotient = self.cast(self.cast(x, DOUBLE) / self.cast(self.index(y), DOUBLE), INDEX)
        return quotient, x - quotient * y

    def cast(self, x: Val, element: str, signed: bool = True) -> Val:
        """The same number in another type."""
        if x.element == element:
            return x
        is_wider = BYTES[element] > BYTES.get(x.element, 0)
        if x.element in _MANGLED:
            name = ("fpext" if is_wider else "fptrunc") if element in _MANGLED else "fptosi"
        elif element in _MANGLED:
            name = "sitofp" if signed else "uitofp"
        else:
            name = ("sext" if signed else "zext") if is_wider else "trunc"
        return self.emit(element, x.lanes, f"{name} {x} to {_type(element, x.lanes)}")

    def bits(self, x: Val, element: str) -> Val:
        """The same bytes as another type."""
        lanes = x.lanes * BYTES[x.element] // BYTES[element]
        return self.emit(element, lanes, f"bitcast {x} to {_type(element, lanes)}")

    def intrinsic(self, name: str, *operands: Any) -> Val:
        """One of LLVM's whose operands and result have one type, such as "fma" or "sqrt"."""
        model = next(x for x in operands if isinstance(x, Val))
        values = [self.like(model, x) for x in operands]
        return self.call(
            f"llvm.{name}.{_mangled(model.element, model.lanes)}", values, model.element, model.lanes
        )

    def fma(self, x: Any, y: Any, z: Any) -> Val:
        return self.intrinsic("fma", x, y, z)

    def add_bfloat16_products(self, x: Val, y: Val, total: Val) -> Val:
        """Each lane of x and y holds two bfloat16. Only where the processor `multiplies_bfloat16`."""
        operands = [total, self.bits(x, BFLOAT), self.bits(y, BFLOAT)]
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", operands, FLOAT, total.lanes)

    def add_byte_products(self, unsigned: Val, signed: Val, total: Val) -> Val:
        """Each lane of the two holds four bytes. Only where the processor `multiplies_bytes`."""
        operands = [total, self.bits(unsigned, WORD), self.bits(signed, WORD)]
        return self.call("llvm.x86.avx512.vpdpbusd.512", operands, WORD, total.lanes)

    def amx(self, name: str, registers: Sequence[int], *operands: Int) -> None:
        """An instruction, with its registers by number. Only where the processor `has_amx`."""
        self.call(f"llvm.x86.{name}", [*(self.constant(number, BYTE) for number in registers), *operands])

    # Lanes

    def splat(self, x: Val, lanes: int | None = None) -> Val:
        one = self.emit(x.element, 1, f"insertelement {_type(x.element, 1)} poison, {x}, i32 0")
        return self.shuffle(one, one, [0] * (lanes or self.lanes))

    def shuffle(self, x: Val, y: Val, picks: Sequence[int]) -> Val:
        """Lanes of x, followed by y, by number."""
        return self.emit(x.element, len(picks), f"shufflevector {x}, {y}, {self.constant(list(picks), WORD)}")

    def lane(self, x: Val, number: int) -> Val:
        return self.emit(x.element, 0, f"extractelement {x}, i32 {number}")

    def first_lanes(self, count: Int, lanes: int) -> Val:
        return self.constant(range(lanes), WORD) < self.cast(self.index(self.min(count, lanes)), WORD)

    def any(self, truths: Val) -> Val:
        return self.call(f"llvm.vector.reduce.or.v{truths.lanes}i1", [truths], BOOL)

    # Memory

    def stack(self, size: int) -> Val:
        return self.once(object(), lambda: self.emit(POINTER, 0, f"alloca [{size} x i8], align 64"))

    def load(self, address: Val, element: str = FLOAT, lanes: int = 0, count: Int | None = None) -> Val:
        """With a `count`, no memory past that many elements is touched, and the other lanes are zero."""
        if isinstance(count, Val):
            operands = [address, self.first_lanes(count, lanes), self.constant(0, element, lanes)]
            return self._masked("load", operands, element, lanes)
        size = min(count or lanes, lanes)
        x = self.emit(element, size, f"load {_type(element, size)}, {address}, align 1")
        return x if size == lanes else self.shuffle(x, self.like(x, 0), [min(i, size) for i in range(lanes)])

    def gather(self, start: Val, offsets: Val, element: str) -> Val:
        """The element at each of a vector of offsets, in bytes."""
        lanes = offsets.lanes
        every, unused = self.constant(True, BOOL, lanes), self.constant(0, element, lanes)
        function = f"llvm.masked.gather.{_mangled(element, lanes)}.v{lanes}p0"
        return self.call(function, [start + offsets, self.constant(1, WORD), every, unused], element, lanes)

    def store(self, address: Val, value: Int, count: Int | None = None) -> None:
        x = self.index(value)
        if isinstance(count, Val):
            self._masked("store", [x, address, self.first_lanes(count, x.lanes)], x.element, x.lanes)
        else:
            x = self.shuffle(x, x, range(count)) if count and count < x.lanes else x
            self.write(f"store {x}, {address}, align 1")

    def _masked(self, name: str, operands: list[Val], element: str, lanes: int) -> Val:
        # LLVM 22 moved the alignment to an attribute, and still reads this older form.
        operands.insert(1 if name == "load" else 2, self.constant(1, WORD))
        function = f"llvm.masked.{name}.{_mangled(element, lanes)}.p0"
        return self.call(function, operands, *((element, lanes) if name == "load" else ()))

    def prefetch(self, address: Val, level: int = 2) -> None:
        """Into that level of the cache. No address can fault."""
        self.call("llvm.prefetch.p0", [address, *(self.constant(n, WORD) for n in (0, 4 - level, 1))])

    def address_of(self, pointer: Val) -> Val:
        """As a number."""
        return self.emit(INDEX, 0, f"ptrtoint {pointer} to {INDEX}")

    def atomic_load(self, address: Val, element: str = INDEX) -> Val:
        return self.emit(element, 0, f"load atomic {element}, {address} seq_cst, align 8")

    def compare_exchange(self, address: Val, old: Val, new: Val) -> Val:
        """Whether `old` was there, and has been replaced."""
        both = self.emit(f"{{ {old.type}, {BOOL} }}", 0, f"cmpxchg {address}, {old}, {new} seq_cst seq_cst")
        return self.emit(BOOL, 0, f"extractvalue {both}, 1")

    def atomic(self, op: str, address: Val, value: Int) -> Val:
        """Applies "add" or "xchg" to an index in memory, and returns the old one."""
        return self.emit(INDEX, 0, f"atomicrmw {op} {address}, {self.index(value)} seq_cst")

    def symbol(self, name: str) -> Val:
        """The address of data that the loader provides."""
        self.module.declare(name, f"@{name} = external global i8")
        return Val(self, POINTER, 0, f"@{name}")

    def text(self, name: str, ascii_text: str) -> Val:
        self.module.declare(
            name, f'@{name} = private constant [{len(ascii_text) + 1} x i8] c"{ascii_text}\\00"'
        )
        return Val(self, POINTER, 0, f"@{name}")

    # Control

    def call(self, callee: str | Val, arguments: Sequence[Int], element: str = VOID, lanes: int = 0) -> Val:
        """A function by its address, or by its name if it is LLVM's, the C library's or another module's."""
        values, result = list(map(self.index, arguments)), _type(element, lanes)
        name = callee.name if isinstance(callee, Val) else f"@{callee}"
        if isinstance(callee, str):
            self.module.declare(callee, f"declare {result} {name}({', '.join(x.type for x in values)})")
        instruction = f"call {result} {name}({', '.join(map(str, values))})"
        if element != VOID:
            return self.emit(element, lanes, instruction)
        self.write(instruction)
        return Val(self, VOID, 0, "")

    def keep_order(self) -> None:
        """Keep later loads from starting above this, where they would push sums out of their registers."""
        self.write('call void asm sideeffect "", "~{memory}"()')

    def pause(self) -> None:
        """Tell the processor that this is a waiting loop."""
        if self.processor.triple.startswith("x86"):
            self.call("llvm.x86.sse2.pause", [])
        else:
            self.call("llvm.aarch64.hint", [self.constant(1, WORD)])

    def set_flushing(self, flushes: Val | bool) -> Val | bool:
        """Whether this thread takes subnormals as zero from now on. Returns whether it did before.

        XLA flushes them on these two architectures alone.
        """
        if self.processor.triple.startswith("x86"):
            place = self.stack(4)
            self.call("llvm.x86.sse.stmxcsr", [place])
            old, bits = self.load(place, WORD), _X86_FLUSH_BITS
            self.store(place, self.select(flushes, old | bits, old & ~bits))
            self.call("llvm.x86.sse.ldmxcsr", [place])
        elif self.processor.triple.startswith(("aarch64", "arm64")):
            old, bits = self.call("llvm.aarch64.get.fpcr", [], INDEX), _ARM_FLUSH_BIT
            self.call("llvm.aarch64.set.fpcr", [self.select(flushes, old | bits, old & ~bits)])
        else:
            return False
        return (old & bits).ne(0)

    @contextlib.contextmanager
    def flushing(self) -> Iterator[None]:
        """Subnormals count as zero inside. Intel's processors take a hundred times as long over one."""
        before = self.set_flushing(True)
        yield
        self.set_flushing(before)

    def finish(self, result: Val | None = None) -> None:
        """Return. What is written next cannot be reached."""
        self.write(f"ret {VOID if result is None else result}")
        self.write(f"{self._label()}:")
        self._lines.append(_UNREACHABLE)

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _jump(self, label: str, then: str) -> None:
        if self._lines and self._lines[-1] == _UNREACHABLE:
            self._lines.pop()
        self.write(f"br label %{label}\n{then}:")

    def _branch(self, condition: Val | bool, yes: str, no: str) -> None:
        self.write(f"br {self.truth(condition)}, label %{yes}, label %{no}\n{yes}:")

    @contextlib.contextmanager
    def when(self, condition: Val | bool) -> Iterator[None]:
        after = self._label()
        self._branch(condition, self._label(), after)
        yield
        self._jump(after, after)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Val | bool]) -> Iterator[None]:
        head, after = self._label(), self._label()
        self._jump(head, head)
        self._branch(condition(), self._label(), after)
        yield
        self._jump(head, after)

    def range(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Any]:
        """A loop in the kernel. The Python loop over it runs once, or never if it is plainly empty."""
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and stop - start <= step
        ):
            yield from range(start, stop, step)
            return
        counter = self.variable(start)
        with self.repeat_while(lambda: counter.value < stop):
            yield (current := counter.value)
            counter.value = current + step


_UNREACHABLE = "unreachable"


def _type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _mangled(element: str, lanes: int) -> str:
    return (f"v{lanes}" if lanes else "") + _MANGLED.get(element, element)


def _literal(number: float, element: str) -> str:
    if element in _MANGLED:  # as the double that equals it
        [narrow] = struct.unpack("f", struct.pack("f", number))
        return f"0x{struct.pack('>d', narrow).hex()}"
    return "null" if element == POINTER else str(int(number) & 1 if element == BOOL else int(number))
