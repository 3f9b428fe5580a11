"""Functions whose gradients cover the edge cases of autograd."""

import jax
import jax.numpy as jnp
from conventions import copy


@jax.custom_vjp
def apply_identity(x):
    """Return `x`, through a Pallas call that has a VJP."""
    return copy(x)


apply_identity.defvjp(lambda x: (copy(x), None), lambda _, cotangent: (copy(cotangent),))


def mixed(x, w, shift, steps):
    """Return a float, an integer and a float output, from both float and integer inputs."""
    y = apply_identity(x) * w + shift
    return jnp.sin(y) * steps, jnp.argmax(y, axis=1), jnp.exp(x).sum(axis=1)


def affine(x, w):
    return jnp.tanh(apply_identity(x) @ w) * (2 + jnp.sin(w.mean()))


def halves(x):
    """Return one output with half the rows of `x`, and one whose size is not an affine function of the row count."""
    rows = x.shape[0]
    return apply_identity(x)[::2] * 2, jnp.ones({8: 3, 16: 7, 32: 5}[rows]) * x.sum()


def noisy(x, seed):
    key = jax.random.key(seed)
    return jax.checkpoint(lambda x, key: apply_identity(x) ** 2 * jax.random.bernoulli(key, 0.5, x.shape))(x, key)


def spiral(z):
    return z * z * (1 + 2j)


def cube(x):
    """Return `(x + 1) ** 3`. The backward pass needs only saved residuals, and no input or output."""
    return apply_identity(x + 1) ** 3
