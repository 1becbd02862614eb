"""The benchmark. `scripts/benchmark --help` says how to run it, and docs/performance.md what it measures."""
