"""Generates CPU kernels with LLVM, for XLA to call. docs/kernels.md describes the stages."""
