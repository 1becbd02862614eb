"""Tells a wrong result from one that is rounded differently."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

log = logging.getLogger(__name__)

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
    if got.shape != want.shape:
        return f"the shape is {list(got.shape)} instead of {list(want.shape)}"
    # Compiled code follows the trace, which gives a few results more precision than ATen's kernel does.
    got = got.to(want.dtype)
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

    def shaken(x: torch.Tensor) -> torch.Tensor:
        _, step = _TOLERANCES[x.dtype.to_real()]
        noise = torch.randn(x.shape, generator=random, dtype=torch.float32, device="cpu").to(x.device)
        return torch.empty_like(x).copy_(x + x * (noise * step))

    def run(change: Callable[[torch.Tensor], torch.Tensor]) -> Sequence[Any]:
        inexact = [isinstance(x, torch.Tensor) and x.dtype.to_real() in _TOLERANCES for x in inputs]
        return function(*(change(x) if changes else x for x, changes in zip(inputs, inexact, strict=True)))

    trials = [run(shaken) for _ in range(_DRAWS)]
    try:
        # Some of ATen's kernels add up in half precision, so that compiled code is the more accurate.
        trials.append(run(lambda x: x.to(torch.promote_types(x.dtype, torch.float64))))
    except RuntimeError as error:
        log.debug("No reference in double precision: %s", error)

    def slack(result: torch.Tensor, others: Sequence[torch.Tensor]) -> torch.Tensor:
        moved = torch.stack([distance(other.to(result.dtype), result) for other in others])
        moved = moved.nan_to_num(0, 0).amax(0)
        return _MARGIN * (moved + _typical(moved))

    return [x if x is None else slack(x, others) for x, *others in zip(results, *trials, strict=True)]


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _typical(sizes: torch.Tensor) -> float:
    """The median of what is not zero. Unlike the mean, it ignores the huge numbers in a mask."""
    present = sizes[sizes > 0]
    return float(present[:: present.numel() // _SAMPLE + 1].median()) if present.numel() else 0.0
