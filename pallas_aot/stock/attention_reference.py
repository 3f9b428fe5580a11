"""A reference implementation of attention without Pallas, and generators of valid inputs for the attention kernels."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_aot.stock.tiling import zero_invalid_rows

_SAMPLE_SEGMENT_BOUNDARY = 37  # The index of the first token of the second segment in sample inputs.


def compute_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array,
    *,
    scale: float = 1.0,
    bias: jax.Array | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    """Compute attention in f32 on arrays of shape `[..., heads, length, head_size]`.

    `mask` is True where a query attends to a key. A query with no visible key gives zeros. If `k` and `v` have fewer
    heads than `q`, consecutive query heads share a key head.
    """
    k, v = (jnp.repeat(array.astype(jnp.float32), q.shape[-3] // array.shape[-3], axis=-3) for array in (k, v))
    logits = jnp.einsum("...qd,...kd->...qk", q.astype(jnp.float32), k)
    if bias is not None:
        logits = logits + bias
    logits = logits * scale
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    weights = jax.nn.softmax(jnp.where(mask, logits, jnp.finfo(jnp.float32).min))
    return jnp.einsum("...qk,...kd->...qd", jnp.where(mask, weights, 0), v).astype(q.dtype)


def make_attention_mask(
    q_length: int, kv_length: int, causal: bool, q_segment_ids: jax.Array | None, kv_segment_ids: jax.Array | None
) -> jax.Array:
    """Return a mask that is True where a query attends to a key.

    Its shape is `[q_length, kv_length]`, or `[*batch, 1, q_length, kv_length]` with segment ids.
    """
    mask = jnp.tri(q_length, kv_length, dtype=bool) if causal else jnp.ones((q_length, kv_length), bool)
    if q_segment_ids is None or kv_segment_ids is None:
        return mask
    return mask & (q_segment_ids[..., None, :, None] == kv_segment_ids[..., None, None, :kv_length])


def gather_pages(pages: jax.Array, page_indices: jax.Array, length: jax.Array) -> jax.Array:
    """Gather one sequence from `[page_count, page_size, ...]` into `[positions, ...]`, with zeros past `length`."""
    rows = jnp.take(pages, page_indices, axis=0, mode="clip").reshape(-1, *pages.shape[2:])
    return zero_invalid_rows(jnp.arange(len(rows)) < length, rows)


def make_sample_segment_ids(ids: jax.ShapeDtypeStruct | None) -> jax.Array | None:
    """Return ids for two segments. Queries and keys get the same early boundary, so every query attends to a key."""
    return None if ids is None else jnp.broadcast_to(jnp.arange(ids.shape[-1]) >= _SAMPLE_SEGMENT_BOUNDARY, ids.shape)


def make_sample_page_table(table: jax.ShapeDtypeStruct, page_count: int) -> jax.Array:
    """Return a page table of random indices below `page_count`."""
    return jax.random.randint(jax.random.key(0), table.shape, 0, page_count)


def make_sample_lengths(sequence_count: int, min_length: int | np.ndarray, max_length: int) -> np.ndarray:
    """Return random sequence lengths. The first is `max_length`, so that one row of the page table is fully used."""
    lengths = np.random.default_rng(0).integers(min_length, max_length + 1, sequence_count)
    lengths[0] = max_length
    return lengths
