"""Shows on a terminal that a long step is still at work."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from torch_disc.runtime import background

log = logging.getLogger(__name__)

QUIET_SECONDS = 2.0
TICK_SECONDS = 0.5

_line = threading.Lock()  # held by the one step that is shown


@contextlib.contextmanager
def showing(activity: str) -> Iterator[None]:
    """One line, which is erased at the end. Nobody waits for the background, so it shows nothing."""
    stream = sys.stderr
    if background.in_background() or not _is_terminal(stream) or not _line.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(activity, stream, done), name="torch-disc-progress")
    try:
        ticker.start()
        yield
    finally:
        done.set()
        _line.release()
        if ticker.is_alive():
            ticker.join()


def _is_terminal(stream: TextIO | None) -> bool:
    return hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()  # type: ignore[union-attr]


def _tick(activity: str, stream: TextIO, done: threading.Event) -> None:
    start, text = time.monotonic(), ""
    try:
        while not done.wait(TICK_SECONDS if text else QUIET_SECONDS):
            text = f"torch-disc: {activity} ({time.monotonic() - start:.0f} s)"
            print(f"\r{text}", end="", file=stream, flush=True)
        if text:
            print(f"\r{' ' * len(text)}\r", end="", file=stream, flush=True)
    except (OSError, ValueError) as error:
        log.debug("The terminal has gone: %s", error)
