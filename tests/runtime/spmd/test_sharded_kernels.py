"""Tests of sharded kernels on four CPU devices."""

import functools
import itertools
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from support import NO_CPU_IMPLEMENTATION, SIDE_EFFECT_KERNELS, format_tpu_target
from support import references as ref
from support.models import affine, attention, compile_fullgraph, scan_in_python
from support.references import (
    assert_close,
    assert_same_gradients,
    get_pending_hlo,
    make_int32_tensor,
    make_random_tensors,
    randn,
    to_device,
)
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers
from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention

import pallas_aot

MESH = xs.Mesh(np.arange(4), (2, 2), ("x", "y"))
BATCH_AND_HEADS_SPEC = ("x", "y", None, None)


@pytest.fixture(scope="module")
def training(build_fixture):
    return build_fixture("training", "cpu", format_tpu_target("v6e"))


@pytest.fixture(scope="module")
def kernels(training):
    return pallas_aot.load(training.registry)


@pytest.fixture(autouse=True)
def _dynamo_reset():
    torch._dynamo.reset()


def shard_flash(kernels):
    kernel = kernels["flash"].sharded(MESH, [BATCH_AND_HEADS_SPEC] * 3, BATCH_AND_HEADS_SPEC)
    return lambda q, k, v: kernel(q, k, v, causal=True, sm_scale=0.125)


def shard_gmm(kernels):
    """Shard rows over the axis x and columns over y, so that each input is replicated over one axis."""
    return kernels["gmm"].sharded(MESH, [("x", None), (None, None, "y"), ("x",)], ("x", "y"))


def compute_gmm_per_shard(lhs, rhs, sizes):
    return torch.cat([ref.gmm(rows, rhs, part) for rows, part in zip(lhs.chunk(2), sizes.chunk(2))])


GROUP_SIZES = make_int32_tensor(100, 0, 28, 5, 60, 63)


def test_sharded_flash_gradients_match_reference(kernels, maybe_compile):
    assert_same_gradients(maybe_compile(shard_flash(kernels)), attention, *make_random_tensors(3, 2, 4, 128, 128))


def test_gmm_sums_gradients_of_replicated_inputs(kernels, maybe_compile):
    gmm = shard_gmm(kernels)
    assert_same_gradients(
        maybe_compile(lambda *args: gmm(*args)), compute_gmm_per_shard, randn(256, 128), randn(3, 128, 256), GROUP_SIZES
    )


@pytest.mark.parametrize(("rows", "axes"), [(16, "x"), (32, ("x", "y")), (32, ("y", "x")), (16, 1), (8, None)])
def test_gradient_is_not_summed_over_unused_mesh_axis(kernels, rows, axes):
    kernel = kernels["affine"].sharded(MESH, {"x": (axes, None), "w": (None, None)}, [(axes, None)])

    def actual_function(x, w):
        output = kernel(x, w)
        torch_xla.sync()  # The tensors saved for the backward pass, one of them a scalar, must survive a sync.
        return output

    assert_same_gradients(actual_function, affine, randn(rows, 128), randn(128, 128) / 8)


def test_sharded_call_casts_inputs_to_logical_dtype(kernels):
    inputs = randn(256, 128), randn(3, 128, 256), GROUP_SIZES
    lhs, rhs, sizes = to_device(*inputs)
    output = shard_gmm(kernels)(lhs + (0 * lhs.max()).double(), rhs, sizes + 0 * sizes.sum())
    assert_close(output, compute_gmm_per_shard(*inputs))


def test_scan_gradients_match_under_spmd(kernels):
    def make_model(flash, gmm, loop):
        def run_layer(carry, weights):
            h = flash(carry, carry * weights[0], carry)
            output = gmm(h[:, 0].reshape(256, 128), weights[1], weights[2]) / 8
            return h + output[:128, :128], output

        return lambda x, *weights: sum(part.mean(0).mean(-1).sum() for part in loop(run_layer, x, weights))

    inputs = (
        randn(2, 4, 128, 128),
        randn(2, 128),
        randn(2, 3, 128, 256),
        torch.stack([GROUP_SIZES, GROUP_SIZES.flip(0)]),
    )
    actual_function = make_model(shard_flash(kernels), shard_gmm(kernels), scan)
    assert_same_gradients(actual_function, make_model(attention, compute_gmm_per_shard, scan_in_python), *inputs)


def test_scan_layers_needs_no_jax_after_any_load(training, monkeypatch):
    class Layer(torch.nn.Module):
        def __init__(self, function, seed):
            super().__init__()
            self.function = function
            self.w = torch.nn.Parameter(randn(128, 128, seed=seed) / 8)

        def forward(self, x):
            return self.function(x, self.w)

    # Undo the patch of `scan.shard_as` that earlier `load` calls made.
    monkeypatch.setattr("torch_xla.experimental.scan.shard_as", xs.xla_sharding.shard_as)
    kernel = pallas_aot.load(training.registry)["affine"]
    actual_layers = [Layer(kernel, seed).to("xla") for seed in range(2)]
    expected_model = torch.nn.Sequential(*[Layer(affine, seed) for seed in range(2)])
    assert_same_gradients(lambda x: scan_layers(actual_layers, x), expected_model, randn(8, 128))


def test_sharded_kernel_compiles_with_dynamic_sizes(kernels):
    kernel = kernels["affine"].sharded(MESH, [("x", None), (None, None)], ("x", None))
    function = compile_fullgraph(lambda x, w: kernel(x, w) + x)

    def actual_function(x, w):
        torch._dynamo.mark_dynamic(x, 0)
        return function(x, w)

    for rows in 16, 64:
        assert_same_gradients(actual_function, lambda x, w: affine(x, w) + x, randn(rows, 128), randn(128, 128) / 8)


def test_sharded_call_preserves_input_sharding(kernels):
    inputs = make_random_tensors(3, 2, 4, 128, 128)
    q, k, v = to_device(*inputs)
    wrapped = xs.mark_sharding(q, MESH, (None, ("x", "y"), None, None))
    original_sharding = torch_xla._XLAC._get_xla_sharding_spec(q)
    for first in q, wrapped:
        output = shard_flash(kernels)(first, k, v)
        assert torch_xla._XLAC._get_xla_sharding_spec(q) == original_sharding
        assert_close(getattr(output, "global_tensor", output), attention(*inputs))


@pytest.mark.parametrize("input_form", ["marked", "wrapped", "computed", "after a replicated call"])
def test_unsharded_call_on_sharded_tensor_warns_once(training, maybe_compile, input_form):
    kernel = pallas_aot.load(training.registry)["affine"]
    inputs = randn(16, 128), randn(128, 128) / 8
    x, w = to_device(*inputs)
    function = maybe_compile(lambda x, w: kernel(x.neg().neg() if input_form == "computed" else x, w))
    if input_form == "after a replicated call":
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "affine is called")
            function(x, w)
    wrapped = xs.mark_sharding(x, MESH, ("x", None))
    if input_form == "wrapped":
        function = kernel
        x = wrapped
    with pytest.warns(
        UserWarning, match=r"affine .* full inputs.*`partition_spec`.*`kernel.sharded"
    ) as warning_records:
        outputs = [function(x, w) for _ in range(2)]
    assert [warning.filename for warning in warning_records if "full inputs" in str(warning.message)] == [__file__]
    assert_close(getattr(outputs[1], "global_tensor", outputs[1]), affine(*inputs))


def test_unsharded_call_miss_suggests_sharding(kernels):
    x, w = to_device(randn(64, 128), randn(128, 128))
    xs.mark_sharding(x, MESH, ("x", None))
    with pytest.raises(pallas_aot.UndeclaredCallError, match=r"(?s)`partition_spec`.*`kernel.sharded.*x: f32\[64, 128"):
        kernels["affine"](x, w)


def test_tpu_graph_calls_kernel_with_shard_shape(training):
    output = shard_flash(pallas_aot.load(training.registry, target="v6e"))(
        *to_device(*make_random_tensors(3, 2, 4, 128, 128))
    )
    (line,) = [line for line in get_pending_hlo(output).splitlines() if '"tpu_custom_call"' in line]
    assert "f32[1,2,128,128]" in line


def test_transforms_return_same_kernel_in_every_order(kernels):
    transforms = [
        lambda kernel: kernel.sharded(MESH, [("x", None), (None, None)], ("x", None)),
        lambda kernel: kernel.padded({"x": ("rows", None)}, ("rows", None)),
        lambda kernel: kernel.in_place({"x": 0}),
    ]
    results = {first(second(third(kernels["affine"]))) for first, second, third in itertools.permutations(transforms)}
    assert len(results) == 1


def test_sharded_rejects_second_call(kernels):
    with pytest.raises(pallas_aot.ShardingError, match="already sharded"):
        shard_gmm(kernels).sharded(MESH, [], [])


def test_sharded_kernel_survives_pickling(kernels):
    kernel = pickle.loads(pickle.dumps(shard_gmm(kernels)))
    inputs = randn(256, 128), randn(3, 128, 256), GROUP_SIZES
    assert_close(kernel(*to_device(*inputs)), compute_gmm_per_shard(*inputs))


@pytest.mark.parametrize(
    ("in_specs", "out_spec", "rows", "message"),
    [
        ([("x", None), (None, None)], (None, None), 16, "omits the mesh axis 'x'"),
        ([("z", None), (None, None)], ("z", None), 16, "names the axis 'z'"),
        ([("x",), (None, None)], ("x", None), 16, "one entry for each dimension"),
        ([("x", None)], ("x", None), 16, "1 input spec for the tensors x and w"),
        ([("x", "x"), (None, None)], ("x", None), 16, "uses a mesh axis twice"),
        ([("x", None), (None, None)], ("x", None), 17, "not divisible by its shard count 2"),
        ([("x", None), (None, None)], ("x", None), 48, r"(?s)those of one shard.*x: f32\[24, 128\]"),
    ],
)
def test_sharded_rejects_invalid_specs(kernels, in_specs, out_spec, rows, message):
    with pytest.raises(pallas_aot.PallasAotError, match=message):
        kernels["affine"].sharded(MESH, in_specs, out_spec)(*to_device(randn(rows, 128), randn(128, 128)))


def test_torch_xla_replacement_shards_attention(project):
    project.write("kernels.yaml", "targets: cpu")
    kernels = pallas_aot.load(project.registry, on_miss="build", manifest=project.path / "kernels.yaml")
    inputs = make_random_tensors(3, 4, 2, 128, 128)
    ids = (torch.arange(512).reshape(4, 128) // 50).int()
    config = SplashAttentionConfig(mesh=str(xs.Mesh(np.arange(4), (2, 2), ("data", "fsdp")))).to_json()

    def flash(q, k, v, spec=BATCH_AND_HEADS_SPEC):
        return custom_kernel.flash_attention(q, k, v, False, *to_device(ids, ids), partition_spec=spec, mesh=MESH)

    with pallas_aot.replace_torch_xla_kernels(kernels):
        assert_same_gradients(flash, functools.partial(ref.attention, segments=(ids, ids)), *inputs)
        causal = functools.partial(ref.attention, causal=True)
        assert_same_gradients(lambda *qkv: splash_attention(*qkv, config), causal, *inputs)
        with pytest.raises(pallas_aot.ShardingError, match="cannot be split along the sequence"):
            flash(*to_device(*inputs), spec=("x", None, "y", None))


@pytest.fixture(scope="module")
def side_effects(build_fixture):
    return build_fixture("side_effects", "cpu", format_tpu_target("v6e")).registry


@pytest.mark.parametrize("name", [*SIDE_EFFECT_KERNELS, "beside_shard_map", "sharded"])
def test_kernel_with_side_effects_passes_partitioning(side_effects, name):
    kernels = pallas_aot.load(side_effects, target="v6e")
    (x,) = to_device(randn(128 if name == "sharded" else 32, 128))
    xs.mark_sharding(x, MESH, ("x", None))
    if name == "sharded":
        spec = (("x", "y"), None)
        output = kernels["one_output"].sharded(MESH, [spec], spec)(x)
    elif name == "beside_shard_map":
        output = kernels[name](x, {"mesh": {"x": 4}})
    else:
        output = kernels[name](x)

    with pytest.raises(Exception, match=NO_CPU_IMPLEMENTATION):
        output.cpu()


def test_cpu_target_runs_side_effects_beside_shard_map(side_effects):
    x = randn(32, 128)
    assert_close(pallas_aot.load(side_effects)["beside_shard_map"](*to_device(x), {"mesh": {"x": 4}}), 4 * x + 3)
