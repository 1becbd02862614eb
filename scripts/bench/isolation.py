"""Runs one measurement in a process of its own."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class MeasurementFailed(Exception):
    pass


def isolated(function: str, *arguments: Any, environment: Mapping[str, str] | None = None) -> Any:
    """Call "module.function" of this package. Its arguments and its result are JSON."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", __name__, function, json.dumps(arguments), str(result)]
        done = subprocess.run(
            command, env={**os.environ, **(environment or {})}, capture_output=True, text=True
        )
        if done.returncode:
            raise MeasurementFailed(
                f"{function}{arguments} ended with status {done.returncode}:\n{done.stderr[-3000:]}"
            )
        return json.loads(result.read_text())


if __name__ == "__main__":
    module, _, name = sys.argv[1].partition(".")
    outcome = getattr(importlib.import_module(f"bench.{module}"), name)(*json.loads(sys.argv[2]))
    Path(sys.argv[3]).write_text(json.dumps(outcome))
