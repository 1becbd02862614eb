import pytest
import torch
from torch import linalg
from torch._higher_order_ops.effects import has_effects

from support import assert_gradients_lowered, assert_lowered, assert_same_error, joined


def positive_definite(*batch, dtype=torch.float64):
    a = torch.randn(*batch, 4, 4, dtype=dtype)
    return a @ a.mH + torch.eye(4)


def solves(a, b):
    lower, upper = linalg.cholesky(a), linalg.cholesky_ex(a, upper=True).L
    return (
        lower, upper, torch.cholesky_solve(b, lower), torch.cholesky_inverse(upper, upper=True),
        linalg.solve_triangular(a, b, upper=True), linalg.solve_triangular(a, b.mT, upper=False, left=False),
        linalg.solve_triangular(a, b, upper=False, unitriangular=True),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_solves(dtype):
    assert_lowered(solves, positive_definite(2, dtype=dtype), torch.randn(4, 3, dtype=dtype))


def test_gradients():
    assert_gradients_lowered(joined(solves), positive_definite(), torch.randn(4, 3, dtype=torch.float64))


@pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
def test_older_spellings():
    has_cholesky = hasattr(torch.ops.aten, "cholesky")  # torch 2.14 has none

    def function(a, b):
        solution = torch.ops.aten.triangular_solve(b, a, True, True)
        return (*solution, torch.cholesky(a, upper=True)) if has_cholesky else solution

    assert_lowered(function, positive_definite(), torch.randn(2, 4, 3, dtype=torch.float64))


def test_info_names_the_first_minor_that_is_not_positive():
    a = positive_definite(4)
    a[1, 2, 2], a[2, 0, 0], a[3, 3, 3] = -1, 0, 0
    info = assert_lowered(lambda a: linalg.cholesky_ex(a).info, a)
    assert info.tolist() == [0, 3, 1, 4]


@pytest.mark.skipif(
    not has_effects(torch.ops.aten._linalg_check_errors.default),
    reason="this torch drops the check while tracing",
)
def test_an_indefinite_matrix_raises():
    assert_same_error(lambda a: linalg.cholesky(a), (positive_definite(),), (-positive_definite(),))


@pytest.mark.parametrize("dynamic", [False, True])
def test_cross_products_gather_nothing(lowered, dynamic):
    x, y = torch.randn(7, 3, 9), torch.randn(1, 3, 9)
    assert_gradients_lowered(lambda x, y: torch.linalg.cross(x, y, dim=1), x, y, dynamic=dynamic)
    assert "gather" not in lowered[0].stablehlo


def test_a_vector_crossed_with_itself_is_exactly_zero():
    x = torch.randn(1000, 3)
    assert not assert_lowered(torch.linalg.cross, x, x.clone()).any()
