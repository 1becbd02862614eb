"""The environment variables. Each is read when it is needed, and an empty one counts as unset."""

from __future__ import annotations

import enum
import os
import re
from fractions import Fraction
from pathlib import Path

from torch_disc.errors import ConfigurationError

DEFAULT_CACHE_SIZE = 2 * 1024**3


class CacheMode(enum.StrEnum):
    ON = "on"
    OFF = "off"
    READONLY = "readonly"


_MODES = {
    **{mode.value: mode for mode in CacheMode},
    **dict.fromkeys(("1", "true"), CacheMode.ON),
    **dict.fromkeys(("0", "false"), CacheMode.OFF),
}
_SIZE = re.compile(r"(?P<number>[0-9]+(?:\.[0-9]+)?)\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?")


def cache_mode() -> CacheMode:
    text = _read("TORCH_DISC_CACHE") or "on"
    mode = _MODES.get(text.strip().lower())
    if mode is None:
        raise ConfigurationError(f"TORCH_DISC_CACHE is {text!r}. Set it to on, off or readonly.")
    return mode


def cache_size() -> int:
    """The cap on the disk cache, in bytes."""
    text = _read("TORCH_DISC_CACHE_SIZE")
    return DEFAULT_CACHE_SIZE if text is None else parse_size(text, "TORCH_DISC_CACHE_SIZE")


def cache_dir(
    option: str | os.PathLike[str] | None = None, source: str = "The option cache_dir"
) -> Path | None:
    """The cache's folder, or None if nothing names one and the user has no home."""
    if option:
        return _folder(os.fspath(option), source)
    if text := _read("TORCH_DISC_CACHE_DIR"):
        return _folder(text, "TORCH_DISC_CACHE_DIR")
    # The XDG specification says to ignore a relative path.
    for base in (_read("XDG_CACHE_HOME"), os.path.expanduser("~/.cache")):
        if base and os.path.isabs(base):
            return Path(base, "torch_disc")
    return None


def dump_dir() -> Path | None:
    """Where each stage writes its IR, if anywhere."""
    text = _read("TORCH_DISC_DUMP_DIR")
    return None if text is None else _folder(text, "TORCH_DISC_DUMP_DIR")


def parse_size(text: str, source: str) -> int:
    """Read a size such as `500MB` or `4 GiB`. `source` names the setting in the error."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise ConfigurationError(f"{source} is {text!r}. Set it to a size such as 500MB or 4GiB.")
    power = "kmgt".index(match["prefix"]) + 1 if match["prefix"] else 0
    return int(Fraction(match["number"]) * (1024 if match["binary"] else 1000) ** power)


def _read(name: str) -> str | None:
    value = os.environ.get(name, "")
    return value if value.strip() else None


def _folder(text: str, source: str) -> Path:
    if "\0" in text:
        raise ConfigurationError(f"{source} is {text!r}, which is not a valid path.")
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        raise ConfigurationError(f"{source} is {text!r}, but that home is unknown. Give the full path.")
    path = Path(os.path.abspath(expanded))
    if os.path.exists(path) and not os.path.isdir(path):
        raise ConfigurationError(f"{source} is {text!r}, which is a file. Set it to a folder.")
    return path
