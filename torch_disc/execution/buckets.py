"""The ranges of sizes that share an executable."""

from __future__ import annotations

from collections.abc import Iterator

# Below this a size keeps its own executable: padding a batch of 2 to 4 would double the work.
SMALLEST_PADDED = 5


def bucket(size: int) -> tuple[int, int]:
    """The inclusive range around a size. Ranges end at 8, 16, 24, 32, 48, 64, 96, 128, 192, ..."""
    if size < SMALLEST_PADDED:
        return size, size
    width = max(8, 1 << max((size - 1).bit_length() - 2, 0))
    high = -(-size // width) * width
    return max(high - width + 1, SMALLEST_PADDED), high


def buckets_between(low: int, high: int) -> Iterator[tuple[int, int]]:
    """The buckets that cover an inclusive range, cut to it."""
    while low <= high:
        end = min(bucket(low)[1], high)
        yield low, end
        low = end + 1
