"""Carries entries through `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`.

A bundle is a container whose sections are whole entries, under their file names.
"""

from __future__ import annotations

import warnings
from typing import Protocol

from torch_disc.errors import DiscWarning
from torch_disc.runtime.cache.folder import Name
from torch_disc.runtime.formats.container import Container, FormatError, pack, unpack
from torch_disc.torch_private import cache_artifacts


class Source(Protocol):
    def get_packed(self, name: Name) -> bytes | None: ...


class _OpenBundle:
    """The entries that this process has used. They stay on disk until somebody saves the bundle.

    Of several saves in one process torch loads only the last, so each holds everything.
    """

    def __init__(self) -> None:
        self.used: dict[Name, Source] = {}
        self.artifact = cache_artifacts.Unsaved(self.pack)

    def pack(self) -> bytes:
        entries = {str(name): source.get_packed(name) for name, source in list(self.used.items())}
        present = {label: data for label, data in entries.items() if data is not None}
        if len(present) < len(entries):
            message = "Some of torch-disc's entries were evicted, and are missing from the cache artifacts."
            warnings.warn(f"{message} Raise TORCH_DISC_CACHE_SIZE.", DiscWarning, stacklevel=2)
        return pack(Container({"kind": "bundle"}, present))


_open: _OpenBundle | None = None


def record(source: Source, name: Name) -> None:
    """Include an entry in every later save."""
    global _open
    if _open is None or not _open.artifact.is_recorded():
        _open = _OpenBundle()
    if name not in _open.used:
        _open.used[name] = source
        _open.artifact.record()


def entries(bundle: bytes) -> dict[Name, bytes]:
    """A bundle's entries. Each is verified when it is read, like any other."""
    found = {}
    for label, data in unpack(bundle).sections.items():
        if (name := Name.parse(label)) is None:
            raise FormatError(f"{label!r} is not the name of an entry")
        found[name] = data
    return found
