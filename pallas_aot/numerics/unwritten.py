"""The detection of output elements that derive from uninitialized memory, by comparing two runs of a kernel.

The runs differ only in the contents of uninitialized memory. So a NaN that the arithmetic produces is the same in both.
"""

from collections.abc import Mapping

import numpy as np

from pallas_aot.numerics.comparison import compute_errors
from pallas_aot.numerics.evaluation import NamedArrays
from pallas_aot.payloads.dtypes import DTYPES


def find_unwritten_elements(first_run: NamedArrays, second_run: NamedArrays) -> dict[str, np.ndarray]:
    """Return a mask of the elements that differ between the runs, for each array that has any."""
    masks = {}
    for name, output in first_run.items():
        if not output.array.size:
            continue
        first = output.array
        second = second_run[name].array
        # XLA compiles each run separately, so their rounding errors may differ.
        errors = compute_errors(
            np.where(np.isnan(first), 0, first), np.where(np.isnan(second), 0, second), output.dtype
        )
        is_different = np.asarray((np.isnan(first) != np.isnan(second)) | (errors > DTYPES[output.dtype].tolerance))
        if is_different.any():
            masks[name] = is_different
    return masks


def clear_elements(arrays: NamedArrays, masks: Mapping[str, np.ndarray]) -> NamedArrays:
    """Return `arrays` with 0 in the elements that `masks` selects, so that a comparison ignores them."""
    return {
        name: output._replace(array=np.where(masks[name], 0, output.array)) if name in masks else output
        for name, output in arrays.items()
    }
