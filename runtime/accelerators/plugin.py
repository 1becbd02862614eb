"""An accelerator that is nothing but a PJRT plugin."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from torch_disc.errors import CompileError
from torch_disc.runtime.accelerators.base import STANDARD_DTYPES, Accelerator
from torch_disc.specs import Capabilities

if TYPE_CHECKING:
    from torch_disc.runtime.compilers.xla import Link


class PjrtAccelerator(Accelerator):
    """Compiles the tensors of a torch device type with the PJRT plugin in a shared library.

    `device_type` is usually the name given to torch's PrivateUse1 device, and defaults to `name`.
    `options` go to the plugin's client. Tensors are copied through the host, unless `link` is overridden.
    """

    def __init__(
        self,
        name: str,
        library: str | os.PathLike[str],
        *,
        device_type: str | None = None,
        capabilities: Capabilities | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.device_type = name, device_type or name
        self.compilers = {"xla": capabilities or Capabilities(STANDARD_DTYPES)}
        self.library, self.options = os.fspath(library), dict(options or {})
        super().__init__()

    @functools.cached_property
    def client(self) -> Any:
        from torch_disc.runtime.xla import pjrt

        try:
            return pjrt.plugin_client(self.name, self.library, self.options)
        except pjrt.Error as error:
            raise CompileError(
                f"The PJRT plugin of the {self.name} accelerator ({self.library}) did not start: {error}"
            ) from error

    def device_count(self) -> int:
        return len(self.client.local_devices())

    def fingerprint(self, device: torch.device) -> str:
        kind = self.client.local_devices()[device.index or 0].device_kind
        return f"{kind} {self.client.platform_version} {self._library_digest} {sorted(self.options.items())}"

    @functools.cached_property
    def _library_digest(self) -> str:
        """A plugin's own version may not change with its code. A bare name is the loader's to find."""
        if not os.path.isfile(self.library):
            return self.library
        with open(self.library, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def link(self, device: torch.device) -> Link:
        from torch_disc.runtime.xla import pjrt
        from torch_disc.runtime.xla.device_link import CopyingLink

        return CopyingLink(pjrt.Device(self.client, device.index or 0), {})
