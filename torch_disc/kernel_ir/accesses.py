"""Where a stage finds its elements.

Whatever varies between layers or batches is an `Argument`, so that one kernel serves them all.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from torch_disc.encoding import Tagged

COLUMN_RUN = 16  # columns that lie in several runs have a multiple of this in each
# Steps along K that one instruction multiplies as a word. A pair of int8 is widened to two int16.
BFLOAT16_PAIR, INT8_PAIR, INT8_QUAD = "bfloat16 pair", "int8 pair", "int8 quad"
# VNNI multiplies unsigned bytes by signed ones. So a weight is read with 128 added, which is taken off later.
BIASED_QUAD = "biased int8 quad"
ITEM_BYTES = {
    "bool": 1, "int8": 1, "uint8": 1, "int16": 2, "int32": 4, "int64": 8, "pointer": 8,
    "bfloat16": 2, "float16": 2, "float32": 4,
    BFLOAT16_PAIR: 2, INT8_PAIR: 1, INT8_QUAD: 1, BIASED_QUAD: 1,  # each as the element that it starts at
}  # fmt: skip


@dataclass(frozen=True)
class Argument(Tagged):
    """A number that each call gives. Each stage counts its own from 0."""

    index: int


Number: TypeAlias = int | Argument


@dataclass(frozen=True)
class Mode:
    """One factor of an axis, as in CuTe's layouts: a size, and a stride in elements."""

    size: Number
    stride: Number


Axis: TypeAlias = tuple[Mode, ...]  # slowest first; the first mode's size is not read
DENSE: Axis = (Mode(0, 1),)


@dataclass(frozen=True)
class Extent:
    """The indices of a padded axis that hold data: `indices` maps the first `count` numbers to them."""

    count: Number
    indices: Axis = DENSE


@dataclass(frozen=True)
class Access(Tagged):
    """Where a stage's nth buffer holds each (batch, row, column). Vectors run along the columns."""

    buffer: int
    dtype: str
    start: Number = 0
    batches: Axis = ()
    rows: Axis = ()
    columns: Axis = ()  # of plain numbers; the last stride is 1, or 0 for a repeated element
    gather: Gather | None = None  # gives the index that `rows` then takes

    @property
    def varies_along_columns(self) -> bool:
        return bool(self.columns and self.columns[-1].stride)


@dataclass(frozen=True)
class Gather:
    """Each row is looked up in a table, as in an embedding. Its index is clamped, as in StableHLO."""

    indices: Access  # int32 or int64, one for each row
    last: Number


@dataclass(frozen=True)
class WindowAxis:
    """Tap t of window n lies at (n * stride + t * dilation - before) / spread, if that is a pixel."""

    size: int  # taps
    spread: int
    stride: Number
    dilation: Number
    before: Number
    length: Number  # pixels
    step: Number  # elements from one pixel to the next
    windows: Number  # with a bucket's padding
    true_windows: Number | None  # if there is such padding; the windows in it hold no pixel


@dataclass(frozen=True)
class SlidingWindow:
    """Each row of an operand is gathered from several taps. A tap outside the image reads zeros.

    A row's index runs over the images, and then over the windows along each axis.
    """

    axes: tuple[WindowAxis, ...]
    image: Number  # elements from one image to the next

    @property
    def taps(self) -> int:
        return math.prod(axis.size for axis in self.axes)
