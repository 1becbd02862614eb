"""A graph as plain data: nodes, types, and sizes that may be symbolic."""
