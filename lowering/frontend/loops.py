"""Has a while_loop carry its Python integers as tensors, which is all that a compiled loop can carry."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from torch_disc.lowering.ir.graph import Graph, Node, TensorType, Var
from torch_disc.lowering.ir.shapes import Size

aten = torch.ops.aten


def with_tensor_carries(node: Node) -> list[Node]:
    """The nodes that stand for `node`."""
    if node.op is not torch.ops.higher_order.while_loop or not node.inputs:
        return [node]
    condition, body, carried, constant = node.args
    places = [i for i, value in enumerate(carried) if not isinstance(value, Var)]
    received = [values[i] for values in (condition.inputs, body.inputs, node.result) for i in places]
    if not places or not all(isinstance(value, Size) and value.expr.is_Symbol for value in received):
        return [node]
    counter = TensorType(torch.int64, (), (), node.inputs[0].tensor.device)

    def tensors(values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(Var(f"counter_{i}", counter) if i in places else value for i, value in enumerate(values))

    def step(op: Any, argument: Any, result: Any, **changes: Any) -> Node:
        return dataclasses.replace(
            node, **{"kwargs": {}, "defines": {}, **changes}, op=op, args=(argument,), result=result
        )

    def wrap(numbers: Sequence[Any], into: Sequence[Var]) -> list[Node]:
        kwargs = {"dtype": counter.dtype, "device": counter.device}
        return [step(aten.scalar_tensor.default, numbers[i], into[i], kwargs=kwargs) for i in places]

    def read(sources: Sequence[Var], into: Sequence[Size]) -> list[Node]:
        return [
            step(aten._local_scalar_dense.default, sources[i], into[i], defines={into[i].expr: ""})
            for i in places
        ]

    def reading(graph: Graph) -> Graph:
        inputs = tensors(graph.inputs)
        return dataclasses.replace(graph, inputs=inputs, nodes=(*read(inputs, graph.inputs), *graph.nodes))

    first, following, last, body = (
        tensors(carried),
        tensors(body.outputs),
        tensors(node.result),
        reading(body),
    )
    body = dataclasses.replace(body, nodes=(*body.nodes, *wrap(body.outputs, following)), outputs=following)
    counters = {node.result[i].expr for i in places}
    defines = {symbol: suffix for symbol, suffix in node.defines.items() if symbol not in counters}
    loop = dataclasses.replace(
        node, args=(reading(condition), body, first, constant), result=last, defines=defines
    )
    return [*wrap(carried, first), loop, *read(last, node.result)]
