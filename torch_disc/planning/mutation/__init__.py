"""How an input that the graph changes is written."""
