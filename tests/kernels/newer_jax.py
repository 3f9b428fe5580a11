"""Kernels that newer JAX releases lower to features that libtpu 0.0.21 and torch_xla 2.9 do not support."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

# Newer JAX releases hoist a constant of this size into an argument by default.
TABLE = np.arange(16 * 128, dtype=np.float32).reshape(16, 128) / 1000


def get_shape_struct(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def piped(x):
    def step(x, out):
        out[...] = x[...] - x[...].max(axis=1, keepdims=True)

    def body(x, out):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(step, grid=(2,), in_specs=[block], out_specs=[block])(x, out)

    hbm_spec = pl.BlockSpec(memory_space=pl.ANY)
    options = pltpu.CompilerParams(flags={"XLA_TPU_FORCE_LP_LLO_SCHEDULER": True})
    call = pl.pallas_call(body, get_shape_struct(x), in_specs=[hbm_spec], out_specs=hbm_spec, compiler_params=options)
    return call(x)


def piped_reference(x):
    return x - x.max(axis=1, keepdims=True)


def around(x):
    """Surround a payload with XLA operations that newer JAX releases lower differently."""
    y = piped(x)
    _, sums = jax.lax.scan(lambda total, row: (total + row,) * 2, jnp.zeros(128), y)
    return jnp.sinh(y) + jnp.cosh(y) + jnp.exp2(y) + jnp.log2(1 - y) + jnp.arcsinh(y) + sums + TABLE


def error_function(x):
    def body(x, out):
        out[...] = jax.lax.erf(x[...])  # too new

    return pl.pallas_call(body, get_shape_struct(x))(x)


def gather(table, rows):
    from jax.experimental.pallas import tpu_sc

    def body(table, rows, out):
        def step(indices, out):
            pltpu.sync_copy(table.at[indices.at[0]], out)

        specs = {"in_specs": [pl.BlockSpec((1, 128), lambda i: (0, i))]}
        specs["out_specs"] = [pl.BlockSpec((128, 128), lambda i: (i, 0))]
        pltpu.emit_pipeline(step, grid=(16,), core_axis_name="tile", dimension_semantics=(pltpu.PARALLEL,), **specs)(
            rows, out
        )

    mesh = tpu_sc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="tile")
    return pl.kernel(body, jax.ShapeDtypeStruct((2048, 128), table.dtype), mesh=mesh)(table, rows)  # on a SparseCore
