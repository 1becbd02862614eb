"""The kernels of mixtures of experts, and of attention with a user's formulas."""

from dataclasses import dataclass

from torch_disc.kernel_specs import Access, Attention, Product, Term, described

MOST_GROUPS = 1 << 14
QUERY_RUN = 32  # a formula's buffers have a multiple of this many columns, so that no vector is ragged


@described
@dataclass(frozen=True)
class GroupedProduct:
    """Each batch of the weight multiplies one run of x's rows, which starts where the last one ended."""

    product: Product
    ends: Access  # an int32 for each batch


@described
@dataclass(frozen=True)
class FlexAttention:
    """In both formulas a line is a key, a column is a query, and the value is the last term."""

    attention: Attention
    score: tuple[Term, ...]  # `Computed` is the scaled product
    is_visible: tuple[Term, ...]
