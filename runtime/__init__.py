"""Compiles StableHLO programs, caches the executables and runs them on torch's memory."""
