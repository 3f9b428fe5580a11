"""Functions whose results show how their inputs were padded."""

import jax.numpy as jnp
from training import apply_identity


def product(x, y):
    """Return a matrix with one row for each row of `x` and one column for each row of `y`."""
    return jnp.tanh(apply_identity(x) @ y.T)


def summary(x, ids, weights):
    return {"rows": x * weights, "more": (x.max(0), None, ids.sum()), "length": jnp.int32(len(x))}
