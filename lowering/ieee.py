"""Arithmetic that the compiler must do as written.

XLA treats floats as real numbers in places: x / c becomes x * (1 / c), (x + c) - c and log(exp(x))
become x, and LLVM fuses a product into a later subtraction. That changes roundings, overflows and
NaNs that a user's program can see. The rules for ops that users write call these functions. Inside
one op, such as softmax, the faster rewrites are welcome, and rules use `hlo` directly.
"""

from __future__ import annotations

import math

from jaxlib.mlir import ir

from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Value

# The compiler looks through these.
_MOVES = {
    "reshape",
    "transpose",
    "broadcast_in_dim",
    "dynamic_broadcast_in_dim",
    "slice",
    "reverse",
    "convert",
}


def _is_exact(x: Value) -> bool:
    return not (x.dtype.is_floating_point or x.dtype.is_complex)


def fence(x: Value) -> Value:
    """`x`, such that the compiler cannot merge what made it with what uses it.

    Choosing NaN where there is one already costs two cheap instructions, and still fuses.
    """
    if _is_exact(x):
        return x
    return hlo.barrier(x) if x.dtype.is_complex else hlo.where(hlo.eq(x, x), x, math.nan)


def _producer(value: ir.Value) -> tuple[str, ir.Operation | None]:
    """The operation that computed the numbers in `value`, and its name. A boolean's is "mask"."""
    while isinstance(value, ir.OpResult):
        if str(value.type.element_type) == "i1":
            return "mask", None
        operation = value.owner.operation
        name = operation.name.removeprefix("stablehlo.")
        if name not in _MOVES:
            return name, operation
        value = operation.operands[0]
    return ("mask" if str(value.type.element_type) == "i1" else "argument"), None


def known_number(x: Value) -> int | float | None:
    """The real constant that every element of `x` was made from, if there is one."""
    name, operation = _producer(x.ir)
    if name != "constant" or operation is None:
        return None
    elements = ir.DenseElementsAttr(operation.attributes["value"])
    if not elements.is_splat or isinstance(elements.type.element_type, ir.ComplexType):
        return None
    return elements.get_splat_value().value


def _fenced_if(x: Value, made_by: tuple[str, ...] = (), with_constant: tuple[str, ...] = ()) -> Value:
    """Fence `x` if it comes from one of the first operations, or from one of the second on a constant."""
    if _is_exact(x):
        return x
    name, operation = _producer(x.ir)
    if name in with_constant and operation is not None:
        return fence(x) if any(_producer(v)[0] == "constant" for v in operation.operands) else x
    return fence(x) if name in made_by else x


def add(x: Value, y: Value) -> Value:
    if x.dtype.is_floating_point and known_number(y) == 0:
        return hlo.where(hlo.eq(x, 0), y, x)  # adding 0 is how programs get rid of -0
    x, y = (_fenced_if(term, with_constant=("add", "subtract")) for term in (x, y))
    return x + y


def subtract(x: Value, y: Value) -> Value:
    # Fused, `a * b - max(a * b)` leaves the product's rounding error where 0 is expected.
    x, y = (_fenced_if(term, ("multiply",), with_constant=("add", "subtract")) for term in (x, y))
    return x - y


def multiply(x: Value, y: Value) -> Value:
    alike = ("exponential", "sqrt", "rsqrt") if _producer(x.ir)[0] == _producer(y.ir)[0] else ()
    x, y = (_fenced_if(factor, ("mask", *alike), with_constant=("multiply",)) for factor in (x, y))
    return x * y


def divide(x: Value, y: Value) -> Value:
    if _is_exact(x):
        return x / y
    if x.dtype.is_complex:
        return fence(x) / fence(hlo.broadcast(y, (x + y).shape))
    if _producer(x.ir)[0] == "constant":
        return x / (hlo.barrier(y) if _producer(y.ir)[0] == "constant" else fence(y))
    # A divisor that depends on each element of x cannot be inverted ahead of time.
    return _fenced_if(x, ("divide",)) / hlo.where(hlo.eq(x, x), y, math.nan)
