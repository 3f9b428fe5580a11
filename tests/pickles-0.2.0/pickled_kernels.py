"""The kernel of the frozen pickles."""

import jax
from jax.experimental import pallas as pl


def add(x, y):
    def body(x, y, output):
        output[...] = x[...] + y[...]

    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype))(x, y)
