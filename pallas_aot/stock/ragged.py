"""The stock kernel `ragged_paged_attention`, which wraps the kernel of torch_xla or of JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as jax_ragged

from pallas_aot.stock.attention_reference import (
    compute_attention,
    gather_pages,
    make_sample_lengths,
    make_sample_page_table,
)
from pallas_aot.stock.metadata import Sample, define_stock_kernel, make_candidates
from pallas_aot.stock.tiling import check_head_groups, check_head_size, round_up, zero_invalid_rows
from pallas_aot.stock.torch_xla_sources import load_bundled_kernel

_DEFAULT_VMEM_LIMIT_BYTES = 120 * 2**20  # torch_xla's default `vmem_limit_bytes` for `ragged_paged_attention`.


def _compute_reference(
    q: jax.Array,
    kv_pages: jax.Array,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
    k_scale: float | None,
    v_scale: float | None,
) -> jax.Array:
    # The entries of `cu_q_lens` past the last sequence are undefined.
    query_ends = jnp.where(jnp.arange(len(cu_q_lens) - 1) < num_seqs[0], cu_q_lens[1:], jnp.iinfo(jnp.int32).max)

    def dequantize_cache(array: jax.Array, scale: float | None) -> jax.Array:
        return array if scale is None else (array.astype(jnp.float32) * scale).astype(q.dtype)

    def attend_token(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        """Compute the attention output of one token."""
        index, query = inputs
        sequence = jnp.sum(query_ends <= index)
        length = jnp.where(sequence < num_seqs[0], kv_lens[sequence], 0)
        rows = gather_pages(kv_pages, page_indices[sequence], length).swapaxes(0, 1)
        k = dequantize_cache(rows[0::2], k_scale)
        v = dequantize_cache(rows[1::2], v_scale)
        # `distance` is this token's position minus each key's. The queries of a sequence are its last positions.
        distance = length - (query_ends[sequence] - index) - jnp.arange(rows.shape[1])
        mask = (distance >= 0) & (length > 0)
        if sliding_window is not None:
            mask &= distance < sliding_window
        return compute_attention(query[:, None], k, v, mask, scale=sm_scale, soft_cap=soft_cap)[:, 0]

    return jax.lax.map(attend_token, (jnp.arange(len(q)), q))


def _make_sample(q: jax.ShapeDtypeStruct, kv_pages: jax.ShapeDtypeStruct, page_indices: jax.ShapeDtypeStruct) -> Sample:
    """Return inputs in which the last eighth of the tokens belongs to no sequence."""
    max_sequence_count, pages_per_sequence = page_indices.shape
    token_count = q.shape[0] - q.shape[0] // 8
    max_length = pages_per_sequence * kv_pages.shape[1]
    sequence_count = min(max_sequence_count, token_count)
    query_counts = np.minimum(np.diff(np.linspace(0, token_count, sequence_count + 1).astype(int)), max_length)
    return {
        "kv_lens": np.pad(
            make_sample_lengths(sequence_count, query_counts, max_length), (0, max_sequence_count - sequence_count)
        ),
        "page_indices": make_sample_page_table(page_indices, kv_pages.shape[0]),
        "cu_q_lens": np.cumsum(np.pad(query_counts, (1, max_sequence_count - sequence_count))),
        "num_seqs": np.array([sequence_count]),
    }


def _check_inputs(q: jax.Array, kv_pages: jax.Array) -> None:
    """Raise ValueError with a remedy for a dtype or shape that the wrapped kernel rejects without suggesting one."""
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        raise ValueError(f"q has dtype {q.dtype}, and the kernel needs bfloat16 or float32. Cast q and kv_pages.")
    if kv_pages.shape[2] % 2:
        raise ValueError(
            f"kv_pages.shape[2] is {kv_pages.shape[2]}, and the kernel needs an even number. "
            "Interleave the key heads and the value heads on that axis."
        )
    check_head_size(q, "kv_pages")
    check_head_groups(q.shape[1], kv_pages.shape[2] // 2)
    _check_key_head_count(q, kv_pages)
    # With f32 and one query head per key head, the kernel takes blocks of 4 query heads, which Pallas accepts only if
    # one block covers the entire head axis.
    if kv_pages.dtype.itemsize == 4 and q.shape[1] == kv_pages.shape[2] // 2 > 4:
        raise ValueError(
            f"q and kv_pages both have {q.shape[1]} heads, "
            f"but the kernel supports at most 4 ungrouped heads of {kv_pages.dtype}. "
            "Cast both to bfloat16, or repeat each head of q twice and take every second head of the output."
        )


def _check_key_head_count(q: jax.Array, kv_pages: jax.Array) -> None:
    """Raise ValueError unless a token's key and value heads fill 1, 2 or 4 sublanes of 32 bits, or complete tiles."""
    key_head_count = kv_pages.shape[2] // 2
    heads_per_sublane = 4 // kv_pages.dtype.itemsize
    *small_counts, heads_per_tile = (sublanes * heads_per_sublane // 2 for sublanes in (1, 2, 4, 8))
    small_counts = [count for count in small_counts if count]
    if key_head_count in small_counts or key_head_count % heads_per_tile == 0:
        return
    supported_counts = [*small_counts, round_up(key_head_count, heads_per_tile)]
    padded_count = min(count for count in supported_counts if count > key_head_count)
    padded_query_count = padded_count * q.shape[1] // key_head_count
    noun = "key head" if key_head_count == 1 else "key heads"
    listed_counts = ", ".join(map(str, [*small_counts, heads_per_tile]))
    raise ValueError(
        f"kv_pages has {key_head_count} {noun}, "
        f"and for {kv_pages.dtype} the kernel needs {listed_counts} or a multiple of {heads_per_tile}. "
        f"Pad kv_pages with zeros to {padded_count} key heads and q to {padded_query_count} heads, "
        "and slice the output."
    )


_CANDIDATES = [{}, *make_candidates(num_kv_pages_per_block=(8, 16, 32, 64, 128), num_queries_per_block=(32, 64, 128))]


@define_stock_kernel(reference=_compute_reference, sample=_make_sample, candidates=_CANDIDATES)
def ragged_paged_attention(
    q: jax.Array,
    kv_pages: jax.Array,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    use_kernel: bool = True,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
) -> jax.Array:
    """Compute causal attention over a paged cache for the concatenated queries of several sequences.

    Args:
        q: The queries of all sequences, `[tokens, heads, head_size]`, in bf16 or f32.
        kv_pages: The cache, `[pages, page_size, 2 * key_heads, head_size]`. Key heads and value heads alternate.
        kv_lens: The number of keys of each sequence, `[max_sequences]`.
        page_indices: The page table, `[max_sequences, pages_per_sequence]`.
        cu_q_lens: The cumulative query counts, `[max_sequences + 1]`. A sequence's queries are its last positions.
        num_seqs: The number of sequences in use, as an array of shape `[1]`.
        sm_scale: The factor of the logits.
        sliding_window: If set, a query attends only to that many keys, which end at its own position.
        soft_cap: If set, each logit `x` becomes `soft_cap * tanh(x / soft_cap)`.
        mask_value: The logit of a masked key. None is the default of the underlying kernel.
        k_scale: The factor that dequantizes the keys.
        v_scale: The factor that dequantizes the values.
        use_kernel: If False, compute the reference, which has no Pallas call.
        num_kv_pages_per_block: The number of pages in a block of keys. None is the underlying kernel's tuned size.
        num_queries_per_block: The number of queries in a block. None is the underlying kernel's tuned size.
        vmem_limit_bytes: The VMEM limit of the kernel. None is torch_xla's default of 120 MiB.

    Returns:
        An array with the shape and dtype of `q`. Tokens past the last sequence give zeros.

    Raises:
        ValueError: The dtype, the head size or the number of heads is unsupported.
    """
    arrays = q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs
    if not use_kernel:
        return _compute_reference(*arrays, sm_scale, sliding_window, soft_cap, k_scale, v_scale)
    _check_inputs(q, kv_pages)
    kernel_module = load_bundled_kernel("ragged_paged_attention_v2") or jax_ragged
    output = kernel_module.ragged_paged_attention(
        *arrays,
        sm_scale=sm_scale,
        sliding_window=sliding_window,
        soft_cap=soft_cap,
        mask_value=mask_value,
        k_scale=None if k_scale is None else float(k_scale),  # The kernel asserts that both scales are floats.
        v_scale=None if v_scale is None else float(v_scale),
        num_kv_pages_per_block=num_kv_pages_per_block,
        num_queries_per_block=num_queries_per_block,
        vmem_limit_bytes=_DEFAULT_VMEM_LIMIT_BYTES if vmem_limit_bytes is None else vmem_limit_bytes,
    )
    return zero_invalid_rows(jnp.arange(len(q)) < cu_q_lens[num_seqs[0]], output)
