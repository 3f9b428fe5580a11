"""The kernel structures of the Pallas tutorials: grids, prefetch, pipelines, DMAs, cores, meshes and random bits."""

import functools

import jax
import jax.numpy as jnp
import memory_cases
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from lowering import DMA, IN_HBM, IN_SMEM, TILE, make_int32_array, make_random_floats, to_shape_struct


def make_tiled_matmul():
    def body(x, y, output, accumulator):
        @pl.when(pl.program_id(2) == 0)
        def _():
            accumulator[...] = jnp.zeros_like(accumulator)

        accumulator[...] += jnp.dot(x[...], y[...], preferred_element_type=np.float32)
        output[...] = accumulator[...].astype(output.dtype)

    x = make_random_floats(256, 256, dtype=jnp.bfloat16)
    block = (128, 128)
    call = pl.pallas_call(
        body,
        to_shape_struct(x),
        grid=(2, 2, 2),
        in_specs=[pl.BlockSpec(block, lambda i, j, k: (i, k)), pl.BlockSpec(block, lambda i, j, k: (k, j))],
        out_specs=pl.BlockSpec(block, lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM(block, np.float32)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary"), vmem_limit_bytes=2**24
        ),
        cost_estimate=pl.CostEstimate(flops=2**25, transcendentals=0, bytes_accessed=2**19),
    )
    return call, [x, x]


def make_block_sparse_copy():
    def body(block_indices, x, output):
        output[...] = x[...]

    def function(block_indices, x):
        input_spec = pl.BlockSpec(TILE, lambda i, block_indices: (block_indices[i], 0))
        output_spec = pl.BlockSpec(TILE, lambda i, block_indices: (i, 0))
        grid_spec = pltpu.PrefetchScalarGridSpec(1, (block_indices[0],), [input_spec], output_spec)
        return pl.pallas_call(body, to_shape_struct(x), grid_spec=grid_spec)(block_indices, x)

    return function, [make_int32_array(1, 0), make_random_floats(16, 128)]


def make_remote_copy():
    def body(x, output, send_semaphore, receive_semaphore):
        neighbor = (lax.rem(lax.axis_index("ring") + 1, 4),)
        barrier = pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id=neighbor)
        pl.semaphore_wait(barrier)
        pltpu.async_remote_copy(x, output, send_semaphore, receive_semaphore, device_id=neighbor).wait()

    options = {"in_specs": [IN_HBM], "out_specs": IN_HBM, "scratch_shapes": [DMA, DMA]}
    call = pl.pallas_call(
        body, to_shape_struct(make_random_floats()), compiler_params=pltpu.CompilerParams(collective_id=0), **options
    )
    mesh = jax.sharding.AbstractMesh((4,), ("ring",), axis_types=(jax.sharding.AxisType.Auto,))
    spec = jax.sharding.PartitionSpec("ring")
    return jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False), [make_random_floats(32, 128)]


def make_random_bits():
    def body(seed, output):
        pltpu.prng_seed(seed[0])
        output[...] = pltpu.prng_random_bits(TILE)

    return pl.pallas_call(body, jax.ShapeDtypeStruct(TILE, np.int32), in_specs=[IN_SMEM]), [make_int32_array(1)]


def make_hbm_output():
    def body(x, output):
        pltpu.sync_copy(x, output)

    call = pl.pallas_call(body, pltpu.HBM(TILE, np.float32), in_specs=[IN_HBM], out_specs=IN_HBM)
    return call, [make_random_floats()]


def make_scalar_argument():
    def body(factor, x, output):
        pl.debug_print("{}", factor[...])
        output[...] = x[...] * factor[...].astype(np.float32)

    x = make_random_floats()
    call = pl.pallas_call(body, to_shape_struct(x), in_specs=[IN_SMEM, pl.BlockSpec()])
    return call, [np.int32(2), x]


def make_memory_case(make_case):
    case = make_case()
    return case.function, case.inputs


def list_kernels():
    """Yield the name of each kernel, and a function that returns the kernel and its inputs."""
    factories = make_tiled_matmul, make_block_sparse_copy, make_remote_copy, make_random_bits, make_hbm_output
    for make_kernel in *factories, make_scalar_argument:
        yield make_kernel.__name__, make_kernel
    for make_case in memory_cases.CASES:
        if make_case is not memory_cases.make_masked_load_and_add_store_case:  # This case is Mosaic text, not Pallas.
            yield make_case.__name__, functools.partial(make_memory_case, make_case)
