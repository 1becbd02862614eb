"""The arithmetic that a product stands for, however it is compiled."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch_disc.lowering.ir.graph import Node, Var, map_leaves
from torch_disc.lowering.ir.shapes import Dim, Shape


def _product(x: Shape, *_: Any, out: Shape) -> Dim:
    return 2 * math.prod(out) * x[-1]


def _biased_product(bias: Shape, x: Shape, *_: Any, out: Shape) -> Dim:
    return _product(x, out=out)


def _grouped_product(x: Shape, y: Shape, *_: Any, out: Shape) -> Dim:
    """Of two matrices, the groups divide K. In the other forms they divide M or N."""
    return _product(x, out=out[1:] if len(x) == len(y) == 2 else out)


def _convolution(x: Shape, weight: Shape, *rest: Any, out: Shape) -> Dim:
    is_transposed = rest[4]
    return 2 * out[0] * math.prod(weight) * math.prod((x if is_transposed else out)[2:])


def _convolution_backward(gradient: Shape, x: Shape, weight: Shape, *rest: Any, out: Any) -> Dim:
    """Each of the two gradients costs what the forward did."""
    return _convolution(x, weight, *rest, out=gradient) * sum(rest[-1][:2])


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, out: Any) -> Dim:
    return 2 * math.prod(query[:-1]) * key[-2] * (key[-1] + value[-1])


def _attention_backward(gradient: Shape, query: Shape, key: Shape, value: Shape, *_: Any, out: Any) -> Dim:
    """The scores are computed again, and then four products give the gradients."""
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * key[-1] + 2 * value[-1])


def _recurrence(x: Shape, input_weight: Shape, hidden_weight: Shape, *_: Any, out: Any) -> Dim:
    return 2 * math.prod(x[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight))


_PRODUCTS = ("mm", "bmm", "mv", "dot", "_int_mm", "_weight_int8pack_mm", "_weight_int4pack_mm_for_cpu")
_ATTENTION = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
# A multiply-add counts as two, and no other op is counted, as in torch.utils.flop_counter.
_FORMULAS: dict[str, Callable[..., Dim]] = {
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(("addmm", "baddbmm"), _biased_product),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "convolution_backward": _convolution_backward,
    "_grouped_mm": _grouped_product,
    "grouped_mm": _grouped_product,
    **{f"_scaled_dot_product_{name}": _attention for name in _ATTENTION},
    **{f"_scaled_dot_product_{name}_backward": _attention_backward for name in _ATTENTION},
    "mkldnn_rnn_layer": _recurrence,
}


def is_product(node: Node) -> bool:
    namespace, _, name = node.name.partition(".")
    return namespace in ("aten", "disc") and name in _FORMULAS


def flops(node: Node) -> Dim:
    if not is_product(node):
        return 0
    args, out = map_leaves(_shape, (node.args, node.result))
    return _FORMULAS[node.name.partition(".")[2]](*args, out=out)


def _shape(value: Any) -> Any:
    return (value.type and value.type.shape) if isinstance(value, Var) else value
