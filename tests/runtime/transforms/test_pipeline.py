"""`padded` and `in_place` form one set of transforms. tests/runtime/spmd combines them with `sharded`."""

import pytest
from support import format_tpu_target, skip_without_backend

skip_without_backend()

import torch
from support.references import assert_close, make_random_tensors, to_device

import pallas_aot
from pallas_aot import UsageError

ROWS = ("rows", None)
PADDING = [ROWS, ROWS], ROWS


@pytest.fixture
def kernel(build_fixture):
    return pallas_aot.load(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry)["blocked"]


def test_padded_and_in_place_return_same_kernel_in_either_order(kernel):
    assert kernel.padded(*PADDING).in_place({"x": 0}) is kernel.in_place({"x": 0}).padded(*PADDING)


def test_transforms_return_different_kernels_for_different_arguments(kernel):
    kernels = [
        kernel,
        kernel.padded(*PADDING),
        kernel.padded(*PADDING, fill=1),
        kernel.in_place({"x": 0}),
        kernel.in_place({"y": 0}),
        kernel.in_place({"x": 0}).padded(*PADDING),
    ]

    assert len(set(kernels)) == len(kernels)


def test_in_place_rejects_second_call_after_padded(kernel):
    with pytest.raises(UsageError, match="already updates in place"):
        kernel.in_place({"x": 0}).padded(*PADDING).in_place({"y": 0})


def test_transforms_ignore_later_mutation_of_their_arguments(kernel):
    in_specs = [ROWS, ROWS]
    outputs = {"x": 0}
    transformed_kernel = kernel.in_place(outputs).padded(in_specs, ROWS)
    in_specs.clear()
    outputs.clear()
    x, y = make_random_tensors(2, 10, 256)
    device_x, device_y = to_device(x, y)

    assert transformed_kernel(y=device_y, x=device_x) is device_x
    assert_close(device_x, x - y)


def test_operator_of_transformed_kernel_is_that_of_plain_kernel(kernel):
    x = torch.zeros(16, 256, device="meta")

    assert kernel.padded(*PADDING).in_place({"x": 0}).operator(x, x) is kernel.operator(x, x)
