"""PyTorch's extensions of sympy, in which traced sizes are written."""

from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = ["PythonPrinter", "SymT", "ValueRanges", "bound_sympy", "functions", "symbol_is_type"]
