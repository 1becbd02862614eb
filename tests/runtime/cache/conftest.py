import pytest

from torch_disc.runtime.cache.executables import loaded


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty cache that does not exist yet."""
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TORCH_DISC_CACHE", raising=False)
    monkeypatch.delenv("TORCH_DISC_CACHE_SIZE", raising=False)
    loaded.clear()
    return tmp_path / "cache"
