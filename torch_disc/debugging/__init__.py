"""Ways to see inside: reports, dumps, progress, and the comparison with ATen."""
