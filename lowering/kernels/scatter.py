"""A scatter of whole rows, with what makes its updates: elementwise operations, and gathers of rows."""

from __future__ import annotations

import functools

import torch
from jaxlib.mlir.dialects import stablehlo

from torch_disc.kernel_specs import Access, Computed
from torch_disc.kernel_specs.training import Lookup, Scatter
from torch_disc.lowering.hlo.record import Operation, Tensor
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.columns import combiner
from torch_disc.lowering.kernels.groups import Group, operand_terms
from torch_disc.lowering.kernels.lines import ancestors
from torch_disc.lowering.kernels.terms import FLOATS, is_elementwise
from torch_disc.lowering.kernels.views import Matrices, View

LEAST_COLUMNS, LEAST_ELEMENTS = 8, 1 << 16
ELEMENT_COST = 16  # in multiply-adds of a product


def _is_by_rows(op: Operation, rows: Tensor, axes: list[int], window: list[int]) -> bool:
    """Whether a gather or a scatter takes one position for each of `rows`, on the first axis."""
    table, positions = op.operands[:2]
    own_axes = list(range(len(rows.shape) - len(table.shape) + 1, len(rows.shape)))
    is_whole = rows.numel * table.shape[0] == positions.numel * table.numel
    return is_whole and (axes, window) == ([0], own_axes) and 0 not in (table.numel, rows.numel)


def _gathers_rows(op: Operation) -> bool:
    if op.name != "gather" or op.results[0].dtype not in FLOATS:
        return False
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    return _is_by_rows(op, op.results[0], numbers.start_index_map, numbers.offset_dims)


def _is_worthwhile(op: Operation) -> bool:
    start, _, updates = op.operands[:3]
    numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    # XLA makes a few updates in place, where the kernel would copy every other row.
    is_fresh = start.producer is not None and start.producer.name == "broadcast_in_dim"
    return (
        start.dtype == torch.float32
        and _is_by_rows(op, updates, numbers.scattered_dims_to_operand_dims, numbers.update_window_dims)
        and start.numel >= LEAST_COLUMNS * start.shape[0]
        and start.numel + updates.numel >= LEAST_ELEMENTS
        and (is_fresh or 2 * updates.numel >= start.numel)
    )


def use_scatter(block: Block, seed: Operation) -> None:
    if (name := combiner(seed)) is None or not _is_worthwhile(seed):
        return
    group, (start, positions, updates) = Group(block, seed), seed.operands[:3]
    call, count, length = group.call, positions.numel, start.shape[0]
    columns = start.numel // length

    @functools.cache
    def only_feeds_the_seed(x: Tensor) -> bool:
        return all(
            op is seed or (is_elementwise(op) and only_feeds_the_seed(op.results[0])) for op in x.users
        )

    def whole(x: Tensor) -> Access:
        return call.read(Matrices(x, 0, (), (), ()))

    first, terms, lookups = group.terms(), group.terms(), []
    gathers = (x.producer for x in ancestors(updates) if x.producer and _gathers_rows(x.producer))
    for op in sorted(gathers, key=block.operations.index):
        if op.operands[1].numel == count and only_feeds_the_seed(op.results[0]):
            terms.given[op.results[0]] = terms.add(Computed(len(lookups)))
            table, rows = op.operands[0], op.operands[0].shape[0]
            memory = Matrices(table, 0, (), ((rows, columns),), View.dense(columns).digits)
            lookups.append(Lookup(whole(op.operands[1]), call.read(memory), call.argument(rows)))
    reads = (
        whole(positions),
        first.described(call, operand_terms(first, [start], (1, length, columns)))[0],
        tuple(lookups),
        terms.described(call, operand_terms(terms, [updates], (1, count, columns)))[0],
    )
    result = group.store(seed.results[0], None, (1, length, columns))
    assert result is not None
    scatter = Scatter(name, call.argument(length), call.argument(count), columns, *reads, result)
    group.replace(scatter, (start.numel + updates.numel) * ELEMENT_COST)
