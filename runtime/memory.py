"""The kinds of memory that a value can be kept in."""

from __future__ import annotations

import enum

import torch


class MemoryKind(enum.Enum):
    """Where on or beside an accelerator a value lies. Nothing runs there, so it is no accelerator."""

    DEVICE = "device"
    PINNED_HOST = "pinned_host"

    @classmethod
    def of(cls, tensor: torch.Tensor) -> MemoryKind:
        """Where compiled code put a tensor. Any other tensor is in its device's own memory."""
        return cls(vars(tensor.untyped_storage()).get("disc_memory", "device"))


def note_memory_kind(tensor: torch.Tensor, memory: str) -> None:
    vars(tensor.untyped_storage())["disc_memory"] = memory
