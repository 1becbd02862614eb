"""Gives misaligned host tensors an aligned address.

Checkpoints are mapped from their files, at any alignment. Such a storage is moved once, which its
views follow. Memory with another owner (NumPy, another process) must stay put, and is copied per call.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import mmap
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from torch_disc.counters import count
from torch_disc.torch_private.tensors import can_swap_memory, swap_memory, user_count

log = logging.getLogger(__name__)

_lock = threading.Lock()
_PRIVATE_FILE = re.compile(r"^(\w+)-(\w+) ...p \w+ \S+ [1-9]", re.MULTILINE)
# The top bits of a page's entry in /proc/self/pagemap.
_PRESENT_OR_SWAPPED, _FILE_BACKED = 0b11 << 62, 1 << 61


def aligned(tensors: Sequence[torch.Tensor], alignment: int) -> list[torch.Tensor]:
    mappings = functools.cache(_private_file_mappings)

    def misaligned(tensor: torch.Tensor) -> bool:
        return tensor.numel() > 0 and (tensor.data_ptr() == 0 or tensor.data_ptr() % alignment != 0)

    def align(tensor: torch.Tensor) -> torch.Tensor:
        with _lock:
            if misaligned(tensor) and tensor.data_ptr():
                _move_if_mapped(tensor, mappings)
        if not misaligned(tensor):
            return tensor
        count("input_copies")
        return torch.empty_like(tensor, requires_grad=False).copy_(tensor.detach())

    return [align(tensor) if misaligned(tensor) else tensor for tensor in tensors]


def _move_if_mapped(tensor: torch.Tensor, mappings: Callable[[], list[range]]) -> None:
    storage = tensor.untyped_storage()
    if storage.nbytes() != tensor.nbytes or storage.resizable():
        return
    # Reading the process's memory map is slow, so it waits for a tensor that is used again.
    notes = vars(storage)
    notes["disc_uses"] = uses = notes.get("disc_uses", isinstance(tensor, torch.nn.Parameter)) + 1
    if uses != 2:
        return
    start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    mapping = next((m for m in mappings() if m.start <= start and end <= m.stop), None)
    if mapping is None or not (can_swap_memory or _has_one_user(storage)):
        log.info("A misaligned %s tensor cannot be moved, so every call copies it", list(tensor.shape))
        return
    other = torch.UntypedStorage(storage.nbytes())
    other.copy_(storage)
    if can_swap_memory:
        swap_memory(storage, other)
        old = other
    else:  # torch 2.11
        moved = tensor.new_empty(0).set_(other, 0, tensor.shape, tensor.stride())
        tensor.data, old, notes = moved, storage, vars(other)
    notes["disc_old_bytes"] = old  # a NumPy view or another thread may still read them
    _release_pages(start, end)


def _has_one_user(storage: torch.UntypedStorage) -> bool:
    """Then giving that tensor another storage leaves no view behind. The second user is `storage` itself."""
    return user_count(storage) == 2


def _private_file_mappings() -> list[range]:
    # Not smaps, which walks every page of the process: 25 ms for each region of a model.
    maps = Path("/proc/self/maps")
    found = _PRIVATE_FILE.findall(maps.read_text(errors="replace")) if maps.exists() else []
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def _is_unmodified(first: int, last: int) -> bool:
    """Whether these pages of a private mapping are all still the file's."""
    try:
        with open("/proc/self/pagemap", "rb") as pagemap:
            pagemap.seek(first // mmap.PAGESIZE * 8)
            pages = memoryview(pagemap.read((last - first) // mmap.PAGESIZE * 8)).cast("Q")
    except OSError as error:
        log.info("A moved weight's old pages stay resident: %s", error)
        return False
    return bool(pages) and all(page & _FILE_BACKED or not page & _PRESENT_OR_SWAPPED for page in pages)


def _release_pages(start: int, end: int) -> None:
    """Stop holding a weight twice. Pages that equal the file's are mapped again by a later read."""
    first, last = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, end // mmap.PAGESIZE * mmap.PAGESIZE
    if first < last and _is_unmodified(first, last):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED)
