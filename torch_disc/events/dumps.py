"""Writes each stage's IR under TORCH_DISC_DUMP_DIR."""

from __future__ import annotations

import functools
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from torch_disc import settings
from torch_disc.errors import DiscWarning


def folder() -> Path | None:
    """One for each process, so that neither a second run nor another rank overwrites it."""
    root = settings.dump_dir()
    return root and root / _run_name(os.getpid())


def dump(name: str, render: Callable[[], str | None]) -> None:
    """`render` is called only if there is somewhere to write."""
    if (place := folder()) is None or (text := render()) is None:
        return
    try:
        place.mkdir(parents=True, exist_ok=True)
        (place / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        warnings.warn(f"Cannot write dumps to {place}: {error.strerror}.", DiscWarning, stacklevel=1)


@functools.cache
def _run_name(process: int) -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{process}"
