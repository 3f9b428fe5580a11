"""Kernels with side effects. A CPU cannot run them, but it partitions their graphs as a TPU does."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

_PARAMETERS = pltpu.CompilerParams(has_side_effects=True)


def _copy(x, *outputs):
    for output in outputs:
        output[...] = x[...]


def _call_kernel(x, output_count):
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype)] * output_count
    return pl.pallas_call(_copy, outputs, compiler_params=_PARAMETERS)(x)


def one_output(x):
    return _call_kernel(x * 2, 1)[0] + 1


def two_outputs(x):
    return jnp.add(*_call_kernel(x, 2))


def no_output(x):
    _call_kernel(x, 0)
    return x + 1


def constant_input(x):
    return x + _call_kernel(jnp.ones_like(x), 1)[0]


def in_loop(x):
    return lax.fori_loop(0, 3, lambda _, x: _call_kernel(x, 1)[0], x)


def beside_shard_map(x, mesh):
    spec = jax.sharding.PartitionSpec("x")
    return one_output(jax.shard_map(one_output, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(x))
