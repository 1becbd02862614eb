"""Builds one verified StableHLO module from a graph: signature, body, outputs."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Mapping

import sympy
import torch
from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, stablehlo

from torch_disc.counters import count
from torch_disc.errors import CompileError
from torch_disc.lowering import hlo
from torch_disc.lowering.builder import Builder, Sizes, Type, Value
from torch_disc.lowering.emit import emit_graph, specialized_type
from torch_disc.lowering.graph import Graph, TensorType, Var
from torch_disc.lowering.hlo.symbols import symbol_dtype
from torch_disc.lowering.shapes import Size, inverse
from torch_disc.specs import Capabilities, Program, TensorSpec


def lower(
    graph: Graph,
    sizes: Sizes,
    capabilities: Capabilities,
    device: torch.device,
    memory: Mapping[Var, str] | None = None,
    pause: Callable[[], None] = lambda: None,
) -> Program:
    """Lower a graph whose inputs are Vars and then bare symbols, and whose outputs are Vars.

    `memory` names the memory kind of the outputs that are not to be in the device's own.
    `pause` is called between nodes.
    """
    count("lowerings")
    with _context(), ir.Location.unknown():
        b = Builder(sizes, capabilities, pause)
        tensors = [specialized_type(b, var) for var in graph.inputs if isinstance(var, Var)]
        measured = _measurable_symbols(tensors) if sizes.unbounded else {}
        symbols = [size.expr for size in graph.inputs if isinstance(size, Size)]
        passed = [symbol for symbol in symbols if symbol not in sizes.exact and symbol not in measured]
        inputs = tensors + [TensorType(symbol_dtype(symbol), (), (), device) for symbol in passed]

        module = ir.Module.create()
        main = ir.Operation.create("func.func", regions=1, ip=ir.InsertionPoint(module.body))
        block = main.regions[0].blocks.append(*(b.tensor_type(*_stored_type(t)) for t in inputs))
        with ir.InsertionPoint(block):
            stored = [
                Value(b, block.arguments[i], t.dtype, tuple(_stored_type(t)[1])) for i, t in enumerate(inputs)
            ]
            b.symbols.update(zip(passed, stored[len(tensors) :], strict=True))
            b.symbols.update({symbol: _measure(stored[i], axis) for symbol, (i, axis) in measured.items()})
            arguments = [hlo.transpose(x, inverse(_order(t))) for x, t in zip(stored, tensors, strict=False)]
            results = emit_graph(b, graph, [*arguments, *symbols])

            outputs = [specialized_type(b, var) for var in graph.outputs]
            results = [hlo.transpose(x, _order(t)) for x, t in zip(results, outputs, strict=True)]
            if b.checks and b.failure is not None:
                outputs.append(TensorType(torch.int32, (), (), device))
                results.append(b.failure)
            b.emit_many("func.return", results, [])

        signature = ir.FunctionType.get([x.ir.type for x in stored], [x.ir.type for x in results])
        main.attributes["sym_name"] = ir.StringAttr.get("main")
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise CompileError(f"The StableHLO module is invalid: {error}") from error

        output_specs = [_spec(b, t, device) for t in outputs]
        for i, var in enumerate(graph.outputs):
            if memory and var in memory:
                output_specs[i] = dataclasses.replace(output_specs[i], memory=memory[var])
        return Program(
            stablehlo=module.operation.get_asm(enable_debug_info=True, assume_verified=True),
            digest=hashlib.sha256(module.operation.get_asm(assume_verified=True).encode()).hexdigest(),
            inputs=tuple(_spec(b, t, device) for t in inputs),
            outputs=tuple(output_specs),
            scalars=tuple(symbol.name for symbol in passed),
            checks=tuple(b.checks),
        )


def _context() -> ir.Context:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context(load_on_create_dialects=[])
    context.enable_multithreading(False)  # no threads to lose in a fork
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    stablehlo.register_dialect(context)
    chlo.register_dialect(context)
    return context


def _order(t: TensorType) -> tuple[int, ...]:
    """A permuted dense tensor crosses the boundary as it lies in memory, any other as a copy."""
    return t.dense_order or tuple(range(t.rank))


def _stored_type(t: TensorType) -> Type:
    return t.dtype, [t.shape[axis] for axis in _order(t)]


def _spec(b: Builder, t: TensorType, device: torch.device) -> TensorSpec:
    shape = tuple(None if isinstance(size, Size) else size for size in b.stored_shape(t.shape))
    return TensorSpec(t.dtype, shape, device, _order(t))


def _measurable_symbols(tensors: list[TensorType]) -> dict[sympy.Symbol, tuple[int, int]]:
    """The symbols that are an input's size, each with that input and its stored axis."""
    return {
        size.expr: (i, axis)
        for i, t in reversed(list(enumerate(tensors)))
        for axis, size in enumerate(_stored_type(t)[1])
        if isinstance(size, Size) and size.expr.is_Symbol
    }


def _measure(x: Value, axis: int) -> Value:
    return x.builder.emit("get_dimension_size", [x], torch.int32, (), dimension=axis).to(torch.int64)
