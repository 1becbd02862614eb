"""Turns ATen FX graphs into StableHLO. Nothing here knows a device, a cache or PJRT."""
