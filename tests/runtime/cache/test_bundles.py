from pathlib import Path

import cache_scenarios as scenarios
import pytest
import torch
from cache_support import entry_files, in_new_process, source_of
from torch.compiler._cache import CacheArtifactFactory, CacheArtifactManager

from torch_disc.cli import main
from torch_disc.errors import DiscWarning
from torch_disc.runtime.formats.container import Container, pack


def test_bundle_carries_hits_and_compiles_of_every_save_to_an_empty_cache(tmp_path, monkeypatch):
    source_of("hit"), source_of("unused")
    bundle = in_new_process(scenarios.save_bundle, ["hit", "first"], ["second"]).value
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path / "elsewhere"))
    outcome = in_new_process(scenarios.load_bundle, bundle, "hit", "first", "second", "unused")
    assert (outcome.value, outcome.warnings) == (["disk", "disk", "disk", "compiler"], [])


def test_bundle_of_release_0_1_loads_whole_and_is_rebuilt(root, capsys):
    bundle = (Path(__file__).parents[2] / "fixtures" / "artifacts-1.bin").read_bytes()
    outcome = in_new_process(scenarios.load_bundle, bundle, "add")
    assert (outcome.value, outcome.warnings) == (["compiler"], [])
    assert main(["cache", "verify"]) == 0 and "2 checked" in capsys.readouterr().out


def test_clearing_torchs_records_clears_ours(root, tmp_path, monkeypatch):
    source_of("before")
    with CacheArtifactManager.with_fresh_cache():
        assert torch.compiler.save_cache_artifacts() is None
        bundle = scenarios.save_bundle(["inside"])
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert scenarios.load_bundle(bundle, "inside", "before") == ["disk", "compiler"]


@pytest.mark.parametrize(
    "content", [b"", pack(Container({}))[:-1], pack(Container({}, {"../outside": b"x"}))]
)
def test_bad_bundle_is_a_warning_and_writes_nothing(content, tmp_path):
    with pytest.warns(DiscWarning, match="bundle is unusable"):
        CacheArtifactFactory.create("torch_disc", "entries", content).populate_cache()
    assert not list(tmp_path.iterdir())


def test_bundle_for_a_cache_that_is_off_is_a_warning(root, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    with pytest.warns(DiscWarning, match="not writable"):
        CacheArtifactFactory.create("torch_disc", "entries", pack(Container({}))).populate_cache()
    assert not entry_files(root)
