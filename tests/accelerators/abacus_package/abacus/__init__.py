"""All that a vendor with a PJRT plugin and a PrivateUse1 device has to write."""

import torch_disc

accelerator = torch_disc.PjrtAccelerator("abacus", library="libpjrt_abacus.so")
