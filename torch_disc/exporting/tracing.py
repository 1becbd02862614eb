"""Traces a module with torch.export, and reads what the trace assumes about sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
from torch.export import ExportedProgram

from torch_disc.errors import UnsupportedError
from torch_disc.exporting.formulas import evaluate
from torch_disc.exporting.manifest import Symbol
from torch_disc.lowering.frontend.decompositions import decompositions
from torch_disc.lowering.frontend.generator import share_seeds
from torch_disc.lowering.ir.graph import Var
from torch_disc.lowering.ir.shapes import Size, symbols_of, to_sympy
from torch_disc.runtime.formats.container import FormatError
from torch_disc.torch_private.symbolic import PythonPrinter
from torch_disc.torch_private.tensors import pytree


def trace(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any
) -> ExportedProgram:
    """A functional ATen graph, decomposed as for torch.compile."""
    # A tensor that is given twice would be traced as one input, and a view with its base's strides.
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, dict(kwargs)))
    # AOTAutograd expands the composite ops, while torch.export keeps those that the table lacks.
    composite = {op: _get_decomp_for_cia(op) for op in _collect_all_valid_cia_ops()}
    with torch.no_grad():
        program = torch.export.export(module, args, dict(kwargs), dynamic_shapes=dynamic_shapes, strict=False)
        program = program.run_decompositions(composite | decompositions())
    share_seeds(program.graph_module)
    return program


def formula(number: Any) -> str:
    return PythonPrinter().doprint(to_sympy(number))


class Dimensions:
    """The symbols in a trace's arguments. `arguments` pairs each Var or Size with its example."""

    def __init__(
        self, program: ExportedProgram, arguments: Sequence[tuple[Any, Any]], requested: Any
    ) -> None:
        fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        sizes = [n for x in fakes for n in (x.shape if isinstance(x, torch.Tensor) else [x])]
        self._shapes: Any = next((n.node.shape_env for n in sizes if isinstance(n, torch.SymInt)), None)
        self._ranges = program.range_constraints
        # Tracing takes every size to be 2 or more. As in torch.export, 0 and 1 pass unless a Dim says no.
        roots = (getattr(dim, "root", dim) for dim in pytree.tree_leaves(requested))
        self._two_is_meant = any(getattr(dim, "min", None) == 2 for dim in roots)

        self.symbols: dict[sympy.Symbol, Symbol] = {}
        places = list(_places(arguments))
        for size, leaf, axis, example in sorted(places, key=lambda place: not place[0].expr.is_Symbol):
            shift, rest = size.expr.as_coeff_Add()
            scale, symbol = rest.as_coeff_Mul()
            if symbol.is_Symbol and scale.is_Integer and scale > 0 and symbol not in self.symbols:
                value = (example - int(shift)) // int(scale)
                low, high = self._range(symbol, axis)
                self.symbols[symbol] = Symbol(
                    symbol.name, low, high, value, leaf, axis, int(scale), int(shift)
                )
        if unknown := symbols_of(place[0] for place in places) - self.symbols.keys():
            raise UnsupportedError(
                f"Cannot export: no argument's size tells the value of {unknown.pop()}. Make it static."
            )

    def _range(self, symbol: sympy.Symbol, axis: int | None) -> tuple[int | None, int | None]:
        bounds = self._ranges.get(symbol) or self._shapes.var_to_range[symbol]
        low, high = (int(n) if isinstance(n, sympy.Integer) else None for n in (bounds.lower, bounds.upper))
        return 0 if low == 2 and axis is not None and not self._two_is_meant else low, high

    def conditions(self, asserted: Sequence[Any]) -> tuple[str, ...]:
        """What tracing assumed beyond the ranges, and what the model asserts."""
        guards = self._shapes.get_nontrivial_guards() if self._shapes else []
        relations = [*guards, *(relation.expr for relation in asserted if isinstance(relation, Size))]
        return tuple(dict.fromkeys(self.formula(Size(relation)) for relation in relations))

    def formula(self, number: Any) -> str:
        """Checked now, so that no file is written that cannot be loaded."""
        text = formula(number)
        try:
            evaluate(text, {symbol.name: symbol.example for symbol in self.symbols.values()})
        except FormatError as error:
            raise UnsupportedError(
                f"Cannot export these dynamic sizes: {error}. Make them static."
            ) from error
        return text


def _places(arguments: Sequence[tuple[Any, Any]]) -> Iterator[tuple[Size, int, int | None, int]]:
    for leaf, (value, example) in enumerate(arguments):
        if isinstance(value, Var):
            sizes = enumerate(value.tensor.shape)
            yield from (
                (size, leaf, axis, example.shape[axis]) for axis, size in sizes if isinstance(size, Size)
            )
        elif isinstance(value, Size):
            yield value, leaf, None, example
