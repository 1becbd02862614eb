"""Where ATen's kernel was measured to beat every compiled form, by more than ending a region costs.

That cost is 1 to 3 ms on the CPU: after the kernel, OpenMP's idle threads spin on the cores that XLA
needs. So only work of several milliseconds qualifies.
"""

from __future__ import annotations

import torch

from torch_disc.lowering.graph import Node
from torch_disc.lowering.shapes import is_static, numel
from torch_disc.specs import Capabilities

aten = torch.ops.aten

LONG_ATTENTION = 512  # queries and keys
ATTENTION_FLOPS = 5e8
SORTED_ELEMENTS = 1 << 20

_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)


def why_library(node: Node, capabilities: Capabilities) -> str | None:
    """Completes a sentence that starts with the op's name. None if compiled code is the better choice."""
    if node.op in _ATTENTION and "slow_long_attention" in capabilities.traits:
        query, keys = node.arguments["query"].tensor.shape, node.arguments["key"].tensor.shape[2]
        is_long = is_static(*query, keys) and min(query[2], keys) >= LONG_ATTENTION
        if is_long and 4 * numel(query) * keys >= ATTENTION_FLOPS:
            return "is faster in ATen's tiled kernel at this length"
    if node.name == "aten.sort" and "slow_sort" in capabilities.traits:
        shape = node.inputs[0].tensor.shape
        if is_static(*shape) and numel(shape) >= SORTED_ELEMENTS:
            return "is faster in ATen at this size"
    return None
