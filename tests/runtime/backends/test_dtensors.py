"""`kernel.sharded` over a DeviceMesh.

torch_tpu's own process group has one device here. So a mesh of four is torch's process group of threads, whose ranks
all keep their shards on that device.
"""

import pytest
from support import DEVICE, format_tpu_target

if DEVICE != "tpu":
    pytest.skip("`scripts/dev.py torch-tpu` runs these", allow_module_level=True)

import portpicker
import torch
import torch.distributed as dist
from support.models import affine, attention, mixed
from support.references import assert_close, make_int32_tensor, make_random_tensors, randn, to_device
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.common_distributed import spawn_threads_and_init_comms

import pallas_aot
from pallas_aot import ShardingError

ROWS = ("data", None)
REPLICATED = (None, None)
W = randn(128, 128) / 8


@pytest.fixture
def kernels(build_fixture):
    """Load the kernels with empty caches, since a test's meshes compare equal to those of destroyed process groups."""
    _clear_sharding_prop_cache()
    return pallas_aot.load(build_fixture("training", "cpu", format_tpu_target("v6e")).registry)


@pytest.fixture
def mesh(monkeypatch):
    torch._dynamo.reset()
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(portpicker.pick_unused_port())}
    for name, value in (address | {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("tpu_dist")
    yield init_device_mesh("tpu", (1,), mesh_dim_names=("data",))
    dist.destroy_process_group()


def run_on_four_ranks(check_on_rank):
    @spawn_threads_and_init_comms(timeout=120, world_size=4)
    def run_rank(_):
        with torch.autograd.set_multithreading_enabled(False):  # A rank's process group belongs to its thread.
            check_on_rank(DeviceMesh("tpu", [[0, 1], [2, 3]], mesh_dim_names=("data", "model")))

    run_rank(None)


def assert_same_dtensor_gradients(actual_function, expected_function, mesh, inputs, placements, expected_placements):
    """Compare the result and the gradients. An input with no placements is passed as a plain tensor."""
    expected_inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    actual_inputs = [
        tensor if placement is None else distribute_tensor(tensor, mesh, placement, src_data_rank=None)
        for tensor, placement in zip(to_device(*inputs), placements)
    ]
    output = actual_function(*[tensor.requires_grad_() for tensor in actual_inputs])
    reference = expected_function(*expected_inputs)
    assert getattr(output, "placements", None) == expected_placements
    weights = randn(*output.shape)
    (to_global_tensor(output) * to_device(weights)[0]).sum().backward()
    (reference * weights).sum().backward()
    assert_close(to_global_tensor(output), reference)
    for tensor, expected_input in zip(actual_inputs, expected_inputs):
        assert type(tensor.grad) is type(tensor)
        assert_close(to_global_tensor(tensor.grad), expected_input.grad)


def to_global_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def test_sharded_kernel_runs_with_torch_tpu_process_group(kernels, mesh, maybe_compile):
    equal_mesh = init_device_mesh("tpu", (1,), mesh_dim_names=("data",))
    kernel = kernels["affine"].sharded(equal_mesh, [ROWS, REPLICATED], ROWS)
    actual_function = maybe_compile(lambda x, w: kernel(x, w))
    assert_same_dtensor_gradients(
        actual_function, affine, mesh, [randn(8, 128), W], [[Shard(0)], [Replicate()]], (Shard(0),)
    )


def test_kernel_with_mesh_argument_runs_only_on_one_device(project, mesh):
    source = """
        import jax
        from jax.sharding import PartitionSpec as P

        def f(x, mesh):
            return jax.shard_map(lambda x: jax.lax.psum(2 * x, "data"), mesh=mesh, in_specs=P("data"), out_specs=P())(x)
    """
    signatures = [f'{{args: {{x: "f32[8, 128]"}}, static: {{mesh: {{mesh: {{data: {n}}}}}}}}}' for n in (1, 2)]
    project.write_default_project(signatures=", ".join(signatures)).write("kernel.py", source).build()
    kernel = pallas_aot.load(project.registry)["k"]
    (x,) = to_device(randn(8, 128))
    assert_close(kernel(x, mesh), 2 * randn(8, 128))
    with pytest.raises(ShardingError, match="a mesh of 2 devices"):
        kernel(x, {"mesh": {"data": 2}})


@pytest.fixture
def two_axis_mesh(mesh):
    return init_device_mesh("tpu", (1, 1), mesh_dim_names=("data", "model"))


def test_sharded_rejects_mesh_of_wrong_type(kernels):
    with pytest.raises(ShardingError, match=r"must be a torch\.distributed\.DeviceMesh, not tuple"):
        kernels["affine"].sharded((1,), [ROWS, REPLICATED], ROWS)


def test_unsharded_kernel_rejects_dtensor(kernels, mesh):
    x, w = to_device(randn(8, 128), W)
    with pytest.raises(ShardingError, match=r"got a DTensor\. Call `kernel\.sharded"):
        kernels["affine"](distribute_tensor(x, mesh), w)


def test_sharded_kernel_rejects_dtensor_on_another_mesh(kernels, mesh, two_axis_mesh):
    x, w = to_device(randn(8, 128), W)
    with pytest.raises(ShardingError, match="got a DTensor on"):
        kernels["affine"].sharded(two_axis_mesh, [ROWS, REPLICATED], ROWS)(distribute_tensor(x, mesh), w)


def test_sharded_kernel_rejects_axes_out_of_mesh_order(kernels, two_axis_mesh):
    x, w = to_device(randn(8, 128), W)
    with pytest.raises(ShardingError, match="in the mesh's order"):
        kernels["affine"].sharded(two_axis_mesh, [(("model", "data"), None), REPLICATED], ROWS)(x, w)


def test_sharded_kernel_checks_actual_shape_of_shard(kernels, mesh):
    x, w = to_device(randn(8, 128), W)
    mislabeled_tensor = DTensor.from_local(x[:5], mesh, [Shard(0)], shape=x.shape, stride=x.stride())
    with pytest.raises(pallas_aot.UndeclaredCallError, match=r"f32\[5, 128\]"):
        kernels["affine"].sharded(mesh, [ROWS, REPLICATED], ROWS)(mislabeled_tensor, w)


@pytest.mark.parametrize(
    "placements",
    [
        [[Shard(0), Shard(0)], [Replicate(), Replicate()]],
        [[Replicate(), Shard(1)], [Shard(0), Shard(1)]],
        [[Shard(0), Shard(0)], None],
        [None, None],
    ],
    ids=["as the specs say", "redistributed", "a plain weight", "plain"],
)
def test_replicated_weight_gradient_is_summed(kernels, placements):
    def check_on_rank(mesh):
        rows = (("data", "model"), None)
        kernel = kernels["affine"].sharded(mesh, [rows, REPLICATED], rows)
        assert_same_dtensor_gradients(
            kernel, affine, mesh, [randn(32, 128), W], placements, placements[0] and (Shard(0), Shard(0))
        )

    run_on_four_ranks(check_on_rank)


def test_flash_shards_over_batch_and_heads(kernels):
    def check_on_rank(mesh):
        spec = "data", "model", None, None
        placements = Shard(0), Shard(1)
        kernel = kernels["flash"].sharded(mesh, [spec] * 3, spec)
        inputs = make_random_tensors(3, 2, 4, 128, 128)
        assert_same_dtensor_gradients(
            lambda *qkv: kernel(*qkv, causal=True, sm_scale=0.125),
            attention,
            mesh,
            inputs,
            [placements] * 3,
            placements,
        )

    run_on_four_ranks(check_on_rank)


def test_sharded_kernel_handles_multiple_outputs_with_unused_axis(kernels):
    def check_on_rank(mesh):
        inputs = randn(16, 128), randn(128), torch.tensor(0.5), make_int32_tensor(3)[0]
        x, *rest = to_device(*inputs)
        x = distribute_tensor(x, mesh, [Shard(0), Replicate()], src_data_rank=None)
        specs = [ROWS, (None,), (), ()]
        outputs = kernels["mixed"].sharded(mesh, specs, [ROWS, ("data",), ("data",)])(x, *rest)
        for output, expected in zip(outputs, mixed(*inputs), strict=True):
            assert output.placements == (Shard(0), Replicate())
            assert_close(output.full_tensor().float(), expected.float())
        with pytest.raises(ShardingError, match="omits the mesh axis 'data'"):
            kernels["mixed"].sharded(mesh, specs, [ROWS, ("data",), (None,)])(x, *rest)

    run_on_four_ranks(check_on_rank)


@pytest.mark.parametrize("rows", [10, 11])
def test_padded_sharded_kernel_matches_reference(kernels, rows):
    def check_on_rank(mesh):
        kernel = (
            kernels["affine"].sharded(mesh, [ROWS, REPLICATED], ROWS).padded([("n", None), REPLICATED], ("n", None))
        )
        placements = [[Shard(0), Replicate()], [Replicate(), Replicate()]]
        assert_same_dtensor_gradients(
            lambda x, w: kernel(x, w).full_tensor(), affine, mesh, [randn(rows, 128), W], placements, None
        )

    run_on_four_ranks(check_on_rank)


def test_in_place_kernel_updates_dtensor(kernels):
    def check_on_rank(mesh):
        x = distribute_tensor(*to_device(randn(16, 128)), mesh, [Shard(0), Replicate()], src_data_rank=None)
        snapshot = x.clone()
        assert kernels["affine"].sharded(mesh, [ROWS, REPLICATED], ROWS).in_place({"x": 0})(x, *to_device(W)) is x
        assert_close(x.full_tensor(), affine(randn(16, 128), W))
        assert torch.equal(snapshot.full_tensor().cpu(), randn(16, 128))

    run_on_four_ranks(check_on_rank)
