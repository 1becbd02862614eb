"""The counter-based generator behind random ops.

A random op is traced as two: `disc::seed` draws a key from PyTorch's generator, and the pure
`disc::random_bits` maps the key, a stream number and each element's row-major position to bits with
Threefry-2x32 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011). So the bits are the
same in ATen, in a padded or an exact executable, and when checkpointing computes them again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torch_disc.torch_private.operators import register_fake

Word = TypeVar("Word", bound=Any)  # an int32 tensor, in ATen or in a module

# Of the counter's upper word, the stream has all but these bits: 2**40 positions in 2**23 streams.
STREAM_SHIFT = 8
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def threefry(
    key: Sequence[Word], low: Word, high: Word, rotate: Callable[[Word, int], Word]
) -> tuple[Word, Word]:
    """Encrypt a two-word counter in twenty rounds."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    low, high = low + schedule[0], high + schedule[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            low = low + high
            high = rotate(high, distance) ^ low
        low, high = low + schedule[group % 3], high + (schedule[(group + 1) % 3] + group)
    return low, high


def _rotate(x: torch.Tensor, distance: int) -> torch.Tensor:
    return (x >> (32 - distance)).bitwise_and_((1 << distance) - 1).bitwise_or_(x << distance)


def _seed(device: torch.device, backward: bool = False) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def _random_bits(key: torch.Tensor, stream: int, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    position = torch.arange(math.prod(size), device=key.device).reshape(size)
    upper = (position >> 32).int() + (stream << STREAM_SHIFT)
    low, high = threefry(key.unbind(), position.int(), upper, _rotate)
    return low if dtype == torch.int32 else (high.long() << 32) | (low.long() & 0xFFFFFFFF)


_library = torch.library.Library("disc", "FRAGMENT")
_library.define(
    "seed(Device device, bool backward=False) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_library.define("random_bits(Tensor key, int stream, SymInt[] size, ScalarType dtype) -> Tensor")
_library.impl("seed", _seed, "CompositeExplicitAutograd")
_library.impl("random_bits", _random_bits, "CompositeExplicitAutograd")
register_fake(_library, "seed", lambda device, *_: torch.empty(2, dtype=torch.int32, device=device))
register_fake(_library, "random_bits", lambda key, _, size, dtype: key.new_empty(size, dtype=dtype))

seed = torch.ops.disc.seed.default
random_bits = torch.ops.disc.random_bits.default


def share_seeds(module: fx.GraphModule) -> None:
    """Draw one key at the start of each graph, and give each use of it a stream of its own.

    This must come before the partitioner, which would merge equal draws and repeat checkpointed ones.
    """
    for child in module.children():
        if isinstance(child, fx.GraphModule):
            share_seeds(child)
    draws = module.graph.find_nodes(op="call_function", target=seed)
    if not draws:
        return
    uses = module.graph.find_nodes(op="call_function", target=random_bits)
    for stream, node in enumerate(uses):
        node.update_arg(1, stream)

    start = module.graph.find_nodes(op="placeholder")
    is_joint = any(node.meta.get("partitioner_tag") == "is_backward" for node in start)
    shared: dict[tuple[torch.device, bool], fx.Node] = {}
    for node in draws:
        backward = is_joint and node.meta.get("partitioner_tag") not in ("is_forward", "must_be_in_forward")
        first = shared.setdefault((node.args[0], backward), node)
        if first is not node:
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)
    for (device, backward), node in shared.items():
        if backward:  # it draws anew each time that it runs, and the argument keeps it a draw apart
            node.args, node.meta["partitioner_tag"] = (device, True), "must_be_in_backward"
            continue
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        if start:
            start[-1].append(node)
    module.recompile()
