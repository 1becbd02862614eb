"""The algorithms that a kernel can run. A stage says what is computed, and its `Schedule` says how."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TypeAlias

from torch_disc.encoding import Tagged
from torch_disc.kernel_ir.accesses import Access, Extent, Number, SlidingWindow
from torch_disc.kernel_ir.expressions import Formula, PairFormula, Term

GEMV_ROWS = 4  # up to here, a product or attention reads its large operand once, where it lies
MOST_GROUPS = 1 << 14
MOST_NARROW_TAPS = 144  # of a convolution on a matrix unit

# Matrix products


@dataclass(frozen=True)
class Factor:
    """A matrix whose elements are the last of `terms`."""

    terms: tuple[Term, ...]
    along_k: bool  # its columns are the summed axis; otherwise its rows are
    columns: int

    @property
    def kind(self) -> str:
        """The type that its elements are read as, or else the operation that makes them."""
        last = self.terms[-1]
        return getattr(last, "dtype", getattr(last, "op", ""))

    def stored_as(self, dtype: str) -> Access | None:
        """Its memory, if that has this type and no gaps along K."""
        match self.terms:
            case (Access(columns=(mode,)) as access,) if self.along_k and mode.stride == 1:
                return access if access.dtype == dtype else None
        return None


@dataclass(frozen=True)
class Branch:
    """Weights with `n` columns, and what is made of their products."""

    n: int
    weights: tuple[Factor, ...]
    epilogue: Formula


class Arithmetic(enum.StrEnum):
    FLOAT32 = enum.auto()
    BFLOAT16 = enum.auto()  # each factor may be taken as that type, however it is stored
    INT8 = enum.auto()  # each `Accumulator` has the bits of an exact int32


@dataclass(frozen=True)
class Gemm(Tagged):
    """For each batch, `a` (M by K) times each weight (K by N).

    With a window it is a convolution's implicit GEMM, and `k` counts the inputs of a single tap.
    """

    batches: Extent
    rows: Extent  # a plain number up to GEMV_ROWS, or an argument
    k: int
    a: Factor
    branches: tuple[Branch, ...]
    arithmetic: Arithmetic = Arithmetic.FLOAT32
    window: SlidingWindow | None = None
    taps_last: bool = False  # a weight's K runs over (input, tap), and not over (tap, input)
    gathers_weight: bool = False  # the window is the weight's, and each batch is one tap of it
    k_ends: Access | None = None  # an int32 for each batch, which sums from the end before it to its own

    @property
    def gathers_a(self) -> bool:
        return self.window is not None and not self.gathers_weight

    @property
    def taps(self) -> int:
        return self.window.taps if self.window and self.gathers_a else 1

    @property
    def weights(self) -> list[Factor]:
        return [weight for branch in self.branches for weight in branch.weights]


@dataclass(frozen=True)
class GroupedGemm(Tagged):
    """Each batch of the weight multiplies one run of the rows, which starts where the last one ended."""

    gemm: Gemm
    ends: Access  # an int32 for each batch


# Convolutions and pooling of channels-last images


@dataclass(frozen=True)
class Depthwise(Tagged):
    """Each `group` of channels by itself. The window's last axis has plain numbers as stride and dilation.

    The weight has a batch for each image, and a row for each tap and input of a group. One that is
    `along_k` has a row for each channel, which runs over (input, tap), and is packed into a workspace.
    """

    rows: Extent
    group: int
    window: SlidingWindow
    x: Access
    branch: Branch


@dataclass(frozen=True)
class DepthwiseGradient(Tagged):
    """The sums over all pixels of grad times x, in the rows of the weight."""

    pixels: Extent
    group: int
    channels: int
    window: SlidingWindow
    x: Access
    grad: Access
    sums: Access


@dataclass(frozen=True)
class MaxPool(Tagged):
    """The largest under each window, and its int64 number in its image: ATen's first, or its last NaN."""

    rows: Extent
    channels: int
    window: SlidingWindow
    x: Access
    values: Access
    indices: Access | None


@dataclass(frozen=True)
class MaxPoolGradient(Tagged):
    """The taps of a pixel are the results whose windows reach it. It sums those that have its number."""

    rows: Extent
    per_image: Number
    channels: int
    window: SlidingWindow
    grad: Access
    indices: Access
    sums: Access


@dataclass(frozen=True)
class WinogradTransform(Tagged):
    """Transforms each tile of inputs, or of a result's gradient. A batch of `points` is one point."""

    tile: int  # results along a side
    is_gradient: bool
    rows: Extent
    channels: int
    window: SlidingWindow  # with a tap for each pixel of a tile
    x: Access
    points: Access
    magnitudes: Access  # (tile, column, row): the largest among each pixel's channels, or NaN


@dataclass(frozen=True)
class WinogradInput:
    """The input of a 3x3 convolution: what the direct sum needs, and the sizes that say where to take it."""

    tiles: Extent
    channels: int
    window: SlidingWindow  # the convolution's own
    x: Access
    magnitudes: Access


@dataclass(frozen=True)
class WinogradGemm(Tagged):
    """From transformed tiles to pixels. A result that its tile's rounding would swamp is summed directly."""

    tile: int
    is_flipped: bool  # the weight stands for its mirror image
    source: WinogradInput
    weight: Access  # (output, input, tap)
    points: Access  # (point, tile, input)
    targets: SlidingWindow  # the row of each result of a tile
    branch: Branch  # with no weights: its epilogue takes the results

    @property
    def rows(self) -> Extent:
        return self.source.tiles


@dataclass(frozen=True)
class WinogradGradient(Tagged):
    """From the products at each point to a weight's gradient, or directly if rounding would swamp it."""

    tile: int
    is_transposed: bool  # so that `grad` is the layer's input, and `source` the gradient
    source: WinogradInput
    pixels: Extent
    outputs: int
    grad: Access  # (pixel, output)
    magnitudes: Access  # of grad
    points: Access  # (point, output, input)
    result: Access  # (output, tap, input)


# Attention. A batch is one head of one sequence, and a row is a position.


@dataclass(frozen=True)
class Attention(Tagged):
    batches: Extent
    group: int  # neighbouring batches that read the same keys and values
    queries: Number
    keys: Number
    diagonal: Number | None  # query i sees the keys up to i + diagonal
    key_width: int
    value_width: int
    query: Factor
    key: Factor
    value: Access
    scale: Access
    mask: Access | None  # with a column for each key
    result: Access
    logsumexp: Access
    arithmetic: Arithmetic


@dataclass(frozen=True)
class BlockList:
    """For each row of query blocks, the key blocks that it attends to. Both tables are int32, row-major."""

    first_row: Access  # an int64 for each head: where its rows start in both tables
    counts: Access
    indices: Access
    rows: Number
    capacity: Number  # of a row of indices


@dataclass(frozen=True)
class FlexAttention(Tagged):
    attention: Attention
    score: PairFormula  # its `Accumulator` is the scaled product
    is_visible: PairFormula
    block_sizes: tuple[Access, Access]  # in queries and in keys: an int64 each, which is at least 1
    lists: tuple[BlockList, ...]  # `is_visible` applies to the blocks of the first alone
    # With any checks, a float32 for each query: 0, or a failed one's number, counting from the score's first.
    failures: Access | None


@dataclass(frozen=True)
class AttentionGradients(Tagged):
    """A batch is one head of keys and values. Batch n serves the queries' batches from n * group on."""

    batches: Extent
    group: Number
    queries: Number
    keys: Number
    is_causal: bool
    key_width: int
    value_width: int
    grad: Access
    query: Access
    key: Access
    value: Access
    result: Access
    logsumexp: Access
    scale: Access
    mask: Access | None
    of_query: Access  # in float32, since it holds the sum so far
    of_key: Access
    of_value: Access


# Formulas and moves


@dataclass(frozen=True)
class Elementwise(Tagged):
    """A formula for one row of any length. A store may write over the operand elements that it has read."""

    count: Number
    formula: Formula


@dataclass(frozen=True)
class RowReduction(Tagged):
    """A formula with reductions along each row of a matrix, such as a norm or a softmax."""

    rows: Extent
    columns: int
    formula: Formula


@dataclass(frozen=True)
class ColumnReduction(Tagged):
    """Reductions over the rows of each batch."""

    batches: Number
    length: Number
    run: Number  # rows that are reduced apart first, which bounds a sum's error
    columns: int
    formula: Formula  # every stored term is a Reduce, and no other is


@dataclass(frozen=True)
class Scatter(Tagged):
    """Merges row n of the updates into the result's row at position n, in order. A bad one is dropped."""

    op: str  # one of REDUCTIONS
    length: Number  # of the result
    count: Number  # of the updates
    columns: int
    positions: Access  # int32 or int64, side by side
    start: tuple[Term, ...]  # the last is what the result holds at first
    updates: tuple[Term, ...]
    result: Access


@dataclass(frozen=True)
class Transposition(Tagged):
    """In each batch, a column of the source becomes a row that the branch's epilogue takes."""

    batches: Number
    source: Factor
    branch: Branch  # with no weights


@dataclass(frozen=True)
class Concatenation(Tagged):
    """The parts' rows side by side become a row that the branch's epilogue takes."""

    rows: Extent
    parts: tuple[Factor, ...]
    branch: Branch  # with no weights


@dataclass(frozen=True)
class RowSwap(Tagged):
    """Reads and writes rows of a table of bytes where it lies. A position outside it is passed over."""

    planes: Number
    length: Number  # of a plane
    count: Number
    row_bytes: Number
    table: Access
    positions: Access  # `count` int64
    old: Access | None  # gets the rows that the table had there
    new: Access | None


Stage: TypeAlias = (
    Gemm | GroupedGemm | Depthwise | DepthwiseGradient | MaxPool | MaxPoolGradient
    | WinogradTransform | WinogradGemm | WinogradGradient | Attention | FlexAttention | AttentionGradients
    | Elementwise | RowReduction | ColumnReduction | Scatter | Transposition | Concatenation | RowSwap
)  # fmt: skip
# These can compute any run of their rows, and so can be fused a tile at a time.
RowStage: TypeAlias = (
    Gemm | Depthwise | MaxPool | WinogradTransform | WinogradGemm | RowReduction | Concatenation
)


def window_of(stage: Stage) -> SlidingWindow | None:
    """Through which a row stage reads its input."""
    return stage.window if isinstance(stage, Gemm | Depthwise | MaxPool) else None
