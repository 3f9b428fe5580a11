"""Tests of kernels that take a mesh, outside SPMD mode. tests/runtime/spmd has the tests on several devices."""

import pytest
from support import format_tpu_target, skip_without_backend

skip_without_backend()

import numpy as np
import torch
from support.references import assert_same_gradients, randn, to_device
from torch_xla.distributed.spmd import Mesh

import pallas_aot


@pytest.fixture(scope="module")
def meshes(build_fixture):
    return build_fixture("meshes", "cpu", format_tpu_target("v6e"))


def test_single_device_mesh_needs_no_spmd_mode(meshes):
    matmul = pallas_aot.load(meshes.registry)["matmul"]
    inputs = randn(256, 256), randn(256, 128)
    single_device_mesh = Mesh(np.arange(1), (1, 1), ("data", "model"))
    assert_same_gradients(lambda x, w: matmul(x, w, single_device_mesh), torch.matmul, *inputs)


def test_multi_device_mesh_requires_spmd_mode(meshes):
    matmul = pallas_aot.load(meshes.registry)["matmul"]
    with pytest.raises(pallas_aot.ShardingError, match=r"mesh of 4 devices, which requires .* SPMD mode"):
        matmul(*to_device(randn(256, 256), randn(256, 128)), {"mesh": {"data": 2, "model": 2}})


@pytest.mark.slow
def test_verify_and_doctor_report_multi_device_kernel_as_not_run(meshes):
    assert (
        "the program needs 4 devices, but `verify --run` has one"
        in meshes.run_cli("verify", "--run", "--only", "places").stdout
    )
    assert "is built for a mesh of 4 devices" in meshes.run_cli("doctor", "--run", "--only", "places").stdout
