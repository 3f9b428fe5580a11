"""Tests that `compare_outputs` judges each error against the scale of its own row or column."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

np = pytest.importorskip("numpy")

from pallas_aot.numerics.comparison import compare_outputs
from pallas_aot.numerics.evaluation import TypedArray
from pallas_aot.numerics.scales import compute_scales
from pallas_aot.payloads.artifacts import Check
from pallas_aot.payloads.signatures import Signature

BF16_ROUNDOFF = 2**-8
SHAPES = st.lists(st.sampled_from([1, 2, 3, 31, 64]), max_size=3)


def make_normal(*shape, seed=0):
    return np.asarray(np.random.RandomState(seed).standard_normal(shape))


def compare_arrays(actual, expected, dtype="bf16", tolerance=None):
    arrays = [{"output 0": TypedArray(array, dtype)} for array in (actual, expected)]
    return compare_outputs(*arrays, "its reference", Signature({}, {}), Check(tolerance=tolerance))


def make_causal_means(length=4096):
    """Return the output of uniform causal attention, whose rows shrink with the square root of their index."""
    return make_normal(length, 128).cumsum(axis=0) / np.arange(1, length + 1)[:, None]


@pytest.mark.parametrize("transpose", [False, True])
def test_halved_small_rows_are_mismatch(transpose):
    expected = make_causal_means()
    actual = expected.copy()
    actual[3072:] /= 2
    assert np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()  # The global scale would hide the error.

    comparison = compare_arrays(actual.T, expected.T) if transpose else compare_arrays(actual, expected)

    assert not comparison.is_match


def test_large_row_does_not_hide_error_in_adjacent_row():
    expected = make_normal(64, 128)
    expected[10] *= 1000
    actual = expected.copy()
    actual[11] *= 1.5

    assert not compare_arrays(actual, expected).is_match


@pytest.mark.parametrize("mask_values", [[-1e4], [-1e9], [-np.inf], [-2.4e38, -1e9]])
def test_mask_values_do_not_hide_error_in_same_row(mask_values):
    expected = make_normal(64, 128)
    for index, mask_value in enumerate(mask_values):
        expected[:, 8 + 60 * index :] += mask_value
    actual = expected.copy()
    actual[:, :8] += 1

    assert not compare_arrays(actual, expected).is_match


def test_mask_value_is_compared_at_its_own_scale():
    expected = np.where(np.tri(64, dtype=bool), make_normal(64, 64), -1e9)

    assert compare_arrays(expected * (1 + BF16_ROUNDOFF), expected).is_match
    assert not compare_arrays(np.maximum(expected, -1e8), expected).is_match


@pytest.mark.parametrize("rows", [slice(0, 1), slice(100, 132)], ids=["one_row", "region"])
def test_rounding_error_in_rows_that_cancel_to_zero_is_match(rows):
    expected = make_normal(256, 128)
    expected[rows] = 0

    assert compare_arrays(expected + BF16_ROUNDOFF * make_normal(256, 128, seed=1), expected).is_match


def test_rounding_error_of_subnormal_rows_is_match():
    expected = make_normal(64, 128)
    expected[32:] *= 1e-3
    subnormal_step = 2**-9

    assert compare_arrays(np.round(expected / subnormal_step) * subnormal_step, expected, "f8e4m3fn").is_match


def test_tolerance_replaces_default_of_dtype():
    expected = make_causal_means()

    assert not compare_arrays(expected * 1.1, expected).is_match
    assert compare_arrays(expected * 1.1, expected, tolerance=0.11).is_match


def test_integer_tolerance_allows_same_error_in_small_rows():
    expected = np.repeat([[127.0], [2.0]], 32, axis=0) * np.ones(128)

    assert compare_arrays(expected - 1, expected, "i8", tolerance=0.01).is_match


def test_nan_in_gradient_is_mismatch_even_if_reference_has_no_gradient():
    expected = {"output 0": TypedArray(np.ones(2), "f32")}
    actual = expected | {"the gradient of x": TypedArray(np.array([1, np.nan]), "f32", is_gradient=True)}

    comparison = compare_outputs(actual, expected, "its reference", Signature({}, {}), Check())

    assert comparison.detail == "the gradient of x of the kernel has NaN at [1]."


@given(SHAPES, st.integers(0, 100), st.sampled_from([1e-20, 1, 1e3]))
def test_identically_distributed_elements_all_get_global_scale(shape, seed, factor):
    expected = np.asarray(make_normal(*shape, seed=seed) * factor)

    np.testing.assert_array_equal(compute_scales(expected, 0), np.full(shape, np.abs(expected).max()))


@given(SHAPES, st.integers(0, 100))
def test_scale_lies_between_own_magnitude_and_largest_magnitude(shape, seed):
    expected = np.asarray(make_normal(*shape, seed=seed) * np.exp(8 * make_normal(*shape, seed=seed + 1)))
    original = expected.copy()

    scales = compute_scales(expected, 0)

    assert (np.abs(original) <= scales).all()
    assert scales.max() <= np.abs(original).max()
    np.testing.assert_array_equal(expected, original)


def test_bf16_rounding_in_attention_gradient_is_match():
    """Flash attention computes dq from its rounded output, and a saturated softmax cancels most of each row."""
    q, k, v, cotangent = (make_normal(256, 32, 128, seed=seed) / 2 for seed in range(4))
    weights = np.exp(q @ k.mT) * np.tri(32)
    weights /= weights.sum(axis=-1, keepdims=True)
    output = weights @ v
    rounded_output = output * (1 + BF16_ROUNDOFF * np.random.RandomState(4).uniform(-1, 1, output.shape) / 2)

    actual, expected = (
        weights * (cotangent @ v.mT - (cotangent * values).sum(axis=-1, keepdims=True)) @ k
        for values in (rounded_output, output)
    )

    assert compare_arrays(actual, expected).is_match
