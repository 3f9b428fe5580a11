"""A kernel for paged attention with several queries per sequence. It replaces torch_xla's kernel on a newer JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_aot.stock.tiling import TRANSPOSED_RHS_DIMENSIONS, Ref, pad_to, round_up

# The logit of a masked key. It is finite, so that a query with no visible key so far does not produce NaN.
_MASKED_LOGIT = -0.7 * float(jnp.finfo(jnp.float32).max)
_SUBLANES = 8


def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    effective_q_lens: jax.Array,
    *,
    num_kv_pages_per_compute_block: int,
    num_queries_per_compute_block: int,
    attn_logits_soft_cap: float | None,
) -> jax.Array:
    """Compute multi-query paged attention, with the name and the parameters of torch_xla's kernel.

    The width of `page_indices` must be a multiple of `num_kv_pages_per_compute_block`. The output rows after a
    sequence's `effective_q_lens` queries are undefined.
    """
    batch_size, q_length, head_count, head_size = q.shape
    key_head_count, _, page_size, _ = k_pages.shape
    pages_per_block = num_kv_pages_per_compute_block
    pages_per_sequence = page_indices.shape[1]
    group_size = head_count // key_head_count
    block_q = round_up(num_queries_per_compute_block, _SUBLANES)
    grouped_q = (
        pad_to(q, 1, round_up(q_length, block_q))
        .reshape(batch_size, -1, key_head_count, group_size, head_size)
        .transpose(0, 2, 3, 1, 4)
    )

    def locate_page(
        slot: int, sequence: int, head: int, _query_block: int, key_block: int, lengths: Ref, page_table: Ref, *_: Ref
    ) -> tuple[int, ...]:
        """Return the block index of page number `slot` of a key block. This is the index map of both caches."""
        # The page table is undefined past the end of a sequence. Repeat the last page, which is not fetched again.
        last_page = lax.div(jnp.maximum(lengths[sequence] - 1, 0), page_size)
        first_entry = sequence * pages_per_sequence
        page_index = page_table[first_entry + jnp.minimum(key_block * pages_per_block + slot, last_page)]
        return head, jnp.clip(page_index, 0, k_pages.shape[1] - 1), 0, 0

    query_spec = pl.BlockSpec(
        (None, None, group_size, block_q, head_size),
        lambda sequence, head, query_block, *_: (sequence, head, 0, query_block, 0),
    )
    page_specs = [
        pl.BlockSpec((None, None, page_size, head_size), functools.partial(locate_page, slot))
        for slot in range(pages_per_block)
    ]
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=3,
        grid=(batch_size, key_head_count, grouped_q.shape[3] // block_q, pages_per_sequence // pages_per_block),
        in_specs=[query_spec, page_specs, page_specs],
        out_specs=query_spec,
        scratch_shapes=[pltpu.VMEM((group_size, block_q, columns), jnp.float32) for columns in (1, 1, head_size)],
    )
    call = pl.pallas_call(
        functools.partial(_attend_block, soft_cap=attn_logits_soft_cap),
        jax.ShapeDtypeStruct(grouped_q.shape, q.dtype),
        grid_spec=grid_spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        name="multi_query_paged_attention",
    )
    output = call(
        lengths,
        page_indices.ravel(),
        effective_q_lens,
        grouped_q,
        [k_pages] * pages_per_block,
        [v_pages] * pages_per_block,
    )
    return output.transpose(0, 3, 1, 2, 4).reshape(batch_size, -1, head_count, head_size)[:, :q_length]


def _attend_block(
    lengths: Ref,
    _page_table: Ref,
    query_counts: Ref,
    q: Ref,
    k_pages: list[Ref],
    v_pages: list[Ref],
    output: Ref,
    max_logits: Ref,
    weight_sums: Ref,
    weighted_values: Ref,
    *,
    soft_cap: float | None,
) -> None:
    """Add one block of keys to the online softmax of one block of queries.

    `query_counts` is `effective_q_lens`. The scratch buffers `max_logits`, `weight_sums` and `weighted_values` hold the
    running state of the softmax of each query.
    """
    sequence, query_block, key_block = (pl.program_id(axis) for axis in (0, 2, 3))
    group_size, block_q, _ = q.shape
    block_k = len(k_pages) * k_pages[0].shape[0]
    first_key = key_block * block_k
    first_query = lengths[sequence] - query_counts[sequence] + query_block * block_q

    @pl.when(key_block == 0)
    def _initialize() -> None:
        initial_values = (
            jnp.full_like(max_logits, _MASKED_LOGIT),
            jnp.zeros_like(weight_sums),
            jnp.zeros_like(weighted_values),
        )
        max_logits[...], weight_sums[...], weighted_values[...] = initial_values

    @pl.when(first_key < jnp.minimum(lengths[sequence], first_query + block_q))
    def _accumulate() -> None:
        k, v = (jnp.concatenate([_load_rounded_page(page) for page in pages]) for pages in (k_pages, v_pages))
        # A page may contain NaN past the end of the sequence, and a weight of zero would not cancel that.
        v = jnp.where(first_key + lax.broadcasted_iota(jnp.int32, v.shape, 0) < lengths[sequence], v, 0)
        query_offsets, key_offsets = (lax.broadcasted_iota(jnp.int32, (block_q, block_k), axis) for axis in (0, 1))
        mask = first_key + key_offsets <= jnp.minimum(first_query + query_offsets, lengths[sequence] - 1)
        for head in range(group_size):
            logits = lax.dot_general(q[head].astype(jnp.float32), k, TRANSPOSED_RHS_DIMENSIONS)
            if soft_cap is not None:
                logits = soft_cap * jnp.tanh(logits / soft_cap)
            logits = jnp.where(mask, logits, _MASKED_LOGIT)
            max_logit = jnp.maximum(max_logits[head], logits.max(axis=1, keepdims=True))
            weights = jnp.exp(logits - max_logit)
            correction = jnp.exp(max_logits[head] - max_logit)
            weight_sum = weight_sums[head] * correction + weights.sum(axis=1, keepdims=True)
            max_logits[head] = max_logit
            weight_sums[head] = weight_sum
            weighted_values[head] = weighted_values[head] * correction + weights @ v

    @pl.when(key_block == pl.num_programs(3) - 1)
    def _store_output() -> None:
        # The maximum logit has the weight 1, so the sum is below 1 only if no block of keys was processed.
        output[...] = (weighted_values[...] / jnp.maximum(weight_sums[...], 1)).astype(output.dtype)


def _load_rounded_page(page: Ref) -> jax.Array:
    """Load `page` as f32, after rounding it to bf16 as torch_xla's kernel does."""
    return page[...].astype(jnp.bfloat16).astype(jnp.float32)
