"""The jobs of the quick slice that are not "compiled", so that no op slips into fallback unseen."""

RELEASE = "2.13."  # others have other entries and samples, and Dynamo captures more or less of them

_LISTED = {}


def pinned(entry, sweep):
    return next(
        (status for status, jobs in _LISTED.items() if f"{entry}:{sweep}" in jobs.split()), "compiled"
    )
