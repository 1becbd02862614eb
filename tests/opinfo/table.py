"""Renders docs/ops.md."""
