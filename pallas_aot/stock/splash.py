"""The stock kernel `splash_attention`, a wrapper that pads its inputs for JAX's splash attention kernel."""

import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as jax_splash
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

from pallas_aot.stock.attention_reference import compute_attention, make_attention_mask, make_sample_segment_ids
from pallas_aot.stock.metadata import Sample, define_stock_kernel, make_candidates
from pallas_aot.stock.tiling import LANES, check_shape, fit_block_size, pad_segment_ids, pad_to, round_up

# These fields of `SplashAttentionConfig` are accepted and ignored, because the caller does the sharding.
_SHARDING_FIELDS = {"mesh", "qkv_partition_spec", "segment_ids_partition_spec"}


class _Settings(NamedTuple):
    """The fields of torch_xla's `SplashAttentionConfig`, with its names and defaults."""

    sa_block_q: int = 2048
    sa_block_kv: int = 2048
    sa_block_kv_compute: int = 2048  # The part of a loaded key block that is computed at a time.
    sa_block_q_dkv: int = 2048  # The `dkv` fields are for the backward kernel that computes the gradients of k and v.
    sa_block_kv_dkv: int = 2048
    sa_block_kv_dkv_compute: int = 2048
    sa_block_q_dq: int = 2048  # The `dq` fields are for the backward kernel that computes the gradient of q.
    sa_block_kv_dq: int = 2048
    sa_use_fused_bwd_kernel: bool = True  # Whether the `dkv` kernel also computes the gradient of q.
    sa_q_layout: str = "HEAD_DIM_MINOR"
    sa_k_layout: str = "HEAD_DIM_MINOR"
    sa_v_layout: str = "HEAD_DIM_MINOR"
    attentiontype_local_sliding: bool = False
    slide_window_size: int | None = None

    @classmethod
    def parse(cls, config: str) -> "_Settings":
        """Parse the `config` argument of `splash_attention`."""
        fields = {name: value for name, value in json.loads(config).items() if name not in _SHARDING_FIELDS}
        if unknown_names := fields.keys() - set(cls._fields):
            raise ValueError(
                f"config has the unknown field {min(unknown_names)}. Expected a SplashAttentionConfig field."
            )
        return cls(**fields)

    def get_window_size(self, q_length: int, kv_length: int) -> int | None:
        """Return the maximum distance between a query and a visible key, or None if there is no sliding window."""
        if not self.attentiontype_local_sliding:
            return None
        if self.slide_window_size is None:
            raise ValueError("config sets attentiontype_local_sliding without slide_window_size. Set both or neither.")
        # Clamp the window size: one above both sequence lengths gives the same mask, and could overflow int32.
        return min(self.slide_window_size, max(q_length, kv_length))

    def fit_block_sizes(self, q_length: int, kv_length: int) -> jax_splash.BlockSizes:
        """Reduce each block size until it divides the length that it tiles."""
        block_kv = fit_block_size(self.sa_block_kv, kv_length)
        block_kv_dkv = fit_block_size(self.sa_block_kv_dkv, kv_length)
        is_fused = self.sa_use_fused_bwd_kernel
        return jax_splash.BlockSizes(
            block_q=fit_block_size(self.sa_block_q, q_length),
            block_kv=block_kv,
            block_kv_compute=fit_block_size(self.sa_block_kv_compute, block_kv),
            block_q_dkv=fit_block_size(self.sa_block_q_dkv, q_length),
            block_kv_dkv=block_kv_dkv,
            block_kv_dkv_compute=fit_block_size(self.sa_block_kv_dkv_compute, block_kv_dkv),
            block_q_dq=None if is_fused else fit_block_size(self.sa_block_q_dq, q_length),
            block_kv_dq=None if is_fused else fit_block_size(self.sa_block_kv_dq, kv_length),
            use_fused_bwd_kernel=is_fused,
            q_layout=jax_splash.QKVLayout[self.sa_q_layout],
            k_layout=jax_splash.QKVLayout[self.sa_k_layout],
            v_layout=jax_splash.QKVLayout[self.sa_v_layout],
        )


def _make_mask(q_length: int, kv_length: int, causal: bool, window_size: int | None) -> masks.Mask:
    """Return the causal, sliding-window or full mask as one `Mask` that the kernel computes at run time.

    JAX would precompute a combination of `Mask` objects, and store it as boolean blocks.
    """
    if window_size is None:
        return masks.CausalMask((q_length, kv_length)) if causal else masks.FullMask((q_length, kv_length))
    return masks.LocalMask((q_length, kv_length), window_size=(window_size, 0 if causal else window_size), offset=0)


def _compute_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    config: str,
    decoder_segment_ids: jax.Array | None,
    causal: bool,
    attn_logits_soft_cap: float | None,
) -> jax.Array:
    q_length = q.shape[2]
    kv_length = k.shape[2]
    mask = make_attention_mask(q_length, kv_length, causal, decoder_segment_ids, decoder_segment_ids)
    window_size = _Settings.parse(config).get_window_size(q_length, kv_length)
    if window_size is not None:
        mask &= abs(jnp.arange(q_length)[:, None] - jnp.arange(kv_length)) <= window_size
    return compute_attention(q, k, v, mask, soft_cap=attn_logits_soft_cap)


def _make_sample(decoder_segment_ids: jax.ShapeDtypeStruct | None) -> Sample:
    return {"decoder_segment_ids": make_sample_segment_ids(decoder_segment_ids)}


_CANDIDATES = [{}, *make_candidates(block_q=(512, 1024, 2048), block_kv=(512, 1024, 2048), block_kv_compute=(256, 512))]


@define_stock_kernel(reference=_compute_reference, sample=_make_sample, grad=("q", "k", "v"), candidates=_CANDIDATES)
def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    config: str = "{}",
    decoder_segment_ids: jax.Array | None = None,
    causal: bool = True,
    attn_logits_soft_cap: float | None = None,
    *,
    block_q: int | None = None,
    block_kv: int | None = None,
    block_kv_compute: int | None = None,
) -> jax.Array:
    """Compute splash attention, a block-sparse flash attention, for any sequence lengths. The logits are not scaled.

    Args:
        q: The queries, `[batch, heads, q_length, head_size]`.
        k: The keys, `[batch, key_heads, kv_length, head_size]`. Consecutive query heads share a key head.
        v: The values, `[batch, key_heads, kv_length, value_size]`.
        config: A JSON object with fields of torch_xla's `SplashAttentionConfig`. Its sharding fields are ignored.
        decoder_segment_ids: `[batch, length]`, for both the queries and the keys, which must then have equal lengths.
            A query attends only to the keys that have its segment id.
        causal: Whether query i attends only to the keys up to index i.
        attn_logits_soft_cap: If set to `cap`, each logit `x` becomes `cap * tanh(x / cap)`.
        block_q: The query block of the forward and backward kernels, where `config` does not set one.
        block_kv: The key block of the forward and backward kernels, where `config` does not set one.
        block_kv_compute: The part of a key block that is computed at a time, where `config` does not set one.

    Returns:
        A `[batch, heads, q_length, value_size]` array. A query with no key in its sliding window gives zeros.

    Raises:
        ValueError: A shape or `config` is invalid.
    """
    sizes = dict.fromkeys(("sa_block_q", "sa_block_q_dkv", "sa_block_q_dq"), block_q)
    sizes |= dict.fromkeys(("sa_block_kv", "sa_block_kv_dkv", "sa_block_kv_dq"), block_kv)
    sizes |= dict.fromkeys(("sa_block_kv_compute", "sa_block_kv_dkv_compute"), block_kv_compute)
    config = json.dumps({name: size for name, size in sizes.items() if size is not None} | json.loads(config))
    settings = _Settings.parse(config)
    batch_size, head_count, q_length, _ = q.shape
    kv_length = k.shape[2]
    check_shape("v", v, (*k.shape[:3], v.shape[3]), "a value for each key")
    for length in q_length, kv_length:
        check_shape(
            "decoder_segment_ids", decoder_segment_ids, (batch_size, length), "the ids must be as long as both q and k"
        )
    window_size = settings.get_window_size(q_length, kv_length)
    if window_size is not None and q_length > kv_length + window_size:
        # Omit the queries that attend to no key. The kernel would skip their blocks, and then divide zero by zero.
        truncated_output = splash_attention(
            q[:, :, : kv_length + window_size], k, v, config, None, causal, attn_logits_soft_cap
        )
        return pad_to(truncated_output, 2, q_length)
    padded_q_length = round_up(q_length, LANES)
    padded_kv_length = round_up(kv_length, LANES)
    segment_ids = None
    if decoder_segment_ids is not None or padded_kv_length != kv_length:
        segment_ids = jax_splash.SegmentIds(
            *pad_segment_ids(decoder_segment_ids, decoder_segment_ids, q, k, padded_q_length, padded_kv_length)
        )
    attention = jax_splash.make_splash_mha(
        masks.MultiHeadMask([_make_mask(padded_q_length, padded_kv_length, causal, window_size)] * head_count),
        block_sizes=settings.fit_block_sizes(padded_q_length, padded_kv_length),
        attn_logits_soft_cap=attn_logits_soft_cap,
        head_shards=1,
        q_seq_shards=1,
    )
    output = jax.vmap(attention)(
        pad_to(q, 2, padded_q_length), pad_to(k, 2, padded_kv_length), pad_to(v, 2, padded_kv_length), segment_ids
    )
    return output if padded_q_length == q_length else output[:, :, :q_length]
