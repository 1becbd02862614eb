"""Descriptions of the kernels that backward passes and optimizers need."""

from __future__ import annotations

from dataclasses import dataclass

from torch_disc.kernel_specs import Access, Extent, Formula, Number, Term, described


@described
@dataclass(frozen=True)
class AttentionGradients:
    """A batch is one head of keys and values. Batch n serves the queries' batches from n * group on."""

    batches: Extent
    group: Number
    queries: Number
    keys: Number
    is_causal: bool
    depth: int
    width: int  # of a value
    grad: Access
    query: Access
    key: Access
    value: Access
    result: Access
    logsumexp: Access
    scale: Access
    mask: Access | None
    of_query: Access  # in float32, since it holds the sum so far
    of_key: Access
    of_value: Access


@described
@dataclass(frozen=True)
class Columns:
    """Reductions over the lines of each batch. A store gets a line of totals for each part of those."""

    batches: Number
    lines: Number
    part: Number  # lines
    run: Number  # lines that are reduced apart first, which bounds a sum's error
    columns: int
    formula: Formula  # every stored term is a Reduce, and no other is


@described
@dataclass(frozen=True)
class Elementwise:
    """A formula for one line of any length. A store may write over the operand elements that it has read."""

    count: Number
    formula: Formula


@described
@dataclass(frozen=True)
class Scatter:
    """Merges line n of the updates into the result's line at position n, in order. A bad one is dropped."""

    op: str  # one of REDUCTIONS
    length: Number  # of the result
    count: Number  # of the updates
    columns: int
    positions: Access  # int32 or int64, side by side
    start: tuple[Term, ...]  # the last is what the result holds at first
    updates: tuple[Term, ...]
    result: Access
