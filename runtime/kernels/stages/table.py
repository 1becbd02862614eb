"""The writer of each kind of stage."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch_disc.kernel_ir import stages
from torch_disc.kernel_ir.schedule import Form, Schedule
from torch_disc.runtime.kernels.kernel import Kernel
from torch_disc.runtime.kernels.stages import column_reduction, elementwise, gemm, moves, row_reduction
from torch_disc.runtime.kernels.stages.attention import decoding, flex, gradients, tiled
from torch_disc.runtime.kernels.stages.convolution import (
    depthwise,
    pooling,
    winograd,
    winograd_gemm,
    winograd_gradient,
)
from torch_disc.runtime.kernels.stages.gemm import grouped
from torch_disc.runtime.kernels.stages.writer import Writer


class _AttentionWriter(Writer[stages.Attention]):
    @classmethod
    def versions(cls, k: Kernel, stage: stages.Attention, schedule: Schedule) -> Iterator[Writer[Any]]:
        yield (decoding.Decoding if schedule.form is Form.GEMV else tiled.Tiled)(k, stage, schedule)


WRITERS: dict[type, type[Writer[Any]]] = {
    stages.Gemm: gemm.GemmWriter,
    stages.GroupedGemm: grouped.GroupedGemmWriter,
    stages.Depthwise: depthwise.DepthwiseWriter,
    stages.DepthwiseGradient: depthwise.DepthwiseGradientWriter,
    stages.MaxPool: pooling.MaxPoolWriter,
    stages.MaxPoolGradient: pooling.MaxPoolGradientWriter,
    stages.WinogradTransform: winograd.WinogradTransformWriter,
    stages.WinogradGemm: winograd_gemm.WinogradGemmWriter,
    stages.WinogradGradient: winograd_gradient.WinogradGradientWriter,
    stages.Attention: _AttentionWriter,
    stages.FlexAttention: flex.FlexAttentionWriter,
    stages.AttentionGradients: gradients.AttentionGradientsWriter,
    stages.Elementwise: elementwise.ElementwiseWriter,
    stages.RowReduction: row_reduction.RowReductionWriter,
    stages.ColumnReduction: column_reduction.ColumnReductionWriter,
    stages.Scatter: moves.ScatterWriter,
    stages.Transposition: moves.TranspositionWriter,
    stages.Concatenation: moves.ConcatenationWriter,
    stages.RowSwap: moves.RowSwapWriter,
}
