"""Makes the package whole when it is imported straight from a clone.

There `lowering/` and `runtime/` lie beside `torch_disc/`, not inside it. Python searches the working folder
first, so that happens to anyone who runs Python in the clone, whatever they have installed.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_SIBLINGS = ("torch_disc.lowering", "torch_disc.runtime")


class _SiblingFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [os.path.dirname(_PACKAGE)]) if name in _SIBLINGS else None


def adopt_sibling_packages() -> None:
    if not os.path.isdir(os.path.join(_PACKAGE, "runtime")):
        # First in line, since an editable install of another clone would supply its own.
        sys.meta_path.insert(0, _SiblingFinder())
