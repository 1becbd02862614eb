"""A forked child inherits thread pools without their threads, and would hang in them."""

from __future__ import annotations

import ctypes
import os
import sys

_OMP_PAUSE_SOFT = 1

_started = False
inherited = False  # whether XLA had started before the fork, and so must not be used


def note_runtime_started() -> None:
    global _started
    _started = True


def _jax_has_started() -> bool:
    """The user's own JAX shares XLA's compiler threads with ours. Merely importing it starts none."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    # Its `backends_are_initialized` takes a lock, which a thread that is gone may hold.
    return bridge is not None and bool(getattr(bridge, "_backends", True))


def _release_openmp_threads() -> None:
    """Loading weights starts ATen's pool. With none left at the fork, each side starts its own."""
    # torch loads its OpenMP library into the global scope.
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _after_fork() -> None:
    global inherited
    inherited = _started or _jax_has_started()


os.register_at_fork(before=_release_openmp_threads, after_in_child=_after_fork)
