"""Attention and its backward, each as one stage, on queries, keys and values where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from torch_disc.kernel_ir import cost
from torch_disc.kernel_ir.accesses import Access
from torch_disc.kernel_ir.stages import GEMV_ROWS, Arithmetic, Attention, AttentionGradients, Factor
from torch_disc.lowering import hlo
from torch_disc.lowering.anchors import Attend, AttendBack
from torch_disc.lowering.hlo.builder import Value
from torch_disc.lowering.ir.shapes import Dim, Shape, is_static, replaced, smaller
from torch_disc.lowering.kernels.calls import Call
from torch_disc.lowering.kernels.terms import FLOATS
from torch_disc.lowering.kernels.views import Matrices, Move, in_runs, source_of

WIDEST_HEAD, LARGEST_GROUP = 512, 128


def work(a: Attend) -> int:
    batch, heads, queries, keys = map(int, a.query.builder.stored_shape((*a.query.shape[:3], a.key.shape[2])))
    return cost.gemm(batch * heads, queries, keys, int(a.query.shape[3] + a.value.shape[3]))


def takes_heads(dtype: torch.dtype, query: Shape, key: Shape, value: Shape) -> bool:
    return (
        dtype in FLOATS
        and is_static(query[1], key[1], query[3], value[3])
        and 2 <= min(query[3], value[3]) <= max(query[3], value[3]) <= WIDEST_HEAD
    )


def why_not(a: Attend) -> str | None:
    if not takes_heads(a.query.dtype, a.query.shape, a.key.shape, a.value.shape):
        return f"its heads are not of a fixed number, of floats, and 2 to {WIDEST_HEAD} wide"
    if a.diagonal not in (None, 0):
        return "its causal mask is shifted"
    if work(a) < cost.LEAST_ATTENTION and not (_is_unpadded(a.key) or _is_unpadded(a.value)):
        return "it is too small to repay a kernel"
    return None


def _is_unpadded(x: Value) -> bool:
    """Whether it lies in a cache that XLA cannot read."""
    tensor = x.builder.tensor(x)
    while source := source_of(tensor, ()):
        tensor = source[0]
    return tensor.is_unpadded


def _heads(call: Call, x: Value, like: Value, may_widen: bool = True) -> Matrices:
    """With a batch for each head of `like`. A head of `x` may serve a group of those."""
    if x.shape[0] != 1:  # equal sizes may be spelled, and so stored, differently
        x = hlo.assume_shape(x, (like.shape[0], *x.shape[1:]))
    batch, heads = map(int, call.b.stored_shape(like.shape[:2]))
    own_batch, own_heads, rows, columns = map(int, call.b.stored_shape(x.shape))
    axes = [(0, own_batch), (None, batch // own_batch), (1, own_heads), (None, heads // own_heads)]
    axes += [(2, rows), (3, columns)]
    move = Move((own_batch, own_heads, rows, columns), tuple((axis, 0, size, 1) for axis, size in axes))
    memory = in_runs(call.b.tensor(x), (batch * heads, rows, columns), (move,), may_widen)
    assert memory is not None
    return memory


def _write_heads(call: Call, dtype: torch.dtype, shape: Sequence[Dim]) -> Access:
    """Position before head, as eager lays it out and as the next layer reads it."""
    batch, heads, rows, columns = map(int, call.b.stored_shape(shape))
    places = ((batch, rows * heads * columns), (heads, columns)), ((rows, heads * columns),)
    return call.write(dtype, (shape[0], shape[2], heads, columns), *places)


def _read_mask(call: Call, a: Attend) -> Access | None:
    if a.mask is None:
        return None
    mask = hlo.broadcast(a.mask, replaced(a.mask.shape, 3, a.key.shape[2]))
    return call.read(_heads(call, mask, a.query, may_widen=False))


def _group(heads: int, *tensors: Matrices) -> int:
    """How many neighbouring heads of one sequence read the same memory of each."""
    repeats = (x.batches[-1][0] if x.batches and x.batches[-1][1] == 0 else 1 for x in tensors)
    group = math.gcd(heads, *repeats)
    return group if group <= LARGEST_GROUP else 1


def described(call: Call, a: Attend) -> Attention:
    """Its results are the call's first two."""
    b, query = call.b, a.query
    batch, heads, queries, key_width = map(int, b.stored_shape(query.shape))
    key, value, value_width = _heads(call, a.key, query), _heads(call, a.value, query), int(a.value.shape[3])
    # Tracing does not require that the lengths agree, and nothing lies behind a cache's last value.
    keys = smaller(a.key.shape[2], a.value.shape[2]) if _is_unpadded(a.value) else a.key.shape[2]
    is_bfloat16 = query.dtype == a.key.dtype == a.value.dtype == torch.bfloat16
    return Attention(
        batches=call.extent(query.shape[:2]),
        group=_group(heads, key, value) if queries <= GEMV_ROWS else 1,
        queries=call.argument(query.shape[2]),
        keys=call.argument(keys),
        diagonal=None if a.diagonal is None else call.argument(a.diagonal),
        key_width=key_width,
        value_width=value_width,
        query=Factor((call.read(_heads(call, query, query)),), True, key_width),
        key=Factor((call.read_valid(key),), True, key_width),
        value=call.read_valid(value),
        scale=call.read_whole(b.tensor(a.scale)),
        mask=_read_mask(call, a),
        result=_write_heads(call, query.dtype, (*query.shape[:3], value_width)),
        logsumexp=call.write(torch.float32, query.shape[:3], ((batch * heads, queries),), ()),
        arithmetic=Arithmetic.BFLOAT16 if is_bfloat16 else Arithmetic.FLOAT32,
    )


def by_heads(x: Value) -> Value:
    return hlo.transpose(x, (0, 2, 1, 3))


def take_attention(anchor: Attend) -> list[Value] | str:
    if reason := why_not(anchor):
        return reason
    call = Call(anchor.query.builder)
    result, logsumexp = call.emit(described(call, anchor), work(anchor))
    return [by_heads(result), logsumexp]


def take_gradients(anchor: AttendBack) -> list[Value] | str:
    a = anchor.forward
    query, key, value, call = a.query, a.key, a.value, Call(a.query.builder)
    if query.shape[0] != key.shape[0] or key.shape[:2] != value.shape[:2]:
        return "its keys are broadcast over the batch, or have other heads than its values"
    if reason := why_not(a):
        return reason

    def read(x: Value, like: Value = query, may_widen: bool = True) -> Access:
        return call.read(_heads(call, x, like, may_widen))

    stage = AttentionGradients(
        batches=call.extent(key.shape[:2]),
        group=call.argument(query.shape[1] // key.shape[1]),
        queries=call.argument(query.shape[2]),
        keys=call.argument(key.shape[2]),
        is_causal=a.diagonal is not None,
        key_width=int(query.shape[3]),
        value_width=int(value.shape[3]),
        grad=read(anchor.grad),
        query=read(query),
        key=read(key, key),
        value=read(value, key),
        result=read(anchor.result),
        logsumexp=read(hlo.unsqueeze(anchor.logsumexp, 3), may_widen=False),
        scale=call.read_whole(call.b.tensor(a.scale)),
        mask=_read_mask(call, a),
        of_query=_write_heads(call, torch.float32, query.shape),
        of_key=_write_heads(call, key.dtype, key.shape),
        of_value=_write_heads(call, value.dtype, value.shape),
    )
    return list(map(by_heads, call.emit(stage, work(a) * cost.ATTENTION_BACKWARD)))
