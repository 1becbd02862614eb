"""Descriptions of the kernels that backward passes and optimizers need."""

from __future__ import annotations

from dataclasses import dataclass

from torch_disc.kernel_specs import Access, Extent, Number, described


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
