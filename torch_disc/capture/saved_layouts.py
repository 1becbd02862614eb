"""Hands a convolutional network's activations from forward to backward channels-last.

Both halves compute channels-last, so eager's layout would cost each saved tensor two transpositions.
The copies that are added here cost nothing in compiled code, and keep both graphs valid for ATen.
"""

from __future__ import annotations

import torch
from torch import fx

aten = torch.ops.aten

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def save_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, user_outputs: int) -> None:
    convolutions = backward.graph.find_nodes(op="call_function", target=aten.convolution_backward.default)
    shapes = {_image_shape(operand) for node in convolutions for operand in node.args[:2]} - {None}
    if not shapes:
        return
    [output] = forward.graph.find_nodes(op="output")
    results = list(output.args[0])
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    first_computation = next(node for node in backward.graph.nodes if node.op != "placeholder")
    for i, saved in enumerate(results[user_outputs:], user_outputs):
        received = placeholders.get(saved.name)
        is_private = saved.op == "call_function" and results.count(saved) == 1
        if received is None or not is_private or _image_shape(saved) not in shapes:
            continue
        with forward.graph.inserting_before(output):
            results[i] = _copy(saved, _CHANNELS_LAST[saved.meta["val"].dim()])
        received.meta = {**received.meta, "val": results[i].meta["val"]}
        with backward.graph.inserting_before(first_computation):
            restored = _copy(received, torch.contiguous_format)
        received.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
    output.args = (type(output.args[0])(results),)
    forward.recompile()
    backward.recompile()


def _image_shape(node: fx.Node) -> tuple[int, ...] | None:
    """The shape of a contiguous batch of images, if it is static."""
    tensor = node.meta.get("val")
    if not isinstance(tensor, torch.Tensor) or tensor.dim() not in _CHANNELS_LAST:
        return None
    if not all(isinstance(n, int) for n in (*tensor.shape, *tensor.stride(), tensor.storage_offset())):
        return None
    return tuple(tensor.shape) if tensor.is_contiguous() and tensor.storage_offset() == 0 else None


def _copy(node: fx.Node, memory_format: torch.memory_format) -> fx.Node:
    copy = node.graph.call_function(aten.clone.default, (node,), {"memory_format": memory_format})
    copy.meta = {key: node.meta[key] for key in ("stack_trace", "custom") if key in node.meta}
    copy.meta["val"] = aten.clone.default(node.meta["val"], memory_format=memory_format)
    return copy
