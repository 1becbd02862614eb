"""Every departure from "equal to eager within OpInfo's tolerance", with its reason."""

# Entries whose results are compared in shape, dtype and strides alone. So are those that draw random
# numbers, which the judge detects: tests/lowering/test_random.py checks their distributions.
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}

# Eager does not say which of equal elements these choose, so the indices must only point at the values.
ANY_TIE = {"topk", "kthvalue"}

# (entry, sweep or None for all) -> (rtol, atol, reason)
TOLERANCES = {}

# (entry, sweep or None for all) -> reason
SKIPS = {}


def lookup(table, entry, sweep):
    return table.get((entry, sweep), table.get((entry, None)))
