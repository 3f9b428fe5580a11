"""A KV-cache update that writes in place."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def write(cache: jax.Array, rows: jax.Array, slots: jax.Array) -> jax.Array:
    """Return `cache` with `rows[i]` at slot `slots[i]`.

    `cache` has the shape `[pages, page_size, heads, head_size]`, and a slot is `page * page_size + offset`.
    """

    def kernel(slots_ref: Any, cache_ref: Any, row_ref: Any, out_ref: Any) -> None:
        out_ref[...] = row_ref[...]

    _, page_size, *row_shape = cache.shape
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(len(rows),),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec((None, *row_shape), lambda i, slots: (i, 0, 0))],
        out_specs=pl.BlockSpec((None, None, *row_shape), lambda i, slots: (*divmod(slots[i], page_size), 0, 0)),
    )
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid_spec=grid_spec,
        # The output aliases `cache`, so the rows that no grid step writes keep their values.
        input_output_aliases={1: 0},
        name="write",
    )(slots, cache, rows)
