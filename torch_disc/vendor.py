"""What an accelerator's package is written against, besides `Accelerator` and `Capabilities`.

A device with a PJRT plugin needs at most a `Link`. Any other needs a `Compiler`. See docs/accelerators.md.
"""

from torch_disc.errors import CompileError
from torch_disc.runtime.compilers import Compiler
from torch_disc.runtime.compilers.xla import Link
from torch_disc.runtime.xla.device_link import CopyingLink, DlpackLink, Streams
from torch_disc.runtime.xla.pjrt import Device as PjrtDevice
from torch_disc.specs import Executable, Program, Target, TensorSpec
from torch_disc.traits import Defect, Feature, Trait

__all__ = [
    "CompileError", "Compiler", "CopyingLink", "Defect", "DlpackLink", "Executable", "Feature", "Link",
    "PjrtDevice", "Program", "Streams", "Target", "TensorSpec", "Trait",
]  # fmt: skip
