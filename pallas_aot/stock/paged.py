"""The stock kernels for attention over paged key and value caches, with one or several queries per sequence."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention_kernel

from pallas_aot.stock import multi_query
from pallas_aot.stock.attention_reference import (
    compute_attention,
    gather_pages,
    make_sample_lengths,
    make_sample_page_table,
)
from pallas_aot.stock.metadata import Sample, define_stock_kernel, make_candidates
from pallas_aot.stock.tiling import (
    check_block_sizes,
    check_head_groups,
    check_head_size,
    pad_to,
    round_up,
    zero_invalid_rows,
)
from pallas_aot.stock.torch_xla_sources import load_bundled_kernel


def _compute_multi_query_reference(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    effective_q_lens: jax.Array,
    attn_logits_soft_cap: float | None,
) -> jax.Array:
    # The single-query and multi-query kernels both round keys and values to bf16, whatever the dtype of the cache.
    caches = [jnp.moveaxis(pages, 0, 2).astype(jnp.bfloat16) for pages in (k_pages, v_pages)]

    def attend_sequence(inputs: tuple[jax.Array, jax.Array, jax.Array, jax.Array]) -> jax.Array:
        """Compute the attention output of one sequence."""
        queries, length, indices, query_count = inputs
        k, v = (gather_pages(cache, indices, length).swapaxes(0, 1) for cache in caches)
        positions = length - query_count + jnp.arange(len(queries))[:, None]
        mask = (jnp.arange(k.shape[1]) <= positions) & (positions < length)
        return compute_attention(queries.swapaxes(0, 1), k, v, mask, soft_cap=attn_logits_soft_cap).swapaxes(0, 1)

    return jax.lax.map(attend_sequence, (q, lengths, page_indices, effective_q_lens))


def _compute_single_query_reference(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    attn_logits_soft_cap: float | None,
) -> jax.Array:
    queries = q[:, None]
    query_counts = jnp.ones_like(lengths)
    return _compute_multi_query_reference(
        queries, k_pages, v_pages, lengths, page_indices, query_counts, attn_logits_soft_cap
    )[:, 0]


def _make_sample(q: jax.ShapeDtypeStruct, k_pages: jax.ShapeDtypeStruct, page_indices: jax.ShapeDtypeStruct) -> Sample:
    """Return inputs in which each sequence has one query fewer than the previous one, so that some rows are unused."""
    batch_size = q.shape[0]
    q_length = q.shape[1] if q.ndim == 4 else 1
    return {
        "lengths": make_sample_lengths(batch_size, q_length, page_indices.shape[1] * k_pages.shape[2]),
        "page_indices": make_sample_page_table(page_indices, k_pages.shape[1]),
        "effective_q_lens": np.maximum(q_length - np.arange(batch_size), 1) if q.ndim == 4 else None,
    }


def _pad_page_table(page_indices: jax.Array, pages_per_block: int) -> jax.Array:
    """Pad each row to a multiple of `pages_per_block`. The new entries are past the end of every sequence."""
    return pad_to(page_indices, 1, round_up(page_indices.shape[1], pages_per_block))


_SINGLE_QUERY_CANDIDATES = make_candidates(pages_per_compute_block=(8, 4, 16, 32, 64))


@define_stock_kernel(
    reference=_compute_single_query_reference, sample=_make_sample, candidates=_SINGLE_QUERY_CANDIDATES
)
def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    pages_per_compute_block: int,
    megacore_mode: str | None = None,
    attn_logits_soft_cap: float | None = None,
) -> jax.Array:
    """Compute attention over paged caches for one query per sequence. The logits are not scaled.

    Args:
        q: The queries, `[batch, heads, head_size]`. `head_size` must be a multiple of 128.
        k_pages: The key cache, `[key_heads, pages, page_size, head_size]`.
        v_pages: The value cache, with the shape of `k_pages`.
        lengths: The number of keys of each sequence, `[batch]`.
        page_indices: The page table, `[batch, pages_per_sequence]`.
        pages_per_compute_block: The number of pages in a block of keys.
        megacore_mode: The axis to split between two TensorCores: "batch", "kv_head" or None.
        attn_logits_soft_cap: If set to `cap`, each logit `x` becomes `cap * tanh(x / cap)`.

    Returns:
        An array with the shape and dtype of `q`. A sequence of length 0 gives zeros.

    Raises:
        ValueError: The head size, the number of heads or the block size is unsupported.
    """
    check_head_size(q, "both caches")
    check_head_groups(q.shape[1], len(k_pages))
    check_block_sizes(pages_per_compute_block=pages_per_compute_block)
    return paged_attention_kernel.paged_attention(
        q,
        k_pages,
        v_pages,
        lengths,
        _pad_page_table(page_indices, pages_per_compute_block),
        pages_per_compute_block=pages_per_compute_block,
        megacore_mode=megacore_mode,
        attn_logits_soft_cap=attn_logits_soft_cap,
    )


_MULTI_QUERY_CANDIDATES = make_candidates(
    num_kv_pages_per_compute_block=(8, 16, 32), num_queries_per_compute_block=(16, 32, 64)
)


# This kernel has the tolerance of bf16 for every dtype, since it also rounds the softmax weights to bf16.
@define_stock_kernel(
    reference=_compute_multi_query_reference, sample=_make_sample, tolerance=2e-2, candidates=_MULTI_QUERY_CANDIDATES
)
def multi_queries_paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    effective_q_lens: jax.Array,
    num_kv_pages_per_compute_block: int,
    num_queries_per_compute_block: int,
    use_kernel: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> jax.Array:
    """Compute causal attention over paged caches for the last positions of each sequence. The logits are not scaled.

    Args:
        q: The queries, `[batch, q_length, heads, head_size]`.
        k_pages: The key cache, `[key_heads, pages, page_size, head_size]`.
        v_pages: The value cache, with the shape of `k_pages`.
        lengths: The number of keys of each sequence, `[batch]`.
        page_indices: The page table, `[batch, pages_per_sequence]`.
        effective_q_lens: The number of valid queries of each sequence, `[batch]`. They are its last positions.
        num_kv_pages_per_compute_block: The number of pages in a block of keys.
        num_queries_per_compute_block: The number of queries in a block.
        use_kernel: If False, compute the reference, which has no Pallas call.
        attn_logits_soft_cap: If set to `cap`, each logit `x` becomes `cap * tanh(x / cap)`.

    Returns:
        An array with the shape and dtype of `q`. The rows after a sequence's valid queries are zero, and so are all the
        rows of a sequence of length 0.

    Raises:
        ValueError: The number of heads or a block size is unsupported.
    """
    if not use_kernel:
        return _compute_multi_query_reference(
            q, k_pages, v_pages, lengths, page_indices, effective_q_lens, attn_logits_soft_cap
        )
    check_head_groups(q.shape[2], len(k_pages))
    check_block_sizes(
        num_kv_pages_per_compute_block=num_kv_pages_per_compute_block,
        num_queries_per_compute_block=num_queries_per_compute_block,
    )
    padded_q = pad_to(q, 1, max(q.shape[1], num_queries_per_compute_block))
    page_table = _pad_page_table(page_indices, num_kv_pages_per_compute_block)
    kernel_module = load_bundled_kernel("multi_queries_paged_attention_kernel") or multi_query
    output = kernel_module.paged_attention(
        padded_q,
        k_pages,
        v_pages,
        lengths,
        page_table,
        effective_q_lens,
        num_kv_pages_per_compute_block=num_kv_pages_per_compute_block,
        num_queries_per_compute_block=num_queries_per_compute_block,
        attn_logits_soft_cap=attn_logits_soft_cap,
    )
    positions = (lengths - effective_q_lens)[:, None] + jnp.arange(q.shape[1])
    return zero_invalid_rows((positions >= 0) & (positions < lengths[:, None]), output[:, : q.shape[1]])
