from pathlib import Path

import pytest

from torch_disc import settings
from torch_disc.errors import ConfigurationError


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        ("", "on"),
        ("ON", "on"),
        ("1", "on"),
        ("True", "on"),
        ("0", "off"),
        ("false", "off"),
        (" ReadOnly ", "readonly"),
    ],
)
def test_cache_mode(text, mode, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE", text)
    assert settings.cache_mode() == mode


@pytest.mark.parametrize(
    ("text", "size"),
    [("", 2**31), ("500MB", 500 * 10**6), ("4 GiB", 2**32), ("1.5kib", 1536), ("2G", 2 * 10**9), ("7", 7)],
)
def test_cache_size(text, size, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_CACHE_SIZE", text)
    assert settings.cache_size() == size


@pytest.mark.parametrize(
    ("name", "text", "read"),
    [
        ("TORCH_DISC_CACHE", "maybe", settings.cache_mode),
        *(
            ("TORCH_DISC_CACHE_SIZE", text, settings.cache_size)
            for text in ("-1", "lots", "nan", "1 XB", "1iB")
        ),
        ("TORCH_DISC_CACHE_DIR", __file__, settings.cache_dir),
        ("TORCH_DISC_CACHE_DIR", "~no-such-user/cache", settings.cache_dir),
        ("TORCH_DISC_DUMP_DIR", __file__, settings.dump_dir),
    ],
)
def test_bad_value_is_an_error_that_names_the_variable(name, text, read, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(ConfigurationError, match=f"{name} is '"):
        read()


def test_cache_dir_precedence(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ü ser")
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert settings.cache_dir() == Path("/home/ü ser/.cache/torch_disc")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert settings.cache_dir() == Path("/xdg/torch_disc")
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", "~/my cache")
    assert settings.cache_dir() == Path("/home/ü ser/my cache")
    assert settings.cache_dir("here") == Path.cwd() / "here"
