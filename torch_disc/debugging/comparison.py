"""Tells a wrong result from one that is rounded differently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

# For each type: the relative difference that always passes, and the relative change of the inputs whose
# effect passes too. The second covers sums that cancel, whose error is large next to their result.
_TOLERANCES = {
    torch.float64: (1e-9, 1e-11),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (2e-2, 8e-3),
}
_DRAWS = 3
_MARGIN = 4
_SAMPLE = 4096


def difference(got: torch.Tensor, want: torch.Tensor, slack: torch.Tensor | float = 0.0) -> str | None:
    """Describes how `got` differs from `want`, if it does by more than rounding and `slack`."""
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"a {got.dtype} of shape {list(got.shape)} instead of a {want.dtype} of {list(want.shape)}"
    if torch.equal(got, want):
        return None
    if want.dtype.to_real() in _TOLERANCES:
        rtol, _ = _TOLERANCES[want.dtype.to_real()]
        size = _widened(want).abs().nan_to_num(0, 0, 0)
        flushed = torch.finfo(size.dtype).tiny  # compiled code may have no subnormals
        error = distance(got, want)
        wrong = error > rtol * (size + _typical(size)) + flushed + slack
    else:
        error = wrong = got != want
    if not wrong.any():
        return None
    flat = int(torch.where(wrong, error.float(), -1).argmax())
    worst = tuple(int(i) for i in torch.unravel_index(torch.tensor(flat), want.shape))
    return (
        f"{int(wrong.sum())} of {want.numel()} elements differ, such as {got[worst].item()!r} instead of "
        f"{want[worst].item()!r} at {list(worst)}"
    )


def distance(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """For each element: 0 between two NaNs or equal infinities, and infinite if just one is such."""
    got, want = _widened(got), _widened(want)
    same = (got == want) | (got.isnan() & want.isnan())
    return (got - want).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def sensitivity(
    function: Callable[..., Sequence[Any]], inputs: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """How far each element of each result may move if the inputs are rounded differently."""
    random = torch.Generator().manual_seed(0)  # leaves the user's sequence alone

    def shaken(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.dtype.to_real() not in _TOLERANCES:
            return x
        _, step = _TOLERANCES[x.dtype.to_real()]
        noise = torch.randn(x.shape, generator=random, dtype=torch.float32, device="cpu").to(x.device)
        return torch.empty_like(x).copy_(x + x * (noise * step))

    moved: list[Any] = [x if x is None else distance(x, x) for x in results]
    for _ in range(_DRAWS):
        for i, x in enumerate(function(*map(shaken, inputs))):
            if x is not None:
                moved[i] = moved[i].maximum(distance(x, results[i]).nan_to_num(0, 0))
    return [x if x is None else _MARGIN * (x + _typical(x)) for x in moved]


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _typical(sizes: torch.Tensor) -> float:
    """The median of what is not zero. Unlike the mean, it ignores the huge numbers in a mask."""
    present = sizes[sizes > 0]
    return float(present[:: present.numel() // _SAMPLE + 1].median()) if present.numel() else 0.0
