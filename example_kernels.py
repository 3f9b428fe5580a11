"""The example kernels that `kernels.yaml` builds and `kernels.lock` pins. Only the builder imports this module."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl


def add(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return `x + y`, computed by a Pallas kernel with a single block."""

    def kernel(x_ref: Any, y_ref: Any, out_ref: Any) -> None:
        out_ref[...] = x_ref[...] + y_ref[...]

    return pl.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), name="add")(x, y)


def add_reference(x: jax.Array, y: jax.Array) -> jax.Array:
    """Compute `add` without Pallas, for `verify --run` to compare with."""
    return x + y


def rms_norm_reference(x: jax.Array, weight: jax.Array, eps: float = 1e-6) -> jax.Array:
    """Compute `rms_norm` in f32 without Pallas."""
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight.astype(jnp.float32)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: jax.Array, weight: jax.Array, eps: float = 1e-6) -> jax.Array:
    """Divide each row of `x` by its root mean square and multiply it by `weight`, in blocks of 128 rows."""

    def kernel(x_ref: Any, weight_ref: Any, out_ref: Any) -> None:
        out_ref[...] = rms_norm_reference(x_ref[...], weight_ref[...], eps)

    rows, width = x.shape
    block = pl.BlockSpec((min(rows, 128), width), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(rows, 128),),
        in_specs=[block, pl.BlockSpec((1, width), lambda i: (0, 0))],
        out_specs=block,
        name="rms_norm",
    )(x, weight[None])


# `pallas_call` has no VJP, so the backward pass differentiates the reference.
def _forward(x: jax.Array, weight: jax.Array, eps: float) -> Any:
    return rms_norm(x, weight, eps), (x, weight)


def _backward(eps: float, inputs: Any, cotangent: jax.Array) -> Any:
    return jax.vjp(functools.partial(rms_norm_reference, eps=eps), *inputs)[1](cotangent)


rms_norm.defvjp(_forward, _backward)
