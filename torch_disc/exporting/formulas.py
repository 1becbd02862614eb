"""Arithmetic on sizes, written as Python expressions. It is interpreted here, never executed."""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch_disc.runtime.formats.container import FormatError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda x, y: type(x)(math.pow(x, y)) if y > 64 else x**y,  # overflows rather than hangs
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.And: all,
    ast.Or: any,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (min, max, abs, round, float)},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
}


def evaluate(formula: str, symbols: Mapping[str, int]) -> Any:
    try:
        return int(formula) if formula.isdecimal() else _evaluate(_parse(formula), symbols)
    except (SyntaxError, ArithmeticError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{formula!r} has no value for the sizes {dict(symbols)}: {error}") from error


def spell_out(formula: str, names: Mapping[str, str]) -> str:
    """With each symbol replaced by what the user calls it."""
    return re.sub(r"[A-Za-z_]\w*", lambda match: names.get(match[0], match[0]), formula)


@functools.lru_cache(maxsize=1024)
def _parse(formula: str) -> ast.expr:
    return ast.parse(formula, mode="eval").body


def _evaluate(node: ast.expr, symbols: Mapping[str, int]) -> Any:
    def value(operand: ast.expr) -> Any:
        return _evaluate(operand, symbols)

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in symbols:
            return symbols[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.BoolOp(op, operands):
            return _OPERATORS[type(op)](map(value, operands))
        case ast.IfExp(test, on_true, on_false):
            return value(on_true if value(test) else on_false)
        case ast.Call(function, operands, []) if ast.unparse(function) in _FUNCTIONS:
            return _FUNCTIONS[ast.unparse(function)](*map(value, operands))
    raise FormatError(f"{ast.unparse(node)} is not arithmetic on the inputs' sizes")
