"""Kernels that take a mesh and call `shard_map` themselves."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import NamedSharding, PartitionSpec


def get_shape_struct(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _multiply(x, w):
    def body(x, w, out):
        out[...] = x[...] @ w[...]

    return pl.pallas_call(body, jax.ShapeDtypeStruct((len(x), w.shape[1]), x.dtype))(x, w)


multiply = jax.custom_vjp(_multiply)
multiply.defvjp(lambda x, w: (_multiply(x, w), (x, w)), lambda xw, g: (_multiply(g, xw[1].T), _multiply(xw[0].T, g)))


def make_shard_map(mesh, inputs, output):
    specs = tuple(PartitionSpec(*spec) for spec in inputs)
    return functools.partial(
        jax.shard_map, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(*output), check_vma=False
    )


def matmul(x, w, mesh):
    """Compute `x @ w`, with the rows sharded over `data` and the contraction over `model`."""
    x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec("data", "model")))
    shard_map = make_shard_map(mesh, [("data", "model"), ("model", None)], ("data", None))
    return shard_map(lambda x, w: lax.psum(multiply(x, w), "model"))(x, w)


def places(x, mesh):
    """Give each shard its neighbor's rows plus its mesh coordinates. The spec lists the axes in reverse mesh order."""

    @make_shard_map(mesh, [(("model", "data"), None)], (("model", "data"), None))
    def compute_shard(x):
        size = mesh.shape["data"]
        permuted = lax.ppermute(x, "data", [(index, (index + 1) % size) for index in range(size)])
        return multiply(permuted, jnp.eye(128)) + 10 * lax.axis_index("model") + lax.axis_index("data")

    return compute_shard(x)


def picked(x, rows, mesh):
    """Select one row on each device. An out-of-bounds row index halts only the device that has it."""

    def body(row, x, out):
        out[...] = x[pl.ds(row[0], 1)]

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()]
    select_row = pl.pallas_call(body, jax.ShapeDtypeStruct((1, 128), x.dtype), in_specs=specs)
    all_axes = ("data", "model")
    return jnp.nan_to_num(make_shard_map(mesh, [(all_axes,), (all_axes, None)], (all_axes, None))(select_row)(rows, x))


def shifted(x, mesh):
    def body(x, out, send_semaphore, receive_semaphore):
        neighbor = lax.rem(lax.axis_index("ring") + 1, mesh.size)
        pltpu.async_remote_copy(x, out, send_semaphore, receive_semaphore, device_id=(neighbor,)).wait()

    hbm_spec = pl.BlockSpec(memory_space=pl.ANY)
    semaphores = [pltpu.SemaphoreType.DMA] * 2
    shard_map = make_shard_map(mesh, [("ring", None)], ("ring", None))
    return shard_map(
        lambda x: pl.pallas_call(
            body, get_shape_struct(x), in_specs=[hbm_spec], out_specs=hbm_spec, scratch_shapes=semaphores
        )(x)
    )(x)
