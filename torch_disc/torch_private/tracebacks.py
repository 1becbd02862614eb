"""The stack traces that torch.export records."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from unittest import mock

from torch.utils._traceback import CapturedTraceback


@contextlib.contextmanager
def with_any_source_path() -> Iterator[None]:
    """Patch: torch reads a stack's file names in C++, which raises on one that is not UTF-8.

    The tracer asks for a summary as soon as it has captured a stack, so the present one is the same.
    """
    original = CapturedTraceback.summary

    def summary(captured: CapturedTraceback) -> traceback.StackSummary:
        try:
            return original(captured)
        except RuntimeError:
            return traceback.extract_stack(sys._getframe(1))

    with mock.patch.object(CapturedTraceback, "summary", summary):
        yield
