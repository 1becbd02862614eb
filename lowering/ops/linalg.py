"""Cross products, Cholesky factors and triangular systems. The other factorizations stay in ATen."""

from __future__ import annotations

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.lowering import hlo
from torch_disc.lowering.forms import ieee
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.graph import TensorType
from torch_disc.lowering.ir.shapes import broadcast_shapes, wrap_axis
from torch_disc.lowering.ops.assertions import linalg_check_errors
from torch_disc.lowering.ops.rearrangement import tril
from torch_disc.lowering.ops.views import transpose
from torch_disc.lowering.registry import lowers
from torch_disc.traits import Feature

aten = torch.ops.aten


def _adjoint(a: Value) -> Value:
    return hlo.conj(transpose(a, -2, -1))


def _identity_like(a: Value) -> Value:
    b, rows = a.builder, a.rank - 2
    return hlo.eq(hlo.iota(b, a.shape, rows), hlo.iota(b, a.shape, rows + 1)).to(a.dtype)


def _first_bad_pivot(a: Value) -> Value:
    """LAPACK's `info`: the order of the first leading minor that is not positive, or 0."""
    b, columns = a.builder, a.rank - 1

    def eliminate(i: Value, rest: Value, info: Value) -> list[Value]:
        column = hlo.slice(rest, columns, i, 1)
        pivot = hlo.slice(column, columns - 1, i, 1)
        failed = hlo.eq(info, 0) & ~(hlo.real(hlo.reshape(pivot, info.shape)) > 0)
        return [rest - column * _adjoint(column) / pivot, hlo.where(failed, i.to(torch.int32) + 1, info)]

    return hlo.for_loop(a.shape[-1], eliminate, [a, hlo.full(b, a.shape[:-2], 0, torch.int32)])[1]


@lowers(aten.linalg_cholesky_ex.default, needs=Feature.CHOLESKY)
def cholesky_ex(a: Value, *, upper: bool, check_errors: bool = False) -> tuple[Value, Value]:
    b, batch = a.builder, a.shape[:-2]
    hlo.require_static(a, [a.rank - 2, a.rank - 1])
    a = _adjoint(a) if upper else a
    factor = tril(b.emit("cholesky", [a], a.dtype, a.shape, lower=True))
    # The compiler's factorization shows a failure only as NaN, so the slow search runs only then.
    positive = (hlo.real(factor) > 0) | ~_identity_like(a).to(torch.bool)
    (info,) = hlo.cond(
        hlo.reduce(positive, hlo.and_, True, range(a.rank)),
        lambda: [hlo.full(b, batch, 0, torch.int32)],
        lambda: [_first_bad_pivot(a)],
        [(torch.int32, batch)],
    )
    if check_errors:
        linalg_check_errors(info, "torch.linalg.cholesky_ex")
    return _adjoint(factor) if upper else factor, info


@lowers(
    *([aten.cholesky.default] if hasattr(aten, "cholesky") else []), needs=Feature.CHOLESKY
)  # gone in 2.14
def cholesky(a: Value, upper: bool) -> Value:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


@lowers(aten.linalg_solve_triangular.default, needs=Feature.TRIANGULAR_SOLVE)
def solve_triangular(
    a: Value, rhs: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    batch, dtype = broadcast_shapes(a.shape[:-2], rhs.shape[:-2]), torch.promote_types(a.dtype, rhs.dtype)
    hlo.require_static(a, [a.rank - 2, a.rank - 1])
    order = a.shape[-1]
    shape = (*batch, order, rhs.shape[-1]) if left else (*batch, rhs.shape[-2], order)
    return a.builder.emit(
        "triangular_solve",
        [hlo.broadcast(a.to(dtype), (*batch, order, order)), hlo.broadcast(rhs.to(dtype), shape)],
        dtype,
        shape,
        left_side=left,
        lower=not upper,
        unit_diagonal=unitriangular,
        transpose_a=stablehlo.TransposeAttr.get("NO_TRANSPOSE"),
    )


@lowers(aten.triangular_solve.default, needs=Feature.TRIANGULAR_SOLVE)
def triangular_solve(
    rhs: Value, a: Value, upper: bool, transposed: bool, unitriangular: bool, *, out: tuple[TensorType, ...]
) -> tuple[Value, Value]:
    matrix = transpose(a, -2, -1) if transposed else a
    solution = solve_triangular(matrix, rhs, upper=upper != transposed, unitriangular=unitriangular)
    return solution, hlo.broadcast(a, out[1].shape)


@lowers(aten.cholesky_solve.default, aten._cholesky_solve_helper.default, needs=Feature.TRIANGULAR_SOLVE)
def cholesky_solve(rhs: Value, factor: Value, upper: bool) -> Value:
    lower = _adjoint(factor) if upper else factor
    return solve_triangular(_adjoint(lower), solve_triangular(lower, rhs, upper=False), upper=True)


@lowers(aten.cholesky_inverse.default, needs=Feature.TRIANGULAR_SOLVE)
def cholesky_inverse(factor: Value, upper: bool) -> Value:
    identity = _identity_like(factor)
    hlo.check(hlo.ne(factor, 0) | hlo.eq(identity, 0), torch.linalg.LinAlgError, "the factor is singular")
    return cholesky_solve(identity, factor, upper)


@lowers(aten.linalg_cross.default, widen=True)
def cross(x: Value, y: Value, *, dim: int, out: TensorType) -> Value:
    """Each component is chosen by its place, so that the whole is one loop with no gather."""
    axis = wrap_axis(dim, x.rank)
    (x0, x1, x2), (y0, y1, y2) = ([hlo.slice(each, axis, i, 1) for i in range(3)] for each in (x, y))
    components = map(ieee.subtract, (x1 * y2, x2 * y0, x0 * y1), (x2 * y1, x0 * y2, x1 * y0))
    first, second, third = (hlo.broadcast(each, out.shape) for each in components)
    place = hlo.iota(x.builder, out.shape, axis)
    return hlo.where(hlo.eq(place, 0), first, hlo.where(hlo.eq(place, 1), second, third))
