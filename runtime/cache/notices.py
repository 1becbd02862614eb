"""A fault of the cache is worth one warning, however often it recurs."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Hashable

from torch_disc.errors import DiscWarning

log = logging.getLogger(__name__)

_reported: dict[tuple[Hashable, str], object] = {}


def report(place: Hashable, topic: str, message: str) -> None:
    """Warn once for each place and topic, and log the repeats."""
    token = object()
    if _reported.setdefault((place, topic), token) is token:
        warnings.warn(message, DiscWarning, stacklevel=3)
    else:
        log.info("%s", message)
