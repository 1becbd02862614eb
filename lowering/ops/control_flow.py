"""torch.cond, while_loop, scan and map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import torch_disc.torch_private.references  # noqa: F401 (registers map_impl)
from torch_disc.lowering import hlo
from torch_disc.lowering.emit import emit_graph
from torch_disc.lowering.hlo.builder import Builder, Operand, Value
from torch_disc.lowering.hlo.symbols import symbol_dtype
from torch_disc.lowering.ir.graph import Graph, Node, TensorType, Var
from torch_disc.lowering.registry import lowers

higher_order = torch.ops.higher_order


def _returns_numbers(node: Node) -> str | None:
    return (
        None
        if all(isinstance(result, Var) for result in node.result)
        else "returns something other than tensors"
    )


def _call(b: Builder, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    results = emit_graph(b, graph, arguments)
    return list(results) if isinstance(results, list | tuple) else [results]


def _truth(b: Builder, predicate: Operand) -> Value:
    return hlo.reshape(hlo.scalar(b, predicate, torch.bool), ())


@lowers(higher_order.invoke_subgraph, unless=_returns_numbers)
def invoke_subgraph(body: Graph, identifier: str, *operands: Operand, b: Builder) -> list[Any]:
    """A torch.compiler.nested_compile_region that the importer could not inline."""
    return _call(b, body, operands)


@lowers(torch.ops.aten._local_scalar_dense.default)
def item(x: Value, *, b: Builder, node: Node) -> None:
    """Only inside a branch or a loop: elsewhere Python reads the number."""
    for symbol in node.defines:
        b.bind(symbol, hlo.reshape(x, ()).to(symbol_dtype(symbol)))


@lowers(higher_order.cond, unless=_returns_numbers)
def cond(
    predicate: Operand,
    on_true: Graph,
    on_false: Graph,
    operands: Sequence[Operand],
    *,
    b: Builder,
    out: Sequence[TensorType],
) -> list[Value]:
    types = [(t.dtype, t.shape) for t in out]
    return hlo.cond(
        _truth(b, predicate), lambda: _call(b, on_true, operands), lambda: _call(b, on_false, operands), types
    )


@lowers(higher_order.while_loop, unless=_returns_numbers)
def while_loop(
    condition: Graph, body: Graph, carried: Sequence[Value], constant: Sequence[Operand], *, b: Builder
) -> list[Value]:
    return hlo.while_loop(
        lambda *state: _truth(b, _call(b, condition, [*state, *constant])[0]),
        lambda *state: _call(b, body, [*state, *constant]),
        carried,
    )


@lowers(higher_order.scan, unless=_returns_numbers)
def scan(
    body: Graph,
    initial: Sequence[Value],
    sequences: Sequence[Value],
    constant: Sequence[Operand],
    *,
    b: Builder,
    out: Sequence[TensorType],
) -> list[Value]:
    """The body maps the carry and a row of each sequence to the next carry and a row of each result."""
    count = len(initial)

    def step(i: Value, *state: Value) -> list[Value]:
        rows = [hlo.squeeze(hlo.slice(x, 0, i, 1), [0]) for x in sequences]
        results = _call(b, body, [*state[:count], *rows, *constant])
        pairs = zip(state[count:], results[count:], strict=True)
        return results[:count] + [
            hlo.update_slice(stack, hlo.unsqueeze(row, 0), 0, i) for stack, row in pairs
        ]

    stacks = [hlo.full(b, t.shape, 0, t.dtype) for t in out[count:]]
    return hlo.for_loop(sequences[0].shape[0], step, [*initial, *stacks])


@lowers(higher_order.map_impl, unless=_returns_numbers)
def map_(
    body: Graph,
    sequences: Sequence[Value],
    constant: Sequence[Operand],
    *,
    b: Builder,
    out: Sequence[TensorType],
) -> list[Value]:
    return scan(body, [], sequences, constant, b=b, out=out)
