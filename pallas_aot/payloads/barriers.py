"""Derives the `collective_id` of a cross-device barrier that has a tag instead of an explicit id."""

import hashlib

# An explicit `collective_id` is below this value, and derived ids fill the rest of the int32 range.
FIRST_DERIVED_ID = 2**30


def derive_collective_id(barrier_key: str) -> int:
    """Return an id that depends only on `barrier_key`, so that separately built kernels agree on it."""
    digest = hashlib.sha256(barrier_key.encode()).digest()
    return FIRST_DERIVED_ID + int.from_bytes(digest[:4], "big") % FIRST_DERIVED_ID
