"""The call of a planned graph: what serves each region, and what is compiled meanwhile."""
