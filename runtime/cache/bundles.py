"""Carries entries through `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`.

A bundle is a container whose sections are whole entries, under their file names. `import torch` imports
this module, so it imports the rest of the cache only when a bundle is made or opened.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

from torch_disc.errors import DiscWarning

if TYPE_CHECKING:
    from torch_disc.runtime.cache.folder import Name
    from torch_disc.runtime.cache.store import Store

_TYPE = "torch_disc"


@CacheArtifactFactory.register
class Bundle(CacheArtifact):
    @staticmethod
    def type() -> str:
        return _TYPE

    def populate_cache(self) -> None:
        from torch_disc.runtime.cache.folder import Name
        from torch_disc.runtime.cache.store import open_store
        from torch_disc.runtime.formats.container import FormatError, unpack

        store = open_store()
        if store is None or not store.writable:
            _warn("its cache is not writable. Set TORCH_DISC_CACHE=on, with a folder of your own.")
            return
        try:
            for label, data in unpack(self.content).sections.items():
                name = Name.parse(label)
                if name is None:
                    raise FormatError(f"{label!r} is not the name of an entry")
                store.put_packed(name, data)  # verified on every read, like any entry
        except FormatError as error:
            _warn(f"the bundle is unusable, since {error}. Save it again.")


class _OpenBundle(Bundle):
    """The entries that this process has used. They stay on disk until somebody saves the bundle.

    Of several saves in one process torch loads only the last, so each holds everything.
    """

    key = "entries"
    used: dict[Name, Store]
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self.used = {}

    @property
    def content(self) -> bytes:
        from torch_disc.runtime.formats.container import Container, pack

        entries = {str(name): store.get_packed(name) for name, store in list(self.used.items())}
        present = {label: data for label, data in entries.items() if data is not None}
        if len(present) < len(entries):
            message = "Some of torch-disc's entries were evicted, and are missing from the cache artifacts."
            warnings.warn(f"{message} Raise TORCH_DISC_CACHE_SIZE.", DiscWarning, stacklevel=2)
        return pack(Container({"kind": "bundle"}, present))


_open = _OpenBundle()


def record(store: Store, name: Name) -> None:
    global _open
    # torch's own `record_artifact` would keep every entry's bytes in memory for the life of the process.
    if _open not in CacheArtifactManager._seen_artifacts:  # first use, or torch has cleared its records
        _open = _OpenBundle()
        CacheArtifactManager._seen_artifacts.add(_open)
    if name not in _open.used:
        _open.used[name] = store
        CacheArtifactManager._new_cache_artifacts[_TYPE] = [_open]


def _warn(reason: str) -> None:
    warnings.warn(f"torch-disc did not load its cache artifacts: {reason}", DiscWarning, stacklevel=2)
