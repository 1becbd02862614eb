"""Saves a norm's statistics in float32 where eager does: for a half input with float32 weights.

On the CPU, PyTorch traces them in the input's type, and a rounded mean would skew the gradients.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

aten = torch.ops.aten

# Where each backward takes the weight, and the mean and the inverse deviation.
_PLACES = {
    aten.native_layer_norm_backward.default: (5, (3, 4)),
    aten.native_batch_norm_backward.default: (2, (5, 6)),
}


def widen_statistics(joint: fx.GraphModule) -> None:
    for op, (weight, places) in _PLACES.items():
        for backward in joint.graph.find_nodes(op="call_function", target=op):
            for place in places if _dtype(backward.args[weight]) == torch.float32 else ():
                if _dtype(statistic := backward.args[place]) in (torch.bfloat16, torch.float16):
                    backward.update_arg(place, _widened(statistic))
    joint.recompile()


def _dtype(node: fx.Node | None) -> torch.dtype | None:
    return None if node is None else node.meta["val"].dtype


def _widened(statistic: fx.Node) -> fx.Node:
    source = statistic.all_input_nodes[0] if statistic.all_input_nodes else statistic
    if statistic.target is aten._to_copy.default and _dtype(source) == torch.float32:  # it was decomposed
        return source
    is_of_norm = statistic.target is operator.getitem and "_norm" in str(source.target)
    if is_of_norm and all(user.target in _PLACES for user in statistic.users):
        statistic.meta["val"] = wide = statistic.meta["val"].float()
        results = enumerate(source.meta["val"])
        source.meta["val"] = tuple(wide if i == statistic.args[1] else x for i, x in results)
    return statistic
