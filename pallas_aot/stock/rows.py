"""A row gather that runs inside each shard, for mixture-of-experts layers under SPMD.

The same indexing in torch applies to the global tensor, so XLA would all-gather the rows of every device.
"""

import jax
import numpy as np

from pallas_aot.stock.metadata import Sample, define_stock_kernel


def _compute_reference(rows: jax.Array, index: jax.Array) -> jax.Array:
    return rows[index]


def _make_sample(rows: jax.ShapeDtypeStruct, index: jax.ShapeDtypeStruct) -> Sample:
    return {"index": np.random.default_rng(0).integers(0, rows.shape[0], index.shape)}


@define_stock_kernel(reference=_compute_reference, sample=_make_sample, grad=("rows",))
def take_rows(rows: jax.Array, index: jax.Array) -> jax.Array:
    """Return `rows[index]`. This is an XLA gather, with no Pallas call.

    Args:
        rows: The array to gather from, along its first axis.
        index: The integer row indices. An index that is out of range is clamped.
    """
    return rows.take(index, axis=0, mode="clip")
