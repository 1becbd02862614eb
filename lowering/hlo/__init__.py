"""StableHLO's operations on Values, the same for static, padded and unbounded sizes.

Rules build on these alone, so no rule has to know about padding. An operation that cannot take a
symbolic size raises NeedsStaticSizes, and its region is then compiled for exact sizes.
"""

from torch_disc.lowering.hlo import full_range, symbols  # noqa: F401 (they enter their operations)
from torch_disc.lowering.hlo.contraction import *  # noqa: F403
from torch_disc.lowering.hlo.control import *  # noqa: F403
from torch_disc.lowering.hlo.creation import *  # noqa: F403
from torch_disc.lowering.hlo.elementwise import *  # noqa: F403
from torch_disc.lowering.hlo.indexing import *  # noqa: F403
from torch_disc.lowering.hlo.layout import *  # noqa: F403
from torch_disc.lowering.hlo.movement import *  # noqa: F403
from torch_disc.lowering.hlo.padding import *  # noqa: F403
from torch_disc.lowering.hlo.reduction import *  # noqa: F403
from torch_disc.lowering.hlo.scattering import *  # noqa: F403
