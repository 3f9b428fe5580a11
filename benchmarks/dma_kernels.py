"""The kernels with manual DMAs that the `verify --run` benchmark measures, and their references."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec

_HBM_SPEC = pl.BlockSpec(memory_space=pl.ANY)


def gather_shards(x: Any, *, mesh: Any) -> Any:
    """Return `x`, whose rows are split over the mesh axis "ring", on every device. This is a ring all-gather."""
    device_count = mesh.shape["ring"]

    def kernel(shard_ref: Any, out_ref: Any, send_semaphores: Any, receive_semaphores: Any) -> None:
        device = jax.lax.axis_index("ring")
        next_device = (device + 1) % device_count
        previous_device = (device + device_count - 1) % device_count
        barrier = pltpu.get_barrier_semaphore()
        for neighbor in previous_device, next_device:
            pl.semaphore_signal(barrier, device_id=(neighbor,), device_id_type=pl.DeviceIdType.MESH)
        pl.semaphore_wait(barrier, 2)
        pltpu.sync_copy(shard_ref, out_ref.at[device])
        # A device may be several steps ahead of the next one, so each step has its own semaphores.
        for step in range(device_count - 1):
            slot_ref = out_ref.at[(device + device_count - step) % device_count]
            semaphores = send_semaphores.at[step], receive_semaphores.at[step]
            copy = pltpu.make_async_remote_copy(slot_ref, slot_ref, *semaphores, (next_device,), pl.DeviceIdType.MESH)
            copy.start()
            copy.wait()

    def run_kernel(shard: Any) -> Any:
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((device_count, *shard.shape), shard.dtype),
            in_specs=[_HBM_SPEC],
            out_specs=_HBM_SPEC,
            scratch_shapes=[pltpu.SemaphoreType.DMA((device_count - 1,))] * 2,
            compiler_params=pltpu.CompilerParams(collective_id=0),
        )(shard).reshape(x.shape)

    specs = {"in_specs": PartitionSpec("ring"), "out_specs": PartitionSpec()}
    return jax.shard_map(run_kernel, mesh=mesh, check_vma=False, **specs)(x)


def compute_gathered_shards(x: Any, *, mesh: Any) -> Any:
    """Return the expected result of `gather_shards`."""
    return x


def reverse_tiles(x: Any) -> Any:
    """Reverse the first axis of `x`, with one unrolled DMA for each index. All of them are in flight at once."""
    tile_count = len(x)

    def kernel(x_ref: Any, out_ref: Any, semaphore: Any) -> None:
        copies = [
            pltpu.make_async_copy(x_ref.at[index], out_ref.at[tile_count - 1 - index], semaphore)
            for index in range(tile_count)
        ]
        for copy in copies:
            copy.start()
        for copy in copies:
            copy.wait()

    out_shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, out_shape, in_specs=[_HBM_SPEC], scratch_shapes=[pltpu.SemaphoreType.DMA])(x)


def compute_reversed_tiles(x: Any) -> Any:
    """Return the expected result of `reverse_tiles`."""
    return x[::-1]
