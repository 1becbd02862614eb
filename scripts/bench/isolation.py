"""Runs one measurement in a process of its own, and keeps the others away while it is timed."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any


class MeasurementFailed(Exception):
    pass


def cache_folders(folder: str | Path) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TORCH_DISC_CACHE_DIR": f"{folder}/disc"}


def isolated(
    function: Callable[..., Any], *arguments: Any, environment: Mapping[str, str] | None = None
) -> Any:
    """The function and its arguments are pickled. Its result is JSON data."""
    with tempfile.TemporaryDirectory() as folder:
        request, result = Path(folder, "request.pickle"), Path(folder, "result.json")
        request.write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, "-c", f"import {__name__}; {__name__}._serve()", request, result]
        done = subprocess.run(
            command, env={**os.environ, **(environment or {})}, capture_output=True, text=True
        )
        if done.returncode:
            raise MeasurementFailed(
                f"{function.__name__}{arguments} ended with status {done.returncode}:\n{done.stderr[-3000:]}"
            )
        return json.loads(result.read_text())


@functools.cache
def _machine() -> IO[str]:
    return Path(os.environ["BENCH_FOLDER"], "machine.lock").open("w")


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Wait until every other measurement has been timed, or waits here too. Little may follow this block."""
    fcntl.flock(_machine(), fcntl.LOCK_EX)  # this gives up the shared lock first
    yield
    fcntl.flock(_machine(), fcntl.LOCK_UN)


def _serve() -> None:
    fcntl.flock(_machine(), fcntl.LOCK_SH)
    function, arguments = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[2]).write_text(json.dumps(function(*arguments)))
