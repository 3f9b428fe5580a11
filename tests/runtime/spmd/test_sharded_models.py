"""Tests of padding, attention and Transformers on four CPU devices."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_xla.distributed.spmd as xs
from support.references import assert_same_gradients, get_pending_hlo, make_int32_tensor, randn, to_device
from support.small_models import (
    add_labels,
    assert_same_generation,
    assert_same_training,
    create_model_pair,
    make_batch,
    make_decoder_config,
    make_prompts,
)
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from torch_xla.utils.checkpoint import checkpoint

import pallas_aot
from pallas_aot import ShardingError, UndeclaredCallError

pytestmark = pytest.mark.slow

FSDP_MESH = xs.Mesh(np.arange(4), (4, 1), ("fsdp", "tensor"))
FSDP_AND_TENSOR_MESH = xs.Mesh(np.arange(4), (2, 2), ("fsdp", "tensor"))
ROWS = ("rows", None)


@pytest.fixture(scope="module")
def kernels(build_fixture):
    return pallas_aot.load(build_fixture("transformers", "cpu").registry)


@pytest.fixture(scope="module")
def padding(build_fixture):
    return pallas_aot.load(build_fixture("padding", "cpu").registry)


@pytest.mark.parametrize("rows", [12, 13])
def test_padded_and_sharded_commute(padding, maybe_compile, rows):
    sharding = FSDP_AND_TENSOR_MESH, [("fsdp", None), ("tensor", None)], ("fsdp", "tensor")
    padding_specs = [ROWS, ("columns", None)], ("rows", "columns")
    product = padding["product"].padded(*padding_specs).sharded(*sharding)
    assert product is padding["product"].sharded(*sharding).padded(*padding_specs)
    operands = randn(rows, 128) / 4, randn(11, 128) / 4
    assert_same_gradients(maybe_compile(lambda x, y: product(x, y)), lambda x, y: torch.tanh(x @ y.T), *operands)


def test_padding_is_applied_per_shard(padding):
    flip = padding["same"].sharded(FSDP_MESH, [("fsdp",)], ("fsdp",)).padded([("n",)], ("n",), fill=-1)
    assert flip(*to_device(make_int32_tensor(*range(12)))).tolist() == [-1, 2, 1, -1, 5, 4, -1, 8, 7, -1, 11, 10]
    assert " pad(" not in get_pending_hlo(flip(*to_device(make_int32_tensor(*range(16)))))


def test_padded_miss_reports_shapes_of_one_shard(padding):
    flip = padding["same"].sharded(FSDP_MESH, [("fsdp",)], ("fsdp",)).padded([("n",)], ("n",), fill=-1)
    with pytest.raises(UndeclaredCallError, match=r"(?s)those of one shard.*called with  m: i32\[5\].*m: i32\[8\]$"):
        flip(*to_device(make_int32_tensor(*range(17))))


def test_padded_rejects_dimensions_with_different_shard_counts(padding):
    mismatched_kernel = (
        padding["product"].sharded(FSDP_MESH, [("fsdp", None), (None, None)], ("fsdp", None)).padded([ROWS, ROWS], ROWS)
    )
    with pytest.raises(ShardingError, match="shard counts differ: 4 and 1"):
        mismatched_kernel(*to_device(randn(4, 128), randn(4, 128)))


def test_attention_shards_batch_and_heads(kernels):
    """The registry has 4 heads and batches of up to 4, which is what one device gets."""
    xs.set_global_mesh(FSDP_AND_TENSOR_MESH)
    options = {"is_causal": True, "scale": 0.25, "enable_gqa": True}
    q, k, v = randn(7, 8, 20, 16), randn(7, 4, 20, 16), randn(7, 4, 20, 16, seed=1)
    sdpa = pallas_aot.attention(kernels)
    assert_same_gradients(
        lambda *args: sdpa(*args, **options), lambda *args: F.scaled_dot_product_attention(*args, **options), q, k, v
    )


def test_fsdp_gathers_weights_and_no_activations(kernels, xla_dump_directory):
    xs.set_global_mesh(FSDP_MESH)
    pallas_aot.register_transformers(kernels)
    actual_model, expected_model = create_model_pair(make_decoder_config("mixtral", use_cache=False))
    actual_model.train()._set_gradient_checkpointing(gradient_checkpointing_func=checkpoint)
    wrapped = SpmdFullyShardedDataParallel(
        actual_model, shard_output=lambda out, mesh: xs.mark_sharding(out.logits, mesh, ("fsdp", None, None))
    )
    # Each device has 3 of the 12 batch rows and 102 of the 408 expert assignments.
    inputs = add_labels(make_batch(12, 17))
    sharded = {
        name: xs.mark_sharding(*to_device(x), FSDP_MESH, ("fsdp", None)).global_tensor for name, x in inputs.items()
    }
    earlier_dumps = set(xla_dump_directory.iterdir())
    assert_same_training(wrapped, expected_model, sharded, inputs)
    (compiled,) = [
        path
        for path in set(xla_dump_directory.iterdir()) - earlier_dumps
        if path.name.endswith("after_optimizations.txt")
    ]
    collective_types = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)\(", compiled.read_text()
    )
    shapes = [{*map(int, sizes.split(","))} for sizes in re.findall(r"\[([\d,]+)\]", " ".join(collective_types))]
    assert any(shape >= {72, 80} for shape in shapes)
    assert [shape for shape in shapes if shape & {17, 51, 102, 204, 408}] == []


def test_generate_with_fewer_rows_than_devices_matches_eager(kernels):
    xs.set_global_mesh(FSDP_MESH)
    pallas_aot.register_transformers(kernels)
    assert_same_generation(*create_model_pair(make_decoder_config("mixtral")), make_prompts(3, 5), tokens=2)
