"""The kernel that writes rows into a tensor where it lies."""

from dataclasses import dataclass

from torch_disc.kernel_specs import Number, described


@described
@dataclass(frozen=True)
class RowSwap:
    """A table is `planes` of `length` rows. A position outside it is passed over.

    The operands are the table, `count` int64 positions, and that many rows for each plane. The results are
    the table again, in the same memory, and the rows that it had there.
    """

    planes: Number
    length: Number
    count: Number
    row_bytes: Number
