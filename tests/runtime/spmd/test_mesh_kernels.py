"""Tests of kernels that take a mesh, on four CPU devices."""

import warnings

import numpy as np
import pytest
import torch
import torch_xla.distributed.spmd as xs
from support import JAX_VERSION, NEWEST_JAX, format_tpu_target, make_slow_case
from support.references import assert_close, assert_same_gradients, get_pending_hlo, make_int32_tensor, randn, to_device

import pallas_aot

MESH = xs.Mesh(np.arange(4), (2, 2), ("data", "model"))
SINGLE_DEVICE_MESH = {"mesh": {"data": 1, "model": 1}}
X = randn(256, 256)
W = randn(256, 128)


@pytest.fixture(scope="module", params=[JAX_VERSION, make_slow_case(NEWEST_JAX)])
def registry(build_fixture, request):
    return build_fixture("meshes", "cpu", format_tpu_target("v6e"), jax=request.param).registry


@pytest.fixture(scope="module")
def kernels(registry):
    return pallas_aot.load(registry)


def test_psum_values_and_gradients_match_reference(kernels, maybe_compile):
    assert_same_gradients(maybe_compile(lambda x, w: kernels["matmul"](x, w, MESH)), torch.matmul, X, W)


def test_graph_with_two_calls_on_sharded_tensors_does_not_warn(kernels):
    x, w = to_device(X, W)
    xs.mark_sharding(x, MESH, ("model", "data"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # A kernel that takes a mesh expects global tensors, so it must not warn.
        output = kernels["matmul"](x, w, mesh=MESH) + kernels["matmul"](x * 2, w, mesh=MESH)
    assert_close(output, 3 * X @ W)


def test_axis_indices_match_mesh_coordinates(kernels):
    x = randn(32, 128)
    expected = x.reshape(2, 2, 8, 128).roll(1, 1) + torch.tensor([[0, 1], [10, 11]])[..., None, None]
    assert_close(kernels["places"](*to_device(x), MESH), expected.reshape(32, 128))


def test_single_device_mesh_is_independent_of_other_devices(kernels):
    assert_close(kernels["matmul"](*to_device(X, W), SINGLE_DEVICE_MESH), X @ W)
    assert_close(kernels["places"](*to_device(X[:32, :128]), SINGLE_DEVICE_MESH), X[:32, :128])


def test_out_of_bounds_index_on_one_device_makes_global_result_nan(kernels):
    x = randn(32, 128)
    assert_close(kernels["picked"](*to_device(x, make_int32_tensor(0, 1, 2, 7)), MESH), x[[0, 9, 18, 31]])
    assert kernels["picked"](*to_device(x, make_int32_tensor(0, 1, 8, 7)), MESH).cpu().isnan().all()


@pytest.mark.parametrize(
    ("mesh", "error", "message"),
    [
        (xs.Mesh(np.array([0, 2, 1, 3]), (2, 2), ("data", "model")), pallas_aot.ShardingError, "in the order 0, 1, 2"),
        (xs.Mesh(np.arange(4), (2, 2)), pallas_aot.ShardingError, "axis names"),
        (xs.Mesh(np.arange(4), (2, 2), ("model", "data")), pallas_aot.UndeclaredCallError, "mesh: {model: 2, data: 2}"),
    ],
)
def test_call_rejects_mismatched_mesh(kernels, maybe_compile, mesh, error, message):
    # Fill the call cache with a valid mesh. That entry must not serve the mismatched mesh.
    kernels["matmul"](*to_device(X, W), MESH)
    with pytest.raises((error, torch._dynamo.exc.TorchDynamoException), match=message):
        maybe_compile(lambda x, w: kernels["matmul"](x, w, mesh))(*to_device(X, W))


def test_sharded_rejects_kernel_that_takes_mesh(kernels):
    with pytest.raises(pallas_aot.ShardingError, match="takes a mesh argument"):
        kernels["matmul"].sharded(MESH, [(None, None)] * 2, (None, None))(*to_device(X, W), MESH)


def test_remote_dma_is_lowered_per_shard(registry):
    shifted = pallas_aot.load(registry, target="v6e")["shifted"]
    (x,) = to_device(randn(32, 128))
    text = get_pending_hlo(shifted(x, xs.Mesh(np.arange(4), (4,), ("ring",))))
    assert "SPMDFullToShardShape" in text
    assert "has_communication" in text
    assert "sdy" not in text
    assert 'custom_call_target="tpu_custom_call", operand_layout_constraints={f32[8,128]' in text
    with pytest.raises(pallas_aot.ShardingError, match="1 device and addresses that device by its id"):
        shifted(x, {"mesh": {"ring": 1}})
