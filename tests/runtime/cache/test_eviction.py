import os
from unittest import mock

import cache_scenarios as scenarios
import pytest
from cache_support import Child, FakeCompiler, entry_files, source_of

from torch_disc.errors import DiscWarning
from torch_disc.runtime.cache.executables import loaded
from torch_disc.runtime.cache.folder import Folder, Name


def from_disk(body):
    loaded.clear()
    return source_of(body)


def test_least_recently_used_go_first(root, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE_SIZE", "16 KiB")  # four entries of one block
    for body in "abcdae":
        from_disk(body)
    assert len(entry_files(root)) == 3
    assert [from_disk(body) for body in "adeb"] == ["disk", "disk", "disk", "compiler"]


def test_cap_holds_after_every_write_even_if_the_count_is_lost(root, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE_SIZE", "100kB")
    for step in range(60):
        if step % 25 == 0:
            (root / "usage.disc-count").unlink(missing_ok=True)
        source_of(str(step), FakeCompiler(size=step * 700))
        assert 0 < sum(path.stat().st_size for path in entry_files(root)) <= 100_000


def test_entry_larger_than_the_cap_evicts_nothing(root, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE_SIZE", "10kB")
    source_of("small")
    with pytest.warns(DiscWarning, match="TORCH_DISC_CACHE_SIZE"):
        source_of("large", FakeCompiler(size=20_000))
    assert from_disk("small") == "disk"


def test_eviction_is_safe_against_readers(root, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE_SIZE", "40 KiB")
    outcomes = [child.result() for child in [Child(scenarios.churn, seed, 200) for seed in range(4)]]
    assert set().union(*(outcome.value for outcome in outcomes)) == {"compiler", "disk"}
    assert not any(outcome.warnings for outcome in outcomes)
    assert len(entry_files(root)) <= 10 + len(outcomes)


def test_ten_thousand_entries_are_rarely_scanned(root, monkeypatch):
    folder = Folder(root)
    folder.create()
    for _ in range(10_000):
        path = folder.path(Name("executable", os.urandom(32).hex()))
        path.parent.mkdir(exist_ok=True)
        path.touch()
    monkeypatch.setenv("TORCH_DISC_CACHE_SIZE", str(11_200 * 4096))
    with mock.patch.object(Folder, "listings", autospec=True, side_effect=Folder.listings) as scans:
        source_of("counts them once")
        assert [from_disk(str(step // 2)) for step in range(100)] == ["compiler", "disk"] * 50
        assert scans.call_count == 1

        monkeypatch.setenv("TORCH_DISC_CACHE_SIZE", str(10_000 * 4096))
        for step in range(50):
            source_of(f"when full {step}")
        assert scans.call_count == 2
