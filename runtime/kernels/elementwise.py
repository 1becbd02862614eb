"""A chain of elementwise operations with any number of results, in one pass over memory."""

from __future__ import annotations

from torch_disc.kernel_specs import COLUMN_RUN
from torch_disc.kernel_specs.training import Elementwise
from torch_disc.runtime.kernels.code import ceil_div
from torch_disc.runtime.kernels.formulas import Batch
from torch_disc.runtime.kernels.kernel import Kernel

TASK_ELEMENTS = 8192


def write_elementwise(k: Kernel, description: Elementwise) -> None:
    count, lanes = k.number(description.count), min(2 * k.lanes, COLUMN_RUN)
    line = Batch(k, description.formula.terms, 0, description.formula.stores).line(0)
    for task in k.tasks(ceil_div(count, TASK_ELEMENTS)):
        end = k.min((task + 1) * TASK_ELEMENTS, count)
        whole = end & -lanes
        for column in k.range(task * TASK_ELEMENTS, whole, lanes):
            line.at(column, None, lanes).store(line.stores)
        for column in k.range(whole, end):
            line.at(column, 1, 1).store(line.stores)
