"""Wrappers of JAX's kernels whose arguments are objects, which a manifest cannot express."""

import jax
from jax.experimental.pallas.ops.tpu import flash_attention as flash
from jax.experimental.pallas.ops.tpu import splash_attention as splash


def flash_segments(q, k, v, segments):
    return flash.flash_attention(q, k, v, segment_ids=flash.SegmentIds(segments, segments), sm_scale=0.125)


def splash_causal(q, k, v):
    _, heads, length, _ = q.shape
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    return jax.vmap(splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1))(q, k, v)
