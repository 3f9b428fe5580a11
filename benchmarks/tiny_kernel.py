"""A minimal kernel with three tensor arguments and a static keyword argument, like attention."""

from typing import Any

import jax
from jax.experimental import pallas as pl


def tiny(q: Any, k: Any, v: Any, *, causal: bool = False) -> Any:
    """Return `q * k`, plus `v` if `causal` is set."""

    def kernel(q_ref: Any, k_ref: Any, v_ref: Any, out_ref: Any) -> None:
        out_ref[...] = q_ref[...] * k_ref[...] + (v_ref[...] if causal else 0)

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(q.shape, q.dtype))(q, k, v)
