"""Equivalent ways to write a computation, and the choice among them."""
