"""The wrapper that torch.compile puts around a module."""

from typing import Any


def uncompiled(model: Any) -> Any:
    """The module that was given to torch.compile. Anything else comes back as it is."""
    return getattr(model, "_orig_mod", model)
