"""Builds one verified StableHLO module from a graph: signature, body, outputs."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from jaxlib.mlir import ir

from torch_disc.counters import count
from torch_disc.errors import CompileError
from torch_disc.flushing import keeping_subnormals
from torch_disc.lowering import hlo
from torch_disc.lowering.caches import unpadded_caches
from torch_disc.lowering.emit import emit_graph, specialized_type
from torch_disc.lowering.hlo.builder import Builder, Sizes, Type, Value
from torch_disc.lowering.hlo.symbols import symbol_dtype
from torch_disc.lowering.ir.context import mlir_context
from torch_disc.lowering.ir.graph import Graph, Node, TensorType, Var, leaves
from torch_disc.lowering.ir.shapes import NeedsStaticSizes, Size, inverse, is_static
from torch_disc.lowering.kernels.emit import Emitted, skipping_nodes
from torch_disc.lowering.kernels.frozen import Frozen
from torch_disc.lowering.kernels.selection import take_anchor, use_kernels
from torch_disc.lowering.kernels.writes.tables import Table
from torch_disc.lowering.row_writes import row_updates, writing_to
from torch_disc.specs import COPIED_BYTES, Capabilities, Program, TensorSpec
from torch_disc.traits import Trait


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
    with mlir_context(), ir.Location.unknown(), keeping_subnormals():
        b = Builder(sizes, capabilities, pause, take_anchor)
        tensors = [specialized_type(b, var) for var in graph.inputs if isinstance(var, Var)]
        measured = _measurable_symbols(tensors) if sizes.unbounded else {}
        symbols = [size.expr for size in graph.inputs if isinstance(size, Size)]
        passed = [symbol for symbol in symbols if symbol not in sizes.exact and symbol not in measured]
        inputs = tensors + [TensorType(symbol_dtype(symbol), (), (), device) for symbol in passed]

        overwrites = {} if memory else _overwrites(b, graph)
        unpadded = {j for j in overwrites.values() if not is_static(*inputs[j].shape)}
        b.batch_sizes = {_stored_type(inputs[j])[1][0] for j in unpadded}
        types = [_first_elements(t) if j in unpadded else _stored_type(t) for j, t in enumerate(inputs)]

        module = ir.Module.create()
        main = ir.Operation.create("func.func", regions=1, ip=ir.InsertionPoint(module.body))
        block = main.regions[0].blocks.append(*(b.tensor_type(*each) for each in types))
        with ir.InsertionPoint(block):
            stored = [Value(b, block.arguments[i], t, tuple(shape)) for i, (t, shape) in enumerate(types)]
            b.symbols.update(zip(passed, stored[len(tensors) :], strict=True))
            b.symbols.update({symbol: _measure(stored[i], axis) for symbol, (i, axis) in measured.items()})
            arguments = [hlo.transpose(x, inverse(_order(t))) for x, t in zip(stored, tensors, strict=False)]
            results, tables = _emit_body(b, graph, [*arguments, *symbols], overwrites)

            outputs = [specialized_type(b, var) for var in graph.outputs]
            for i, (x, t) in enumerate(zip(results, outputs, strict=True)):
                results[i] = x if i in tables else hlo.transpose(x, _order(t))
            kinds = [(memory or {}).get(var, "device") for var in graph.outputs]
            results = list(map(_placed, results, kinds))
            targets = {i: stored[j] for i, j in overwrites.items() if i not in tables}
            if b.checks and b.failure is not None:
                # After an assertion on the device nobody can read an input, and a choice would copy a cache.
                is_fatal = Trait.DEVICE_ASSERTS in capabilities.traits and all(c.asserted for c in b.checks)
                for i, old in () if is_fatal else targets.items():
                    results[i] = hlo.where(hlo.eq(b.failure, 0), results[i], old)
                outputs.append(TensorType(torch.int32, (), (), device))
                results.append(b.failure)
                kinds.append("device")
            b.emit_many("func.return", results, [])
            calls, written = list[Emitted](), list(tables)
            if b.takes_kernels:
                calls, whole = use_kernels(b, targets, list(tables.values()), _frozen(b, graph, stored))
                written += whole
            returned = [x.type for x in block.operations[len(block.operations) - 1].operands]
            can_donate = Trait.OVERWRITES_INPUTS in capabilities.traits
            donated = [(i, j) for i, j in overwrites.items() if can_donate and i not in written]
            is_copying = b.takes_kernels and not can_donate
            copied = [(i, j) for i, j in overwrites.items() if is_copying and i not in written]
            copied = [(i, j) for i, j in copied if stored[j].numel * stored[j].dtype.itemsize <= COPIED_BYTES]

        signature = ir.FunctionType.get([x.ir.type for x in stored], returned)
        main.attributes["sym_name"] = ir.StringAttr.get("main")
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        if memory:
            attributes = [ir.DictAttr.get({"mhlo.memory_kind": ir.StringAttr.get(kind)}) for kind in kinds]
            main.attributes["res_attrs"] = ir.ArrayAttr.get(attributes)
        if donated:
            main.attributes["arg_attrs"] = _aliases(donated, len(stored))
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise CompileError(f"The StableHLO module is invalid: {error}") from error

        identity = module.operation.get_asm(assume_verified=True) + (repr(copied) if copied else "")
        return Program(
            stablehlo=module.operation.get_asm(enable_debug_info=True, assume_verified=True),
            digest=hashlib.sha256(identity.encode()).hexdigest(),
            inputs=tuple(_spec(b, t, device, j in unpadded) for j, t in enumerate(inputs)),
            outputs=tuple(
                _spec(b, t, device, overwrites.get(i) in unpadded, kinds[i]) for i, t in enumerate(outputs)
            ),
            scalars=tuple(symbol.name for symbol in passed),
            checks=tuple(b.checks),
            overwrites=(*donated, *copied, *((i, overwrites[i]) for i in written)),
            written_by_kernels=tuple(written),
            copied_back=tuple(i for i, _ in copied),
            kernels=tuple(dict.fromkeys(call.spec for call in calls)),
            kernel_ops=tuple(where.partition(" ")[0] for call in calls for where in call.serves if where),
            skipping=skipping_nodes(calls) if b.symbols else (),
            takes_directory=bool(graph.frozen),
            without_kernels=tuple(f"{where}: {reason}" for where, reason in b.rejections.items()),
        )


def _frozen(b: Builder, graph: Graph, inputs: list[Value]) -> Frozen:
    if not graph.frozen:
        return Frozen({}, None)
    *_, directory = (i for i, var in enumerate(graph.inputs) if isinstance(var, Var))
    return Frozen({b.tensor(inputs[i]): i for i in graph.frozen}, b.tensor(inputs[directory]))


def _overwrites(b: Builder, graph: Graph) -> dict[int, int]:
    """From each output that may be written over an input, to that input."""
    if not (b.takes_kernels or Trait.OVERWRITES_INPUTS in b.capabilities.traits):
        return {}
    outputs, inputs = ({var: i for i, var in enumerate(side)} for side in (graph.outputs, graph.inputs))
    caches = unpadded_caches(graph) if b.takes_kernels else {}
    for t in (specialized_type(b, old) for _, old in graph.overwrites if old not in caches):
        for size in leaves(t.shape, Size):
            raise NeedsStaticSizes(f"the size {size}")  # a padded copy would be written, and not the input
    return {outputs[new]: inputs[old] for new, old in graph.overwrites}


def _emit_body(
    b: Builder, graph: Graph, arguments: list[Any], overwrites: Mapping[int, int]
) -> tuple[list[Value], dict[int, Table]]:
    """The results, and the table behind each whose rows were written in place. That result is just a byte."""
    updates = row_updates(graph) if overwrites and b.takes_kernels else {}
    tables, table_of = dict[int, Table](), dict[Node, Table]()
    for i, j in overwrites.items():
        if graph.inputs[j] in updates:
            t = specialized_type(b, graph.inputs[j])
            tables[i] = Table(hlo.transpose(arguments[j], _order(t)), tuple(_stored_type(t)[1]), _order(t))
            table_of |= dict.fromkeys(updates[graph.inputs[j]], tables[i])
            arguments[j] = tables[i].contents
    others = [var for i, var in enumerate(graph.outputs) if i not in tables]
    nodes = tuple(writing_to(table_of[node], node) if node in table_of else node for node in graph.nodes)
    results = iter(emit_graph(b, dataclasses.replace(graph, nodes=nodes, outputs=others), arguments))
    return [tables[i].finish() if i in tables else next(results) for i in range(len(graph.outputs))], tables


def _aliases(overwrites: list[tuple[int, int]], input_count: int) -> ir.Attribute:
    int32 = ir.IntegerType.get_signless(32)
    marks = {j: {"tf.aliasing_output": ir.IntegerAttr.get(int32, i)} for i, j in overwrites}
    return ir.ArrayAttr.get([ir.DictAttr.get(marks.get(j, {})) for j in range(input_count)])


def _order(t: TensorType) -> tuple[int, ...]:
    """A permuted dense tensor crosses the boundary as it lies in memory, any other as a copy."""
    return t.dense_order or tuple(range(t.rank))


def _stored_type(t: TensorType) -> Type:
    return t.dtype, [t.shape[axis] for axis in _order(t)]


def _first_elements(t: TensorType) -> Type:
    """All that XLA is told of an unpadded input, whose address it hands to kernels."""
    return t.dtype, [size if is_static(size) else 1 for size in _stored_type(t)[1]]


def _placed(x: Value, memory: str) -> Value:
    if memory == "device":
        return x
    hlo.require_static(x, range(x.rank))  # cutting off padding would copy it out of that memory
    placement = ir.DictAttr.get({"_xla_buffer_placement": ir.StringAttr.get(memory)})
    attributes = {
        "call_target_name": ir.StringAttr.get("annotate_device_placement"),
        "has_side_effect": True,
        "mhlo.frontend_attributes": placement,
    }
    return x.builder.emit("custom_call", [x], x.dtype, x.shape, **attributes)


def _spec(
    b: Builder, t: TensorType, device: torch.device, is_unpadded: bool, memory: str = "device"
) -> TensorSpec:
    stored = t.shape if is_unpadded else b.stored_shape(t.shape)
    shape = tuple(None if isinstance(size, Size) else size for size in stored)
    return TensorSpec(t.dtype, shape, device, _order(t), memory)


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
