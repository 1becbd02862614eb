"""The description of the kernel that changes which axis is innermost."""

from __future__ import annotations

from dataclasses import dataclass

from torch_disc.kernel_specs import Branch, Factor, Number, described


@described
@dataclass(frozen=True)
class Transposition:
    """In each batch, a column of the source becomes a row that the branch's epilogue takes."""

    batches: Number
    source: Factor
    branch: Branch  # with no weights
