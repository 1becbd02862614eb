"""Cache keys: the hash of named parts, and of torch-disc's own source."""

from __future__ import annotations

import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

from torch_disc.runtime.formats import container


def make_key(**parts: Any) -> str:
    """Hash parts that are JSON data. No entry outlives the code that wrote it."""
    text = json.dumps([container.VERSION, SOURCE_DIGEST, parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _source_digest() -> str:
    """A version number is not enough: editable installs and git revisions share one."""
    files: dict[str, Path] = {}
    # In an editable install these are three sibling folders. In a wheel the first holds the others.
    for package in ("torch_disc", "torch_disc.lowering", "torch_disc.runtime"):
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            for path in Path(folder).rglob("[!.]*.py"):
                files[".".join([package, *path.relative_to(folder).parts])] = path
    digest = hashlib.sha256()
    for name, path in sorted(files.items()):
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


# Taken at import, so that it describes the code that runs even if the files change later.
SOURCE_DIGEST = _source_digest()
