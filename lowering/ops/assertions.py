"""Ops that only check something."""

from __future__ import annotations

import torch

from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.ir.shapes import Scalar
from torch_disc.lowering.registry import lowers

aten = torch.ops.aten


@lowers(aten._assert_async.default, aten._assert_async.msg)
def assert_async(x: Value, *, assert_msg: str = "") -> None:
    hlo.check(
        x.to(torch.bool),
        RuntimeError,
        assert_msg or "Expected Tensor with single nonzero value, but got zero",
        asserted=True,
    )


@lowers(aten._assert_scalar.default)
def assert_scalar(condition: Scalar, message: str, *, b: Builder) -> None:
    hlo.check(hlo.scalar(b, condition, torch.bool), RuntimeError, message)


@lowers(aten._linalg_check_errors.default)
def linalg_check_errors(info: Value, api_name: str) -> None:
    problem = "is not positive-definite" if "cholesky" in api_name else "is singular or ill-conditioned"
    hlo.check(hlo.eq(info, 0), torch.linalg.LinAlgError, f"{api_name}: the input {problem}")
