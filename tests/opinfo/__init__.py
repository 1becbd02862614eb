"""Checks the backend against PyTorch's OpInfo database. `scripts/op_coverage` runs the whole sweep."""
