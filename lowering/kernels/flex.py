"""Asks for attention whose scores and mask are formulas."""

from __future__ import annotations

from collections.abc import Callable

import torch

from torch_disc.kernel_specs import THIN_ROWS, Computed
from torch_disc.kernel_specs.language import QUERY_RUN, FlexAttention
from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.kernels import attention
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.groups import MOST_OPERANDS
from torch_disc.lowering.kernels.terms import Terms, is_elementwise
from torch_disc.lowering.kernels.views import Matrices


def attend(
    query: Value, key: Value, value: Value, scale: Value, formulas: Callable[[Value], tuple[Value, Value]]
) -> list[Value] | None:
    """The result and the logsumexp, if a kernel can make them.

    `formulas` takes scores as (batch, head, key, query), and gives the new ones and which are visible. The
    kernel computes all that the scores lead to. The rest is stored, without the axes that it lacks.
    """
    b = query.builder
    if not attention.has_kernel(query, key, value) or int(b.stored(query.shape[2])) <= THIN_ROWS:
        return None
    batch, heads, keys, queries = map(int, b.stored_shape((*query.shape[:2], key.shape[2], query.shape[2])))
    shape = batch, heads, keys, -(-queries // QUERY_RUN) * QUERY_RUN
    scores, start = hlo.barrier(hlo.full(b, shape, 0, torch.float32)), len(b.operations)
    changed, visible = formulas(scores)
    results = [hlo.broadcast(x, shape) for x in (changed.to(torch.float32), visible.to(torch.bool))]

    terms, sizes, late = Terms(lambda _: True), (batch * heads, *shape[2:]), {b.tensor(scores)}
    for op in b.operations[start:]:
        if not late.isdisjoint(op.operands):
            if not is_elementwise(op):
                return None
            late.update(op.results)
    terms.given[b.tensor(scores)] = terms.add(Computed(0))
    numbers = [terms.of(b.tensor(x), sizes) for x in results]
    if sum(isinstance(draft, Matrices) for draft in terms.drafts) > MOST_OPERANDS:
        return None
    call = Call(b)
    score, is_visible = (terms.described(call, [number])[0] for number in numbers if number is not None)
    return attention.attend(
        query, key, value, None, None, scale, call, lambda plain: FlexAttention(plain, score, is_visible)
    )
