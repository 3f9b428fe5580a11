"""The stock kernel `flash_attention`, a wrapper that pads its inputs for JAX's flash attention kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import flash_attention as jax_flash

from pallas_aot.stock.attention_reference import compute_attention, make_attention_mask, make_sample_segment_ids
from pallas_aot.stock.metadata import BlockSizeConfig, Sample, define_stock_kernel
from pallas_aot.stock.tiling import LANES, check_shape, fit_block_size, pad_segment_ids, pad_to, round_up


class _BlockSizeLimits(NamedTuple):
    """The upper bounds of the block sizes. Each field is the parameter `block_<field>` of `flash_attention`."""

    q: int
    k_major: int
    k: int
    b: int  # The block size along the batch dimension.
    q_major_dkv: int  # The `dkv` fields are for the backward kernel that computes the gradients of k and v.
    k_major_dkv: int
    q_dkv: int
    k_dkv: int
    q_dq: int  # The `dq` fields are for the backward kernel that computes the gradient of q.
    k_dq: int
    k_major_dq: int

    def fit_to_shape(self, batch_size: int, q_length: int, kv_length: int) -> jax_flash.BlockSizes:
        """Reduce each block size until it divides the length that it tiles, where JAX's kernels require that."""
        k_major = min(self.k_major, kv_length)
        q_major_dkv = fit_block_size(self.q_major_dkv, q_length)
        k_major_dkv = fit_block_size(self.k_major_dkv, kv_length)
        k_major_dq = fit_block_size(self.k_major_dq, kv_length)
        return jax_flash.BlockSizes(
            block_q=min(self.q, q_length),
            block_k_major=k_major,
            block_k=fit_block_size(self.k, k_major),
            block_b=min(self.b, batch_size),
            block_q_major_dkv=q_major_dkv,
            block_k_major_dkv=k_major_dkv,
            block_q_dkv=fit_block_size(self.q_dkv, q_major_dkv),
            block_k_dkv=fit_block_size(self.k_dkv, k_major_dkv),
            block_q_dq=fit_block_size(self.q_dq, q_length),
            block_k_dq=fit_block_size(self.k_dq, k_major_dq),
            block_k_major_dq=k_major_dq,
        )


class _Settings(NamedTuple):
    """The static arguments of `flash_attention`."""

    causal: bool
    scale: float
    block_limits: _BlockSizeLimits


class _Operands(NamedTuple):
    """The arguments of `flash_attention` that have a gradient."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None


_Pullback = Callable[[jax.Array], tuple[_Operands]]  # Maps the gradient of the result to the gradients of the operands.


def _compute_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool,
    q_segment_ids: jax.Array | None,
    kv_segment_ids: jax.Array | None,
    sm_scale: float,
    ab: jax.Array | None,
) -> jax.Array:
    mask = make_attention_mask(q.shape[-2], k.shape[-2], causal, q_segment_ids, kv_segment_ids)
    return compute_attention(q, k, v, mask, scale=sm_scale, bias=ab)


def _make_sample(q_segment_ids: jax.ShapeDtypeStruct | None, kv_segment_ids: jax.ShapeDtypeStruct | None) -> Sample:
    return {
        "q_segment_ids": make_sample_segment_ids(q_segment_ids),
        "kv_segment_ids": make_sample_segment_ids(kv_segment_ids),
    }


def _make_candidate(block_q: int, block_k: int, block_b: int) -> BlockSizeConfig:
    """Return a tuning candidate with the same block sizes for every kernel, and at most 512 keys per minor block."""
    sizes = dict.fromkeys(("block_q", "block_q_major_dkv", "block_q_dkv", "block_q_dq"), block_q)
    sizes |= dict.fromkeys(("block_k_major", "block_k_major_dkv", "block_k_major_dq"), block_k)
    return sizes | dict.fromkeys(("block_k", "block_k_dkv", "block_k_dq"), min(block_k, 512)) | {"block_b": block_b}


_CANDIDATES = [
    {},
    _make_candidate(128, 128, 2),
    _make_candidate(256, 256, 2),
    *(_make_candidate(block_q, block_k, 1) for block_q in (256, 512, 1024) for block_k in (512, 1024, 2048)),
]


@define_stock_kernel(
    reference=_compute_reference, sample=_make_sample, grad=("q", "k", "v", "ab"), candidates=_CANDIDATES
)
def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool = False,
    q_segment_ids: jax.Array | None = None,
    kv_segment_ids: jax.Array | None = None,
    sm_scale: float = 1.0,
    *,
    ab: jax.Array | None = None,
    block_q: int = 512,
    block_k_major: int = 512,
    block_k: int = 512,
    block_b: int = 2,
    block_q_major_dkv: int = 512,
    block_k_major_dkv: int = 512,
    block_q_dkv: int = 512,
    block_k_dkv: int = 512,
    block_q_dq: int = 1024,
    block_k_dq: int = 256,
    block_k_major_dq: int = 512,
) -> jax.Array:
    """Compute `softmax((q @ k.T + ab) * sm_scale) @ v`, for any sequence lengths.

    Each block size is an upper bound, and defaults to torch_xla's `FlashAttention.DEFAULT_BLOCK_SIZES`. A kernel loads
    one major block at a time, and computes on it in minor blocks.

    Args:
        q: The queries, `[*batch, heads, q_length, head_size]`.
        k: The keys, `[*batch, heads, kv_length, head_size]`.
        v: The values, with the shape of `k`.
        causal: Whether query i attends only to the keys up to index i.
        q_segment_ids: `[*batch, q_length]`. A query attends only to the keys that have its segment id.
        kv_segment_ids: `[*batch, kv_length]`. Required if and only if `q_segment_ids` is set.
        sm_scale: The factor of the logits, which applies after `ab` is added.
        ab: The attention bias, `[*batch, heads, q_length, kv_length]`.
        block_q: The query block of the forward kernel.
        block_k_major: The major key block of the forward kernel.
        block_k: The minor key block of the forward kernel.
        block_b: The batch block of the forward kernel.
        block_q_major_dkv: The major query block of the backward kernel for `k` and `v`.
        block_k_major_dkv: The major key block of the backward kernel for `k` and `v`.
        block_q_dkv: The minor query block of the backward kernel for `k` and `v`.
        block_k_dkv: The minor key block of the backward kernel for `k` and `v`.
        block_q_dq: The query block of the backward kernel for `q`.
        block_k_dq: The minor key block of the backward kernel for `q`.
        block_k_major_dq: The major key block of the backward kernel for `q`.

    Returns:
        An array with the shape and dtype of `q`.

    Raises:
        ValueError: A shape or a block size is invalid, or only one of the segment id arrays is set.
    """
    block_limits = _BlockSizeLimits(
        q=block_q,
        k_major=block_k_major,
        k=block_k,
        b=block_b,
        q_major_dkv=block_q_major_dkv,
        k_major_dkv=block_k_major_dkv,
        q_dkv=block_q_dkv,
        k_dkv=block_k_dkv,
        q_dq=block_q_dq,
        k_dq=block_k_dq,
        k_major_dq=block_k_major_dq,
    )
    for name, size in block_limits._asdict().items():
        if type(size) is not int or size < 1:
            raise ValueError(f"block_{name} must be a positive integer, not {size!r}.")
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("Only one of q_segment_ids and kv_segment_ids is set. Pass both or neither.")
    batch_shape = q.shape[:-3]
    q_length = q.shape[-2]
    kv_length = k.shape[-2]
    # torch_xla pads the keys but not their segment ids, so its callers pass ids that they have padded themselves.
    if kv_segment_ids is not None and kv_segment_ids.shape[-1] == round_up(kv_length, min(block_k_major, kv_length)):
        kv_segment_ids = kv_segment_ids[..., :kv_length]
    check_shape("v", v, k.shape, "a value for each key")
    check_shape("ab", ab, (*q.shape[:-1], kv_length), "a bias for each head, query and key")
    check_shape("q_segment_ids", q_segment_ids, (*batch_shape, q_length), "an id for each query")
    check_shape("kv_segment_ids", kv_segment_ids, (*batch_shape, kv_length), "an id for each key")
    # JAX's kernel takes exactly one batch dimension.
    operands, segment_ids = jax.tree.map(
        lambda array: array.reshape(-1, *array.shape[len(batch_shape) :]),
        (_Operands(q, k, v, ab), jax_flash.SegmentIds(q_segment_ids, kv_segment_ids)),
    )
    return _run_attention(_Settings(causal, sm_scale, block_limits), operands, segment_ids).reshape(q.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run_attention(settings: _Settings, operands: _Operands, segment_ids: jax_flash.SegmentIds) -> jax.Array:
    """Run the kernel for inference.

    JAX's kernel is already differentiable. This custom VJP exists only because training needs more padding.
    """
    return _run_padded(settings, operands, segment_ids, training=False)


def _run_forward(
    settings: _Settings, operands: _Operands, segment_ids: jax_flash.SegmentIds
) -> tuple[jax.Array, _Pullback]:
    return jax.vjp(lambda operands: _run_padded(settings, operands, segment_ids, training=True), operands)


def _run_backward(settings: _Settings, pullback: _Pullback, cotangent: jax.Array) -> tuple[_Operands, None]:
    return pullback(cotangent)[0], None


_run_attention.defvjp(_run_forward, _run_backward)


def _run_padded(
    settings: _Settings, operands: _Operands, segment_ids: jax_flash.SegmentIds, *, training: bool
) -> jax.Array:
    """Pad the queries and the keys, run JAX's kernel, and remove the padding from its result.

    The backward kernels require complete blocks of queries and of keys. The forward kernel accepts any number of
    queries, and it accepts an incomplete block of keys if that is the only block.
    """
    causal, scale, block_limits = settings
    q, k, v, ab = operands
    batch_size, _, q_length, _ = q.shape
    kv_length = k.shape[2]
    has_segments = segment_ids.q is not None
    padded_q_length = round_up(q_length, LANES) if training else q_length
    has_one_key_block = kv_length <= min(block_limits.k_major, block_limits.k)
    if kv_length > block_limits.k_major:
        padded_kv_length = round_up(kv_length, block_limits.k_major)
    elif has_one_key_block and not training and not has_segments:
        padded_kv_length = kv_length
    else:
        padded_kv_length = round_up(kv_length, LANES)
    if causal and padded_q_length == 1 and not has_one_key_block:
        padded_q_length = 2  # With several key blocks, JAX's kernel skips a causal block of 1 query and returns zeros.
    # Padded keys must get no weight. Segment ids mask them, unless the causal mask or the bias already does.
    is_padding_masked = (
        padded_kv_length == kv_length or (causal and q_length <= kv_length) or (ab is not None and scale > 0)
    )
    padded_ids = None
    if has_segments or not is_padding_masked:
        padded_ids = jax_flash.SegmentIds(
            *pad_segment_ids(segment_ids.q, segment_ids.kv, q, k, padded_q_length, padded_kv_length)
        )
    if ab is not None:
        bias_padding = jnp.finfo(ab.dtype).min if scale > 0 else 0
        ab = pad_to(pad_to(ab, 3, padded_kv_length, bias_padding), 2, padded_q_length)
    arrays = (
        pad_to(q, 2, padded_q_length),
        pad_to(k, 2, padded_kv_length),
        pad_to(v, 2, padded_kv_length),
        ab,
        padded_ids,
    )
    # Bypass the kernel's `jit`, under which training would also trace the inference kernel and then discard it.
    unjitted_kernel = inspect.unwrap(jax_flash.flash_attention)
    output = unjitted_kernel(
        *arrays,
        causal=causal,
        sm_scale=scale,
        block_sizes=block_limits.fit_to_shape(batch_size, padded_q_length, padded_kv_length),
    )
    return output if padded_q_length == q_length else output[:, :, :q_length]
