"""Saves a norm's statistics in float32 where eager does: for a half input with float32 weights.

On the CPU, PyTorch traces them in the input's type, and a rounded mean would skew the gradients.
"""

from __future__ import annotations

import torch
from torch import fx

aten = torch.ops.aten

_NORMS = (
    aten.native_layer_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)
_BACKWARDS = (aten.native_layer_norm_backward.default, aten.native_batch_norm_backward.default)


def widen_statistics(joint: fx.GraphModule) -> None:
    for norm in (node for op in _NORMS for node in joint.graph.find_nodes(op="call_function", target=op)):
        operands = [node.meta.get("val") for node in norm.all_input_nodes]
        if any(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in operands):
            for statistic in norm.users:
                if statistic.args[1] in (1, 2) and all(user.target in _BACKWARDS for user in statistic.users):
                    _widen(norm, statistic)


def _widen(norm: fx.Node, statistic: fx.Node) -> None:
    narrow = statistic.meta["val"]
    if narrow.dtype in (torch.bfloat16, torch.float16):
        statistic.meta["val"] = wide = narrow.float()
        norm.meta["val"] = tuple(
            wide if i == statistic.args[1] else x for i, x in enumerate(norm.meta["val"])
        )
