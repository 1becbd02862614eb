"""Operations by name, for the modules that they are built on. The module that defines one enters it."""

from collections.abc import Callable
from typing import Any

OPERATIONS: dict[str, Callable[..., Any]] = {}
