"""PyTorch's own way to start without tracing: aot_compile, save, and load."""

import pytest
import torch

import torch_disc
from support import assert_same, counting, with_gradients
from torch_disc.runtime.cache.executables import loaded


def layer(x, weight):
    x.add_(1)
    return (x @ weight).relu(), x.t()


def energy(x, weight):
    return (x @ weight).sin()


@pytest.fixture
def round_trip(tmp_path, monkeypatch):
    """Loads with nothing in memory and an empty cache, as another machine would."""

    def save_and_load(function, *example, **settings):
        compiled = torch.compile(function, backend="disc", fullgraph=True, **settings)
        compiled.aot_compile((example, {})).save_compiled_function(str(tmp_path / "function"))
        torch._dynamo.reset()
        loaded.clear()
        monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path / "empty"))
        with (tmp_path / "function").open("rb") as file:
            return torch.compiler.load_compiled_function(file)

    return save_and_load


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loaded_function_neither_traces_nor_compiles(round_trip, dynamic):
    x, weight = torch.randn(7, 4), torch.randn(4, 3)
    function = round_trip(layer, x, weight, dynamic=dynamic)
    got, want = x[: 7 - dynamic].clone(), x[: 7 - dynamic].clone()
    with counting() as change:
        result = function(got, weight)
    assert_same((result, got), (layer(want, weight), want))
    assert result[1].data_ptr() == got.data_ptr()
    assert (change.traces, change.lowerings, change.compiles, change.executions) == (0, 0, 0, 1)


def test_training_and_saving_again(round_trip, tmp_path):
    arguments = torch.randn(5, 4, requires_grad=True), torch.randn(4, 3, requires_grad=True)
    round_trip(energy, *arguments).save_compiled_function(str(tmp_path / "again"))
    with counting() as change, (tmp_path / "again").open("rb") as file:
        got = with_gradients(torch.compiler.load_compiled_function(file), *arguments)
    assert_same(got, with_gradients(energy, *arguments))
    assert (change.compiles, change.executions) == (0, 2)


def test_with_the_cache_off_the_trace_alone_is_saved(round_trip, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", "off")
    arguments = torch.randn(5, 4), torch.randn(4, 3)
    function = round_trip(energy, *arguments)
    with counting() as change:
        assert_same(function(*arguments), energy(*arguments))
    assert (change.traces, change.compiles) == (0, 1)


def test_another_build_asks_to_save_again(round_trip, tmp_path, monkeypatch):
    round_trip(energy, torch.randn(5, 4), torch.randn(4, 3))
    monkeypatch.setattr("torch_disc.capture.saved_functions._release", lambda: "another")
    with (
        pytest.raises(torch_disc.DiscError, match="Save it again"),
        (tmp_path / "function").open("rb") as file,
    ):
        torch.compiler.load_compiled_function(file)
