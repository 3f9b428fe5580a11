"""Kernels that pallas-aot 0.2.0 built with a defect each, and one that it built correctly."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def _call_kernel(compute, x, dtype=None, **parameters):
    def body(x, output):
        output[...] = compute(x)

    output = jax.ShapeDtypeStruct(x.shape[-2:], dtype or x.dtype)
    return pl.pallas_call(body, output, compiler_params=pltpu.CompilerParams(**parameters))(x)


def add(x):
    return _call_kernel(lambda x: x[...] + 1, x)


def layout(x):
    return _call_kernel(lambda x: x.at[1].reshape(16, 128)[:8], x)


def precision(x):
    options = {"precision": "highest", "preferred_element_type": jnp.float32}
    return _call_kernel(lambda x: jnp.dot(x[...], x[...], **options), x, jnp.float32)


def barrier(x):
    def compute(x):
        pl.semaphore_signal(pltpu.get_barrier_semaphore(tag="a"), 0)
        return x[...]

    return _call_kernel(compute, x)


def side_effect(x):
    return _call_kernel(lambda x: x[...], x, has_side_effects=True)


def unsigned(x):
    return _call_kernel(lambda x: jnp.dot(x[...], x[...], preferred_element_type=jnp.int32), x, jnp.int32)
