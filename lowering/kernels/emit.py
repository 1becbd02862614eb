"""Puts a real custom call in the place of each placeholder."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxlib.mlir import ir

from torch_disc.kernel_ir import calling, cost
from torch_disc.kernel_ir.graph import KernelGraph, ScheduledStage, to_spec
from torch_disc.lowering import hlo
from torch_disc.lowering.hlo.builder import Builder, Value
from torch_disc.lowering.hlo.locations import served_location
from torch_disc.lowering.hlo.record import Operation
from torch_disc.lowering.ir.shapes import Dim, Shape, is_static, numel
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.calls import Call, PendingKernel
from torch_disc.specs import KernelSpec

TYPED_FFI = 4


class Emitted(NamedTuple):
    spec: KernelSpec
    serves: Sequence[str]  # the ATen op and the user's line of each part
    stages: Sequence[Call]


def emit(block: Block) -> list[Emitted]:
    kernels, specs = block.kernels(), functools.cache(to_spec)
    emitted = []
    for op, kernel in kernels:
        block.b.pause()
        graph, arguments = _graph(op, kernel, is_last=op is kernels[-1][0])
        locations = (itertools.chain(*(call.locations[i] for call in kernel.calls)) for i in (0, 1))
        with served_location(*locations):
            _replace(block, op, kernel, specs(graph).name, arguments)
        serves = [where for call in kernel.calls for where in call.serves]
        emitted.append(Emitted(specs(graph), serves, kernel.calls))
    return emitted


def skipping_nodes(emitted: Sequence[Emitted]) -> tuple[str, ...]:
    """The labels of the nodes whose longest stage skips a bucket's padding."""
    calls = sorted((call for each in emitted for call in each.stages), key=lambda call: call.work)
    longest = {label: call for call in calls for label in call.labels}
    skipping = {call for call in calls if call.skips_padding}
    return tuple(sorted(label for label, call in longest.items() if call in skipping))


def _graph(op: Operation, kernel: PendingKernel, is_last: bool) -> tuple[KernelGraph, list[Shape]]:
    own = {
        calling.WORKERS: cost.workers(sum(call.work for call in kernel.calls)),
        calling.LINGERS: int(not is_last),  # after the module's last kernel, no thread waits for another
        calling.OPERANDS: 1 + kernel.operands,
    }
    arguments: list[Shape] = [(own[i],) for i in range(calling.FIRST_ARGUMENT)]
    stages = []
    for call in kernel.calls:
        stages.append(ScheduledStage(call.stage, call.schedule, tuple(call.buffers), len(arguments)))
        arguments += call.arguments
    return KernelGraph(
        tuple(stages), 1 + kernel.operands, len(op.results) + len(kernel.workspaces)
    ), arguments


def _replace(block: Block, op: Operation, kernel: PendingKernel, name: str, arguments: list[Shape]) -> None:
    b, first = block.b, len(block.b.operations)
    operands = [_numbers(b, arguments), *map(b.value, op.operands)]
    types = [*((x.dtype, x.true_shape) for x in op.results), *kernel.workspaces]
    results = b.emit_many(
        "custom_call",
        operands,
        types,
        call_target_name=ir.StringAttr.get(name),
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), TYPED_FFI),
        backend_config=ir.DictAttr.get(),
        operand_layouts=_row_major([x.rank for x in operands]),
        result_layouts=_row_major([len(shape) for _, shape in types]),
    )
    block.replace([op], (), b.operations[first:], dict(zip(op.results, results, strict=False)), tidies=False)


def _numbers(b: Builder, numbers: list[Shape]) -> Value:
    known = b.constant([numel(n) if is_static(*n) else 0 for n in numbers], torch.int64)

    def bounded(size: Dim) -> Value:
        # No symbol's value, such as a rehearsal's zero, may lead out of a buffer. So each factor is
        # bounded by itself: two negative sizes would make a count of elements that do not exist.
        return hlo.minimum(hlo.maximum(hlo.scalar(b, size, torch.int64), 0), b.stored(size))

    def term(number: Shape) -> Value:
        places = b.constant([number == other for other in numbers], torch.int64)
        return places * functools.reduce(hlo.multiply, map(bounded, number))

    def with_sizes() -> Value:
        return functools.reduce(
            hlo.add, (term(n) for n in dict.fromkeys(numbers) if not is_static(*n)), known
        )

    return b.once(("arguments", *numbers), with_sizes)


def _row_major(ranks: Sequence[int]) -> ir.Attribute:
    orders = (np.arange(rank, dtype=np.int64)[::-1].copy() for rank in ranks)
    return ir.ArrayAttr.get([ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get()) for order in orders])
