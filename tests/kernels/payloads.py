"""Test kernels for the executor: some that depend on Mosaic's semantics, some with a fault, and some unsupported.

A trailing comment with the name of a kernel marks the line that its report must cite.
"""

import jax
import jax.numpy as jnp
import numpy as np
from conventions import copy, get_shape_struct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def through_the_alias(x):
    def kernel(in_ref, out_ref, row_ref):
        row_ref[...] = jnp.full_like(row_ref, 7)
        pltpu.sync_copy(row_ref, in_ref.at[pl.ds(8, 8)])

    scratch = [pltpu.VMEM((8, 128), x.dtype)]
    return pl.pallas_call(
        kernel, get_shape_struct(x), in_specs=[HBM], out_specs=HBM, scratch_shapes=scratch, input_output_aliases={0: 0}
    )(x)


def on_each_core(x):
    """Copy eight rows on each core of the chip."""
    mesh = pltpu.create_tensorcore_mesh("core")

    def run(refs):
        @pl.core_map(mesh)
        def _():
            rows = pl.ds(jax.lax.axis_index("core") * 8, 8)
            pltpu.sync_copy(refs[0].at[rows], refs[1].at[rows])

    return pl.run_state(run)((x, jnp.zeros_like(x)))[1]


def repeated(x):
    def kernel(x_ref, out_ref):
        pl.debug_print("rows {} of {}", pl.program_id(0), pl.num_programs(0))
        out_ref[...] = pltpu.repeat(x_ref[...], 2, 1)

    blocks = [pl.BlockSpec((8, width), lambda i: (i, 0)) for width in (128, 256)]
    out = jax.ShapeDtypeStruct((16, 256), x.dtype)
    return pl.pallas_call(kernel, out, grid=(2,), in_specs=blocks[:1], out_specs=blocks[1])(x)


def repeated_in_numpy(x):
    return np.tile(np.asarray(x), (1, 2))


def out_of_bounds(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(pl.program_id(0) * 16, 8), :]  # out_of_bounds

    return pl.pallas_call(kernel, get_shape_struct(x), grid=(2,), out_specs=pl.BlockSpec((8, 128), lambda i: (i, 0)))(x)


def make_dma_kernel(body):
    """Return a kernel that calls `body` with a DMA from its input to a scratch buffer, that buffer and its output."""

    def function(x):
        def kernel(x_ref, out_ref, buffer, semaphore):
            body(pltpu.make_async_copy(x_ref, buffer, semaphore), buffer, out_ref)

        scratch = [pltpu.VMEM(x.shape, x.dtype), pltpu.SemaphoreType.DMA]
        return pl.pallas_call(kernel, get_shape_struct(x), in_specs=[HBM], scratch_shapes=scratch)(x)

    return function


@make_dma_kernel
def never_waited(transfer, buffer, out_ref):
    transfer.start()  # never_waited
    out_ref[...] = jnp.zeros_like(out_ref)


@make_dma_kernel
def never_started(transfer, buffer, out_ref):
    transfer.wait()  # never_started
    out_ref[...] = jnp.zeros_like(out_ref)


@make_dma_kernel
def read_early(transfer, buffer, out_ref):
    transfer.start()
    out_ref[...] = buffer[...]  # read_early
    transfer.wait()


def left_signalled(x):
    def kernel(x_ref, out_ref, semaphore):
        pltpu.semaphore_signal(semaphore)  # left_signalled
        out_ref[...] = x_ref[...]

    return pl.pallas_call(kernel, get_shape_struct(x), scratch_shapes=[pltpu.SemaphoreType.REGULAR])(x)


def unwritten(x):  # unwritten
    return pl.pallas_call(lambda x_ref, out_ref: None, get_shape_struct(x))(x)


def failed_check(x):
    def kernel(x_ref, out_ref):
        pl.debug_check(pl.program_id(0) < 2, "too many steps")  # failed_check
        out_ref[...] = x_ref[...]

    return pl.pallas_call(kernel, get_shape_struct(x), grid=(3,))(x)


@jax.custom_vjp
def faulty_backward(x):
    return copy(x)


def _backward(_, cotangent):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(pl.program_id(0) + 16, 16), :]  # faulty_backward

    return (pl.pallas_call(kernel, get_shape_struct(cotangent), grid=(1,))(cotangent),)


faulty_backward.defvjp(lambda x: (copy(x), None), _backward)


@jax.custom_vjp
def doubled(x):
    return copy(x) * 2


doubled.defvjp(lambda x: (doubled(x), None), lambda _, cotangent: (doubled(cotangent),))


def remote(x):
    def kernel(x_ref, out_ref, send_semaphore, receive_semaphore):
        transfer = pltpu.make_async_remote_copy(
            x_ref, out_ref, send_semaphore, receive_semaphore, 1, pltpu.DeviceIdType.LOGICAL
        )
        transfer.start()  # remote
        transfer.wait()

    return pl.pallas_call(kernel, get_shape_struct(x), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)(x)


def twice(x):
    return 2 * x


def branching(x):
    return 2 * x if x.sum() < 1e6 else x


def almost_twice(x):
    return 2.02 * x


def wrong_slope(x):
    return x + jax.lax.stop_gradient(x)


def misspelt(x):
    return twise(x)  # misspelt  # noqa: F821


def twice_in_numpy(x):
    return np.asarray(x) * 2


@jax.custom_vjp
def doubled_with_wrong_gradient(x):
    return copy(x) * 2


doubled_with_wrong_gradient.defvjp(lambda x: (x * 2, None), lambda _, cotangent: (cotangent * 3,))
