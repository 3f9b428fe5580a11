"""Kernels that lower, but that a TPU would reject. A trailing comment marks the line that a report must cite."""

import jax
import jax.numpy as jnp
from conventions import get_shape_struct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def half(x):  # half
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    return pl.pallas_call(kernel, get_shape_struct(x))(x)


def reshape(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...].reshape(out_ref.shape)  # reshape

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 3, 100), x.dtype))(x)


def unaligned(x, start):
    def kernel(start_ref, x_ref, out_ref):
        out_ref[...] = x_ref[:, pl.ds(start_ref[0], 128)]  # unaligned

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pltpu.VMEM)]
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), x.dtype), in_specs=specs)(start, x)


def corner(x, limit=None):  # huge
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[:8, :128]

    compiler_params = pltpu.CompilerParams(vmem_limit_bytes=limit)
    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), x.dtype), compiler_params=compiler_params)(x)


def scalars(table):  # scalars
    def kernel(table_ref, out_ref):
        out_ref[...] = jnp.full((8, 128), table_ref[0])

    out_shape = jax.ShapeDtypeStruct((8, 128), table.dtype)
    return pl.pallas_call(kernel, out_shape, in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)])(table)


def argmax(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.argmax(x_ref[...], axis=1, keepdims=True)

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 1), jnp.int32))(x)
