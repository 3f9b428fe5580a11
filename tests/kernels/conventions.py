"""One small kernel for each Pallas calling convention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def get_shape_struct(x):
    """Return the shape and dtype of `x`, for use as an `out_shape`."""
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def subtract_kernel(x_ref, y_ref, out_ref):
    out_ref[...] = x_ref[...] - y_ref[...]


def subtract(x, y):
    return pl.pallas_call(subtract_kernel, out_shape=get_shape_struct(x))(x, y)


def swapped(x, y):
    return 2 * subtract(y, x)


def interpreted(x, y):
    return pl.pallas_call(subtract_kernel, out_shape=get_shape_struct(x), interpret=True)(x, y)


def flagged(x, y, flag="XLA_TPU_FORCE_LP_LLO_SCHEDULER", value=True):
    compiler_params = pltpu.CompilerParams(flags={flag: value})
    return pl.pallas_call(subtract_kernel, out_shape=get_shape_struct(x), compiler_params=compiler_params)(x, y)


def blocked(x, y):
    block = pl.BlockSpec((8, 128), lambda i, j: (i, j))
    grid = x.shape[0] // 8, x.shape[1] // 128
    return pl.pallas_call(subtract_kernel, get_shape_struct(x), grid=grid, in_specs=[block, block], out_specs=block)(
        x, y
    )


def copy(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    return pl.pallas_call(kernel, out_shape=get_shape_struct(x))(x)


def update(cache, rows, slots, count):
    """Set `cache[slots[i]] = 2 * rows[i]` for `i < count`, with a dynamic grid, prefetch, scratch and an alias."""

    def kernel(slots_ref, cache_ref, row_ref, out_ref, scratch_ref):
        scratch_ref[...] = 2 * row_ref[...]
        out_ref[...] = scratch_ref[...]

    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(count,),
        in_specs=[
            pl.BlockSpec(memory_space=pl.ANY),
            pl.BlockSpec((None, 8, 128), lambda i, slots: (i, 0, 0)),
        ],
        out_specs=pl.BlockSpec((None, 8, 128), lambda i, slots: (slots[i], 0, 0)),
        scratch_shapes=[pltpu.VMEM((8, 128), cache.dtype)],
    )
    return pl.pallas_call(
        kernel,
        get_shape_struct(cache),
        grid_spec=spec,
        input_output_aliases={1: 0},
        cost_estimate=pl.CostEstimate(flops=1024, transcendentals=0, bytes_accessed=8192),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="update",
    )(slots, cache, rows)


def nested(pair, named, unused, absent=None):
    """Cover several outputs, several Pallas calls, a captured constant, and nested inputs and outputs."""

    def kernel(x_ref, y_ref, sum_ref, product_ref):
        sum_ref[...] = x_ref[...] + y_ref[...]
        product_ref[...] = x_ref[...] * y_ref[...]

    total, product = pl.pallas_call(kernel, out_shape=[get_shape_struct(pair[0])] * 2)(*pair)
    ramp = np.arange(8 * 128, dtype=np.float32).reshape(8, 128)
    return {"z": (total, None), "a": [product, subtract(named["b"] + ramp, named["a"])]}


def scaled(x, factor=1, /, *more, dtype=jnp.float32, axes=(0,), note="", **extra):
    """Return a value that depends on the value and the type of every kind of static argument."""
    type_offset = {bool: 10, int: 100, float: 1000}[type(factor)]
    total = (
        copy(x) * np.copysign(type_offset + factor, factor) + sum(more) + sum(axes) + len(note) + sum(extra.values())
    )
    return total.astype(dtype)


def three(q, k, v, causal=False):
    return subtract(q, k) * (v if causal else 1)


def no_inputs(value):
    def kernel(out_ref):
        out_ref[...] = jnp.full((8, 128), value, jnp.float32)

    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct((8, 128), jnp.float32))()


def plain(x):
    return x + 1


def chip(x):
    """Return a value that depends on the device kind at trace time."""
    return copy(x) + len(jax.devices()[0].device_kind)


def pipelined(x, y):
    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    pipeline = functools.partial(
        pltpu.emit_pipeline,
        subtract_kernel,
        grid=(x.shape[0] // 8,),
        in_specs=[block, block],
        out_specs=block,
    )
    hbm_spec = pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(
        lambda *refs: pipeline()(*refs), get_shape_struct(x), in_specs=[hbm_spec] * 2, out_specs=hbm_spec
    )
    return call(x, y)


def pipelined_reference(x, y):
    return x - y


def matmul(x, y):
    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] @ y_ref[...]

    return pl.pallas_call(kernel, out_shape=get_shape_struct(x))(x, y)
