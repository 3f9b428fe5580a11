"""The check of a kernel's gradients by central differences, for a reference that JAX cannot differentiate.

Let L be the inner product of the reference's outputs with the cotangents. For a random direction d, the built gradient
g must predict L(x + d) - L(x - d) = 2 g.d. Over several directions, the root mean square of the prediction error
estimates the norm of the error in g.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_aot.numerics.comparison import Comparison
from pallas_aot.numerics.evaluation import NamedArrays, format_gradient_name, format_output_name, make_cotangents
from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.signatures import Signature

_DIRECTION_SEED = 2
_DIRECTION_COUNT = 3
_MIN_TOLERANCE = 0.02
# An error counts only if it exceeds the estimated error of the differences themselves by this factor.
_NOISE_FACTOR = 4
# If the allowed error is a larger fraction of the gradient than this, agreement proves too little to be reported.
_MAX_CONCLUSIVE_ERROR = 0.5


class _Precision(NamedTuple):
    """The unit roundoff of a dtype, and the relative step that balances rounding error against truncation error."""

    roundoff: float
    step: float


# Differences are too coarse for 8-bit floats, and a complex gradient would need a second direction.
_PRECISIONS = {"f32": _Precision(2**-24, 2**-9), "f16": _Precision(2**-11, 2**-6), "bf16": _Precision(2**-8, 2**-4)}


class _Estimate(NamedTuple):
    """The agreement of one gradient with the differences. Both fields are relative to the gradient's norm.

    Attributes:
        error: The error of the gradient's predictions.
        noise: The error that rounding, curvature and discontinuities of the reference can explain.
    """

    error: float
    noise: float


class GradientChecker:
    """The comparison of an artifact's gradients with central differences of its reference."""

    def __init__(
        self,
        artifact: Artifact,
        signature: Signature,
        run_reference: Callable[[list[np.ndarray]], NamedArrays],
        round_values: Callable[[np.ndarray, str], np.ndarray],
    ) -> None:
        """`run_reference` returns the outputs for a list of inputs, and `round_values` rounds an array to a dtype."""
        assert artifact.gradient
        self._gradient = artifact.gradient
        self._input_specs = list(signature.get_tensor_specs().items())
        self._run_reference = run_reference
        self._round_values = round_values
        self._output_dtypes = [artifact.outputs[index].dtype for index in self._gradient.outputs]
        self._cotangents = make_cotangents(artifact.outputs, self._gradient)

    def check_gradients(self, inputs: Sequence[np.ndarray], actual: NamedArrays, tolerance: float) -> Comparison | None:
        """Compare each gradient in `actual`, the artifact's values for `inputs`, and report the first mismatch.

        Returns None if no gradient is wrong but the differences are too imprecise to confirm all of them.
        """
        tolerance = max(tolerance, _MIN_TOLERANCE)
        is_conclusive = True
        max_error = 0.0
        for input_index in self._gradient.inputs:
            name = format_gradient_name(self._input_specs[input_index][0])
            estimate = self._estimate_error(inputs, input_index, actual[name].array)
            if estimate is None:
                is_conclusive = False
                continue
            allowed_error = tolerance + _NOISE_FACTOR * estimate.noise
            if estimate.error > allowed_error:
                return Comparison(
                    False,
                    f"{name} disagrees with finite differences of its reference "
                    f"(error {estimate.error:.1e}, tolerance {allowed_error:.2g}). "
                    "If it is meant to differ from the derivative, write a `reference` with the same `custom_vjp`.",
                )
            is_conclusive &= allowed_error <= _MAX_CONCLUSIVE_ERROR
            max_error = max(max_error, estimate.error)
        if not is_conclusive:
            return None
        return Comparison(
            True, f"against its reference, forward, and backward by finite differences, error {max_error:.1e}"
        )

    def _estimate_error(self, inputs: Sequence[np.ndarray], input_index: int, gradient: np.ndarray) -> _Estimate | None:
        """Return the error of `gradient`, or None if the dtypes or non-finite outputs rule out differences."""
        dtype = self._input_specs[input_index][1].dtype
        if not {dtype, *self._output_dtypes} <= _PRECISIONS.keys():
            return None
        precision = max(_PRECISIONS[name] for name in (dtype, *self._output_dtypes))
        values = self._round_to_float64(inputs[input_index], dtype)
        # Each element moves in proportion to its value, which preserves signs and so the domain of `log` or `sqrt`.
        magnitudes = np.nan_to_num(np.abs(values), posinf=0)
        generator = np.random.RandomState(_DIRECTION_SEED)
        directions = [magnitudes * generator.choice([-1, 1], values.shape) for _ in range(_DIRECTION_COUNT)]

        # The indices of these arrays are the step size and the direction.
        observed, predicted, rounding_errors = np.zeros((3, 2, _DIRECTION_COUNT))
        for step_index, step in enumerate([precision.step, 2 * precision.step]):
            for direction_index, direction in enumerate(directions):
                upper = self._round_to_float64(values + step * direction, dtype)
                lower = self._round_to_float64(values - step * direction, dtype)
                difference, term_norm = self._subtract_outputs(inputs, input_index, upper, lower)
                index = step_index, direction_index
                observed[index] = difference / (2 * step)
                predicted[index] = np.sum(gradient * _subtract(upper, lower)) / (2 * step)
                rounding_errors[index] = precision.roundoff * term_norm / (2 * step)
        if not np.isfinite(observed).all():
            return None

        norm = max(float(np.linalg.norm((gradient * magnitudes).ravel())), _compute_rms(observed))
        if norm == 0:  # If no element can move, the differences show nothing.
            return _Estimate(0, 0) if magnitudes.any() else None
        residuals = observed - predicted
        # An error in the gradient is the same at both step sizes, but the errors of the differences are not.
        noise = max(_compute_rms(residuals[0] - residuals[1]), _compute_rms(rounding_errors[1]))
        return _Estimate(min(map(_compute_rms, residuals)) / norm, noise / norm)

    def _subtract_outputs(
        self, inputs: Sequence[np.ndarray], input_index: int, upper: np.ndarray, lower: np.ndarray
    ) -> tuple[float, float]:
        """Return L(upper) - L(lower), and the norm of the terms of L that differ between the two."""
        upper_outputs, lower_outputs = (
            self._run_reference([*inputs[:input_index], values, *inputs[input_index + 1 :]])
            for values in (upper, lower)
        )
        total_difference = 0.0
        squared_norm = 0.0
        for output_index, cotangent, dtype in zip(self._gradient.outputs, self._cotangents, self._output_dtypes):
            name = format_output_name(output_index)
            weights = self._round_to_float64(cotangent, dtype)
            differences = _subtract(upper_outputs[name].array, lower_outputs[name].array)
            total_difference += float(np.sum(weights * differences))
            squared_norm += float(np.sum(np.square(weights * upper_outputs[name].array), where=differences != 0))
        return total_difference, math.sqrt(squared_norm)

    def _round_to_float64(self, values: np.ndarray, dtype: str) -> np.ndarray:
        return np.asarray(self._round_values(np.asarray(values), dtype), np.float64)


def _subtract(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left - right`, with 0 for equal infinities."""
    return np.subtract(left, right, out=np.zeros(np.shape(left)), where=left != right)


def _compute_rms(values: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(values)))
