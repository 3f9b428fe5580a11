"""The description of where in an array a comparison failed: a count, index ranges and a small map."""

import itertools
import math

import numpy as np

_MAX_RANGE_COUNT = 4
_MAP_HEIGHT = 8
_MAP_WIDTH = 32


def format_mismatches(is_mismatch: np.ndarray) -> list[str]:
    """Return lines that describe the true elements of `is_mismatch`, of which there must be at least one."""
    if is_mismatch.size == 1:
        return []
    all_axes = set(range(is_mismatch.ndim))
    ranges = [_format_ranges(is_mismatch.any(axis=tuple(all_axes - {axis}))) for axis in range(is_mismatch.ndim)]
    lines = [
        f"{np.count_nonzero(is_mismatch):,} of {is_mismatch.size:,} elements differ, "
        f"within [{', '.join(ranges)}] of shape {list(is_mismatch.shape)}."
    ]
    if not is_mismatch.all():
        lines += _format_map(is_mismatch)
    return lines


def _format_ranges(is_selected: np.ndarray) -> str:
    """Return the indices of the true elements of a vector as slices, such as "0:8 16:24", or ":" for all of them."""
    if is_selected.all():
        return ":"
    edges = np.flatnonzero(np.diff(is_selected, prepend=False, append=False))
    starts = edges[0::2]
    stops = edges[1::2]
    if len(starts) > _MAX_RANGE_COUNT:
        return f"{starts[0]}:{stops[-1]}"
    return " ".join(str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in zip(starts, stops))


def _format_map(is_mismatch: np.ndarray) -> list[str]:
    """Return a character map of the last two dimensions of `is_mismatch`, summed over all the other dimensions."""
    matrices = np.atleast_2d(is_mismatch)
    matrices = matrices.reshape(-1, *matrices.shape[-2:])
    row_edges = _split_range(matrices.shape[1], _MAP_HEIGHT)
    column_edges = _split_range(matrices.shape[2], _MAP_WIDTH)
    subject = "the last two dimensions" if is_mismatch.ndim > 2 else "the array"
    lines = [f"Map of {subject}, {column_edges[1]} columns per cell (# all differ, + some differ, . none differ):"]
    labels = [f"{start}:{stop}" for start, stop in itertools.pairwise(row_edges)]
    for label, (start, stop) in zip(labels, itertools.pairwise(row_edges)):
        cells = [matrices[:, start:stop, left:right] for left, right in itertools.pairwise(column_edges)]
        lines.append(f"  rows {label:<{len(labels[-1])}}  {''.join(map(_format_cell, cells))}")
    return lines


def _split_range(size: int, max_part_count: int) -> list[int]:
    """Return the edges of at most `max_part_count` parts of `range(size)`. Their length is a power of two."""
    part_length = 1 << (math.ceil(size / max_part_count) - 1).bit_length()
    return [*range(0, size, part_length), size]


def _format_cell(is_mismatch: np.ndarray) -> str:
    if is_mismatch.all():
        return "#"
    return "+" if is_mismatch.any() else "."
