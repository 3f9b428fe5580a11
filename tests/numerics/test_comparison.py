"""Unit tests of which arrays `compare_outputs` compares, and of how it describes them."""

import pytest

np = pytest.importorskip("numpy")

from pallas_aot.numerics.comparison import compare_outputs
from pallas_aot.numerics.evaluation import TypedArray
from pallas_aot.payloads.artifacts import Check
from pallas_aot.payloads.signatures import Signature

SIGNATURE = Signature({"x": "f32[2]"}, {})
OUTPUTS = {"first": TypedArray(np.ones(2), "f32")}
OUTPUTS_AND_GRADIENTS = OUTPUTS | {"second": TypedArray(np.ones(2), "f32", is_gradient=True)}


@pytest.mark.parametrize(
    ("actual", "expected", "expected_scope"),
    [
        (OUTPUTS, OUTPUTS, "forward"),
        (OUTPUTS_AND_GRADIENTS, OUTPUTS_AND_GRADIENTS, "forward and backward"),
        (OUTPUTS_AND_GRADIENTS, OUTPUTS, "forward only, as its reference has no gradient"),
    ],
)
def test_compare_outputs_reports_whether_gradients_were_compared(actual, expected, expected_scope):
    comparison = compare_outputs(actual, expected, "its reference", SIGNATURE, Check())

    assert comparison.detail == f"against its reference, {expected_scope}, error 0.0e+00"


def test_forward_program_is_compared_even_if_reference_has_no_gradient():
    expected = {"output 0": TypedArray(np.ones(2), "f32")}
    actual = expected | {"output 0 in training": TypedArray(np.zeros(2), "f32")}

    comparison = compare_outputs(actual, expected, "its reference", SIGNATURE, Check())

    assert comparison.detail.startswith("output 0 in training is 0 at [0], where its reference has 1")
