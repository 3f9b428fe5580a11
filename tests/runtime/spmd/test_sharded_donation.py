"""Tests of `kernel.in_place` on four CPU devices."""

import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as xs
from support import format_tpu_target
from support.references import assert_close, make_random_tensors, synchronize_device, to_device

import pallas_aot

pytestmark = pytest.mark.slow

MESH = xs.Mesh(np.arange(4), (2, 2), ("rows", "columns"))
SPEC = ("rows", "columns")
X, Y = make_random_tensors(2, 16, 256)


@pytest.fixture
def subtract_(build_fixture):
    torch._dynamo.reset()
    kernel = pallas_aot.load(build_fixture("conventions", "cpu", format_tpu_target("v6e")).registry)["subtract"]
    return kernel.sharded(MESH, [SPEC, SPEC], SPEC).in_place({"x": 0})


@pytest.fixture
def inputs():
    tensors = to_device(X, Y)
    for tensor in tensors:
        xs.mark_sharding(tensor, MESH, SPEC)
    synchronize_device()
    return tensors


def test_sharded_update_preserves_clones_and_sharding(subtract_, maybe_compile, inputs):
    step = maybe_compile(lambda x, y: subtract_(x, y))
    x, y = inputs
    sharding = torch_xla._XLAC._get_xla_sharding_spec(x)
    for step_count in range(3):
        snapshot = x.clone()
        step(x, y)
        assert_close(snapshot, X - step_count * Y)
        synchronize_device()
        assert_close(snapshot, X - step_count * Y)
    assert_close(x, X - 3 * Y)
    assert torch_xla._XLAC._get_xla_sharding_spec(x) == sharding


def test_sharded_update_donates_exclusive_buffer(subtract_, maybe_compile, inputs):
    x, y = inputs
    metrics.clear_all()
    total = maybe_compile(lambda x, y: subtract_(x, y).sum())(x, y)
    synchronize_device()
    _, donated_buffer_count, _ = metrics.metric_data("InputOutputAliasCount")
    assert donated_buffer_count == 1
    assert_close(total, (X - Y).sum())
