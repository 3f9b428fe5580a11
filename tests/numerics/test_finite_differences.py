"""Tests of `GradientChecker` on NumPy functions whose gradients are known in closed form."""

import pytest

np = pytest.importorskip("numpy")

from pallas_aot.numerics.evaluation import TypedArray, make_cotangents
from pallas_aot.numerics.finite_differences import GradientChecker
from pallas_aot.payloads.artifacts import Artifact, Gradient
from pallas_aot.payloads.signatures import Signature

SIGNIFICAND_BITS = {"f32": 24, "f16": 11, "bf16": 8, "f8e4m3fn": 4}
WEIGHTS = np.random.RandomState(9).standard_normal((128, 128)) / 8


def compute_softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def compute_softmax_vjp(x, cotangent):
    return compute_softmax(x) * (cotangent - (cotangent * compute_softmax(x)).sum(axis=-1, keepdims=True))


# By name: a function and its VJP.
FUNCTIONS = {
    "tanh": (np.tanh, lambda x, cotangent: cotangent / np.cosh(x) ** 2),
    "relu": (lambda x: np.maximum(x, 0), lambda x, cotangent: cotangent * (x > 0)),
    "clip": (lambda x: np.clip(x, -0.5, 0.5), lambda x, cotangent: cotangent * (abs(x) < 0.5)),
    "log": (lambda x: np.log(abs(x)), lambda x, cotangent: cotangent / x),
    "matmul": (lambda x: x @ WEIGHTS, lambda x, cotangent: cotangent @ WEIGHTS.T),
    "softmax": (compute_softmax, compute_softmax_vjp),
}


def round_values(values, dtype):
    significand, exponent = np.frexp(values)
    return np.ldexp(np.round(np.ldexp(significand, SIGNIFICAND_BITS[dtype])), exponent - SIGNIFICAND_BITS[dtype])


def check_gradient(function, vjp, dtype="f32", seed=0, tolerance=0):
    signature = Signature({"x": f"{dtype}[32, 128]"}, {})
    outputs = tuple(signature.get_tensor_specs().values())
    gradient = Gradient(forward=None, backward=None, saved=(), residuals=(), inputs=(0,), outputs=(0,))
    artifact = Artifact(origin="plain", call=None, outputs=outputs, result=0, gradient=gradient)
    x = round_values(np.random.RandomState(seed + 10).standard_normal((32, 128)) / 2, dtype)
    cotangent = round_values(make_cotangents(outputs, gradient)[0], dtype)
    actual = {"the gradient of x": TypedArray(round_values(vjp(x, cotangent), dtype), dtype, is_gradient=True)}

    def run_reference(inputs):
        return {"output 0": TypedArray(round_values(function(*inputs), dtype), dtype)}

    return GradientChecker(artifact, signature, run_reference, round_values).check_gradients([x], actual, tolerance)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_correct_gradient_is_never_mismatch(name, dtype):
    comparisons = [check_gradient(*FUNCTIONS[name], dtype, seed) for seed in range(10)]

    assert [comparison for comparison in comparisons if comparison and not comparison.is_match] == []
    assert dtype != "f32" or all(comparisons)


@pytest.mark.parametrize(("dtype", "factor"), [("f32", 1.2), ("f32", 0), ("f16", 2), ("bf16", -1), ("bf16", 50)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_scaled_gradient_is_mismatch(name, dtype, factor):
    function, vjp = FUNCTIONS[name]

    comparison = check_gradient(function, lambda x, cotangent: factor * vjp(x, cotangent), dtype)

    assert comparison.detail.startswith("the gradient of x disagrees with finite differences")


def test_gradient_with_one_zero_row_is_mismatch():
    function, vjp = FUNCTIONS["matmul"]

    comparison = check_gradient(function, lambda x, cotangent: vjp(x, cotangent) * (np.arange(32) > 0)[:, None])

    assert not comparison.is_match


def test_tolerance_allows_larger_error():
    function, vjp = FUNCTIONS["tanh"]

    assert check_gradient(function, lambda x, cotangent: 1.2 * vjp(x, cotangent), tolerance=0.4).is_match


def test_discontinuous_reference_is_inconclusive():
    assert check_gradient(lambda x: np.round(4 * x), lambda x, cotangent: 0 * x) is None


def test_fp8_is_inconclusive():
    assert check_gradient(*FUNCTIONS["tanh"], "f8e4m3fn") is None
