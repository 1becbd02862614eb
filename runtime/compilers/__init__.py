"""Compilers, one to a file. Each is imported only when an accelerator asks for it."""

from __future__ import annotations

from typing import Protocol

from torch_disc.specs import Executable, Program, Target


class Compiler(Protocol):
    """Compiles for one device. Fresh results go through `load` too, like cache hits."""

    target: Target

    def compile(self, program: Program) -> bytes:
        """Bytes that `load` takes in any process with an equal target. Raise CompileError to refuse."""

    def load(self, binary: bytes, program: Program) -> Executable:
        """Raise CompileError if the bytes cannot be used, and the cache builds them again."""
