"""A type of artifact for `torch.compiler.save_cache_artifacts`, which has no public way to add one."""

from __future__ import annotations

from collections.abc import Callable

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

_TYPE = "torch_disc"


def register_loader(load: Callable[[bytes], None]) -> None:
    """Have `load_cache_artifacts` hand our artifacts to `load`."""

    @CacheArtifactFactory.register
    class Saved(CacheArtifact):
        @staticmethod
        def type() -> str:
            return _TYPE

        def populate_cache(self) -> None:
            load(self.content)


class Unsaved:
    """An artifact whose bytes are made when somebody saves.

    torch's own `record_artifact` would keep them in memory for the life of the process.
    """

    key = "entries"

    def __init__(self, make_content: Callable[[], bytes]) -> None:
        self._make_content = make_content

    @staticmethod
    def type() -> str:
        return _TYPE

    @property
    def content(self) -> bytes:
        return self._make_content()

    def is_recorded(self) -> bool:
        """False again once torch has cleared its records."""
        return self in CacheArtifactManager._seen_artifacts

    def record(self) -> None:
        """Include it in the next save."""
        CacheArtifactManager._seen_artifacts.add(self)  # type: ignore[arg-type]
        CacheArtifactManager._new_cache_artifacts[_TYPE] = [self]  # type: ignore[list-item]
