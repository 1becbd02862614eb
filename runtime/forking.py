"""Whether this process inherited a compiler's runtime without its threads, so that using it would hang."""

from __future__ import annotations

import os
import sys

_started = False
inherited = False


def note_runtime_started() -> None:
    global _started
    _started = True


def _after_fork() -> None:
    global inherited
    # The user's own JAX shares XLA's compiler threads with ours.
    inherited = _started or "jax" in sys.modules


os.register_at_fork(after_in_child=_after_fork)
