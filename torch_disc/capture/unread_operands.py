"""Keeps the forward from saving what the backward is handed but never reads."""

from __future__ import annotations

import torch
from torch import fx

aten = torch.ops.aten


def drop_running_statistics(joint: fx.GraphModule) -> None:
    """In training, batch norm's gradient uses the batch's own. Unsaved, they can be updated in place."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        grad, x, weight, _, _, mean, inverse_deviation, train, *rest = node.args
        if train:
            node.args = (grad, x, weight, None, None, mean, inverse_deviation, train, *rest)
    joint.recompile()
