"""Exported models. Only `exporter` traces: the rest imports neither Dynamo, sympy nor the lowering rules."""
