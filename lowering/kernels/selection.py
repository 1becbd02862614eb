"""The order in which kernels take their parts of a module."""

from __future__ import annotations

from jaxlib.mlir import ir

from torch_disc.lowering.hlo.builder import Builder
from torch_disc.lowering.kernels.block import Block
from torch_disc.lowering.kernels.convolution import use_depthwise, use_windowed_product
from torch_disc.lowering.kernels.lines import use_lines
from torch_disc.lowering.kernels.products import use_product
from torch_disc.lowering.kernels.winograd import use_winograd

# The operation that each kernel grows from. A product goes first, since its epilogue costs least.
SEEDS = (
    ("windowed_product", use_windowed_product),
    ("winograd", use_winograd),
    ("dot_general", use_product),
    ("depthwise", use_depthwise),
    ("reduce", use_lines),
)


def use_kernels(b: Builder) -> None:
    """`b` has just emitted the function's return."""
    with ir.InsertionPoint(b.operations[-1].ir):
        block = Block(b)
        for name, use in SEEDS:
            for seed in [op for op in block.operations if op.name == name]:
                b.pause()
                if seed not in block.removed:
                    use(block, seed)
        block.finish()
