"""A torch.compile backend that lowers PyTorch models to StableHLO.

`torch.compile(model, backend="disc")` needs no import. The names below load on first use, so
importing the package starts nothing and changes no setting.
"""

from __future__ import annotations

import importlib
import logging
from typing import TYPE_CHECKING, Any

from torch_disc.counters import stats
from torch_disc.errors import ConfigurationError, DiscError, DiscWarning, UnsupportedError

if TYPE_CHECKING:
    from torch_disc.ahead_of_time import precompile
    from torch_disc.runtime.background import wait_for_compiles

__version__ = "0.1.0"

_LAZY = {
    "precompile": "ahead_of_time",
    "wait_for_compiles": "runtime.background",
}

__all__ = [
    "ConfigurationError",
    "DiscError",
    "DiscWarning",
    "UnsupportedError",
    "precompile",
    "stats",
    "wait_for_compiles",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
