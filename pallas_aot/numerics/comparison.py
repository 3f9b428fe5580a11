"""Comparison of a kernel's outputs with those of another implementation, within a tolerance for each dtype."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pallas_aot.numerics.evaluation import TRAINING_SUFFIX, NamedArrays
from pallas_aot.numerics.mismatch_report import format_mismatches
from pallas_aot.numerics.scales import compute_scales
from pallas_aot.payloads.artifacts import Check
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.signatures import Signature

_MIN_SCALE = 1e-30  # Far above the smallest normal f32 or bf16, below which a TPU flushes values to 0.
# Below its smallest normal value, the rounding error of a narrow type no longer shrinks with the magnitude.
_SMALLEST_NORMALS = {"f16": 2**-14, "f8e4m3fn": 2**-6, "f8e5m2": 2**-14}


class Comparison(NamedTuple):
    """The result of `compare_outputs`.

    Attributes:
        is_match: Whether every compared array is within its tolerance.
        detail: The description for the user: the first mismatch, or what was compared and the largest error.
        has_nan: Whether the comparison failed because an actual or expected array contains NaN.
        mismatch_lines: Further lines that show how many elements differ, and where they are.
    """

    is_match: bool
    detail: str
    has_nan: bool = False
    mismatch_lines: Sequence[str] = ()


def format_sample_hint(signature: Signature, check: Check) -> str:
    """Return a hint to append to a failure that random integer inputs may have caused, or an empty string."""
    has_integers = not all(DTYPES[spec.dtype].is_inexact for spec in signature.get_tensor_specs().values())
    if has_integers and not check.sampled:
        return " If the kernel needs valid integer inputs, give it a `sample`."
    return ""


def compare_outputs(
    actual: NamedArrays,
    expected: NamedArrays,
    expected_source: str,
    signature: Signature,
    check: Check,
    *,
    on_tpu: bool = False,
) -> Comparison:
    """Compare `actual` with the arrays that `expected` also has, and report the first NaN or mismatch.

    An element's error is its absolute difference divided by its local scale, which `compute_scales` defines.
    `expected_source` names the origin of `expected` in the description, such as "its reference".
    """
    hint = format_sample_hint(signature, check)
    max_error = 0.0
    for name, output in actual.items():
        actual_array = output.array
        is_nan = np.isnan(actual_array)
        if is_nan.any():
            detail = f"{name} of the kernel has NaN at {_find_max_index(is_nan)}.{hint}"
            return Comparison(False, detail, has_nan=True, mismatch_lines=format_mismatches(is_nan))
        # If `expected` has no gradient, it has no forward program, whose outputs must equal those of a plain call.
        expected_output = expected.get(name) or expected.get(name.removesuffix(TRAINING_SUFFIX))
        if expected_output is None or not actual_array.size:
            continue
        expected_array = expected_output.array
        if np.isnan(expected_array).any():
            detail = f"{name} of {expected_source} has NaN at {_find_max_index(np.isnan(expected_array))}.{hint}"
            return Comparison(False, detail, has_nan=True)
        errors = compute_errors(actual_array, expected_array, output.dtype)
        error = float(errors.max())
        tolerance = _get_tolerance(output.dtype, signature, check, on_tpu=on_tpu)
        if error > tolerance:
            index = _find_max_index(errors)
            return Comparison(
                False,
                f"{name} is {actual_array[tuple(index)]:.6g} at {index}, "
                f"where {expected_source} has {expected_array[tuple(index)]:.6g} "
                f"(error {error:.1e}, tolerance {tolerance:.2g}).{hint}",
                mismatch_lines=format_mismatches(errors > tolerance),
            )
        max_error = max(max_error, error)
    if actual.keys() - expected.keys():
        scope = f"forward only, as {expected_source} has no gradient"
    elif any(output.is_gradient for output in actual.values()):
        scope = "forward and backward"
    else:
        scope = "forward"
    return Comparison(True, f"against {expected_source}, {scope}, error {max_error:.1e}")


def compute_errors(actual: np.ndarray, expected: np.ndarray, dtype: str) -> np.ndarray:
    """Return the relative error of each element of `actual`, which has the type `dtype` on the device."""
    with np.errstate(invalid="ignore"):  # Equal infinities match, although their difference is NaN.
        differences = np.where(actual == expected, 0, np.abs(actual - expected))
    if DTYPES[dtype].is_inexact:
        scales = compute_scales(expected, _SMALLEST_NORMALS.get(dtype, 0))
    else:  # An integer's rounding error is 1 at every magnitude, so a small row must not tighten a `tolerance`.
        scales = np.abs(expected).max()
    return np.asarray(differences / np.maximum(scales, _MIN_SCALE))


def _get_tolerance(dtype: str, signature: Signature, check: Check, *, on_tpu: bool) -> float:
    """Return the kernel's `tolerance`, or else the default for an output of type `dtype`."""
    if check.tolerance is not None:
        return check.tolerance
    if not DTYPES[dtype].is_inexact:
        return 0.0
    # An output is no more precise than its 16-bit inputs, and a TPU multiplies matrices in bf16.
    input_dtypes = {spec.dtype for spec in signature.get_tensor_specs().values()}
    limiting_dtypes = {"bf16"} if on_tpu else input_dtypes & {"bf16", "f16"}
    return max(DTYPES[name].tolerance for name in {dtype, *limiting_dtypes})


def _find_max_index(values: np.ndarray) -> list[int]:
    """Return the multidimensional index of the first maximum of `values`."""
    return [int(index) for index in np.unravel_index(values.argmax(), values.shape)]
