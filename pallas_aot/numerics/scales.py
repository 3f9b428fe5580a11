"""The local scale of each element of an expected array, which is the denominator of that element's relative error.

A rounding error is proportional to the terms that were summed, not to the result, so an element's own magnitude is
too strict a scale. The array's largest magnitude is too lenient, because one large row or a mask value then hides an
error in all the others. The scale is therefore that of the element's row or column.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A line's scale is this multiple of its largest magnitude. With this factor and the next, the rounding errors in the
# gradients of bf16 flash attention with a saturated softmax are half of bf16's tolerance, and a halved row is twice it.
_LINE_HEADROOM = 12
_QUARTILE_HEADROOM = 4  # No scale is below this multiple of the first quartile of the lines' largest magnitudes.
_MIN_GROUP_SIZE = 32  # Short lines are grouped to this many elements, since the maximum of a few may be near 0.
_NEIGHBOR_COUNT = 4  # On each side of a line. Neighbors bound the scale of a line whose terms cancel.
_MIN_MASK_MAGNITUDE = 2**13  # The smallest customary mask value is -1e4.
_MASK_SPREAD = 4  # The values that come from one mask constant are within this factor of each other.
_MASK_GAP = 2**8  # Mask values exceed all the other values by at least this factor.


def compute_scales(expected: np.ndarray, min_scale: float) -> np.ndarray:
    """Return the scale of each element of the non-empty array `expected`.

    No scale exceeds the largest finite magnitude in `expected`, and no other scale is below `min_scale`. A mask value,
    such as -1e9 among logits, is its own scale and does not affect the scale of any other element.
    """
    magnitudes = np.nan_to_num(np.abs(np.atleast_2d(expected)), copy=False, posinf=0)
    matrices = magnitudes.reshape(-1, *magnitudes.shape[-2:])
    is_mask = matrices >= _find_mask_threshold(matrices)
    mask_magnitudes = matrices[is_mask]
    matrices[is_mask] = 0

    all_rows = matrices.reshape(1, -1, matrices.shape[-1])
    row_scales = _compute_line_scales(all_rows).reshape(*matrices.shape[:2], 1)
    column_scales = np.full(matrices.shape[2], np.inf)
    if matrices[0].size >= _MIN_GROUP_SIZE:  # Unlike rows, columns cannot be grouped across matrices.
        column_scales = _compute_line_scales(matrices.swapaxes(1, 2))[:, None, :]
    scales = np.minimum(row_scales, column_scales)
    np.maximum(scales, min_scale, out=scales)
    np.minimum(scales, matrices.max(), out=scales)
    scales[is_mask] = mask_magnitudes
    return scales.reshape(expected.shape)


def _find_mask_threshold(magnitudes: np.ndarray) -> float:
    """Return the magnitude from which elements are mask values, or infinity if there are none.

    Mask values are large, nearly equal, and far above every other value. An array may have several such levels.
    """
    threshold = math.inf
    largest = float(magnitudes.max())
    while largest >= _MIN_MASK_MAGNITUDE:
        level = largest / _MASK_SPREAD
        is_below = magnitudes < level
        next_largest = float(magnitudes.max(where=is_below, initial=0))
        if not is_below.any() or next_largest > largest / _MASK_GAP:
            break
        threshold = level
        largest = next_largest
    return threshold


def _compute_line_scales(magnitudes: np.ndarray) -> np.ndarray:
    """Return the scale of each line of `magnitudes`, whose shape is [matrix, line, element], as [matrix, line]."""
    _, line_count, line_length = magnitudes.shape
    lines_per_group = math.ceil(_MIN_GROUP_SIZE / line_length)
    group_count = max(1, line_count // lines_per_group)  # The last group also takes the remaining lines.
    group_maxima = np.maximum.reduceat(magnitudes.max(axis=2), np.arange(group_count) * lines_per_group, axis=1)

    padded_maxima = np.pad(group_maxima, ((0, 0), (_NEIGHBOR_COUNT, _NEIGHBOR_COUNT)), mode="reflect")
    neighbor_medians = np.median(sliding_window_view(padded_maxima, 2 * _NEIGHBOR_COUNT + 1, axis=1), axis=2)
    group_scales = _LINE_HEADROOM * np.maximum(group_maxima, neighbor_medians)

    # A region in which every line cancels to 0 still has rounding errors, which are those of the smaller other lines.
    nonzero_maxima = group_maxima[group_maxima > 0]
    if nonzero_maxima.size:
        group_scales = np.maximum(group_scales, _QUARTILE_HEADROOM * np.quantile(nonzero_maxima, 0.25, method="lower"))
    return group_scales[:, np.minimum(np.arange(line_count) // lines_per_group, group_count - 1)]
