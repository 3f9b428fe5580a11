"""The stock kernel `masked_attention`, which `pallas_aot.attention` and the Transformers adapter call.

The mask is a tensor argument, so one signature serves causal, windowed, packed and padded batches, and every decoding
step.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_aot.stock import masked_kernels as kernels
from pallas_aot.stock.masked_grid import F32, BackwardInputs, Operands, Settings
from pallas_aot.stock.metadata import Sample, define_stock_kernel, make_candidates
from pallas_aot.stock.tiling import LANES, check_head_groups, check_shape, fit_block_size, pad_to, round_up

_HEAD_MULTIPLE = 64  # Head sizes are padded to the widths that JAX's own attention kernels are known to run with.
_KEY_AXIS = 3  # The axis of the keys in the logits and in the bias.
# The values saved for the backward pass: the operands, the attention sinks, the output and the softmax statistics.
_Residuals = tuple[Operands, jax.Array | None, jax.Array, jax.Array]


def _compute_reference(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spans: jax.Array,
    key_segments: jax.Array,
    bias: jax.Array | None,
    sinks: jax.Array | None,
    scale: float | None,
    soft_cap: float | None,
) -> jax.Array:
    k, v = (jnp.repeat(array.astype(F32), q.shape[1] // array.shape[1], axis=1) for array in (k, v))
    logits = jnp.einsum("bhqd,bhkd->bhqk", q.astype(F32), k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if soft_cap is not None:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    span_fields = spans.swapaxes(0, 1)[:, :, None, :, None]
    key_indices = jnp.arange(k.shape[2])
    start, end, segment = span_fields
    mask = (start <= key_indices) & (key_indices < end) & (segment == key_segments[:, None, None])
    if bias is not None and bias.shape[3] == 1 and sinks is None:
        # A bias that is the same for all keys has a zero gradient, which autodiff would compute as rounding noise.
        bias = jax.lax.stop_gradient(bias)
    logits = jnp.where(mask, logits + (0 if bias is None else bias), -jnp.inf)
    # The sink is an extra key with no value. It takes all the weight of a query that attends to no other key.
    sink_logits = jnp.finfo(F32).min if sinks is None else sinks[:, None, None]
    logits = jnp.concatenate([logits, jnp.broadcast_to(sink_logits, (*q.shape[:3], 1))], 3)
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(logits)[..., :-1], v).astype(q.dtype)


def _make_sample(spans: jax.ShapeDtypeStruct, key_segments: jax.ShapeDtypeStruct) -> Sample:
    """Return the mask of a causal sliding window over left padding and two segments."""
    q_length = spans.shape[2]
    kv_length = key_segments.shape[1]
    positions = np.arange(kv_length - q_length, kv_length)
    span_rows = np.stack([positions - kv_length // 2, positions + 1, positions >= kv_length // 3])
    # If `kv_length` is 1, the only key is masked as padding. If it were visible, the gradients of q and k would be only
    # rounding noise.
    padding_length = kv_length // 8 if kv_length > 1 else 1
    segments = np.where(np.arange(kv_length) < padding_length, -1, np.arange(kv_length) >= kv_length // 3)
    return {
        "spans": np.broadcast_to(span_rows, spans.shape),
        "key_segments": np.broadcast_to(segments, key_segments.shape),
    }


_CANDIDATES = [{}, *make_candidates(block_q=(128, 256, 512, 1024), block_k=(256, 512, 1024))]


@define_stock_kernel(
    reference=_compute_reference, sample=_make_sample, grad=("q", "k", "v", "bias", "sinks"), candidates=_CANDIDATES
)
def masked_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    spans: jax.Array,
    key_segments: jax.Array,
    bias: jax.Array | None = None,
    sinks: jax.Array | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    block_q: int = 512,
    block_k: int = 512,
) -> jax.Array:
    """Compute `softmax(cap(q @ k.T * scale) + bias) @ v`, with a mask that `spans` and `key_segments` define.

    Args:
        q: The queries, `[batch, heads, q_length, head_size]`, in f32 or bf16.
        k: The keys, `[batch, key_heads, kv_length, head_size]`. Consecutive query heads share a key head.
        v: The values, `[batch, key_heads, kv_length, value_size]`.
        spans: `[batch, 3, q_length]`, with the start, the exclusive end and the segment id of each query. A query
            attends to the keys from its start to its end that have its segment id.
        key_segments: The segment id of each key, `[batch, kv_length]`.
        bias: A 4-D array that broadcasts to `[batch, heads, q_length, kv_length]`.
        sinks: One extra logit for each head, `[heads]`. It takes part in the softmax, but has no value.
        scale: The factor of the logits. None means `head_size ** -0.5`.
        soft_cap: If set, `cap(x)` is `soft_cap * tanh(x / soft_cap)`. Otherwise `cap` is the identity.
        block_q: The preferred number of queries in a block.
        block_k: The preferred number of keys in a block.

    Returns:
        A `[batch, heads, q_length, value_size]` array with the dtype of `q`. A query with no visible key gives zeros.

    Raises:
        ValueError: A shape or a dtype is invalid.
    """
    if {q.ndim, k.ndim, v.ndim} != {4}:
        raise ValueError(
            f"q, k and v have ranks {q.ndim}, {k.ndim} and {v.ndim}. Expected [batch, heads, length, size] for each."
        )
    check_head_groups(q.shape[1], k.shape[1])
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (F32, jnp.bfloat16):
        raise ValueError(f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}. Expected all f32 or all bf16.")
    batch_size, head_count, q_length, head_size = q.shape
    _, key_head_count, kv_length, _ = k.shape
    check_shape("k", k, (batch_size, key_head_count, kv_length, head_size), "the batch and head size of q")
    check_shape("v", v, (batch_size, key_head_count, kv_length, v.shape[3]), "a value for each key")
    check_shape("spans", spans, (batch_size, 3, q_length), "a start, an end and a segment for each query")
    check_shape("key_segments", key_segments, (batch_size, kv_length), "a segment for each key")
    check_shape("sinks", sinks, (head_count,), "a logit for each head")
    if bias is not None:
        size_pairs = zip((*bias.shape, 1, 1, 1, 1), (batch_size, head_count, q_length, kv_length))
        bias_shape = tuple(1 if bias_size == 1 else logits_size for bias_size, logits_size in size_pairs)
        check_shape("bias", bias, bias_shape, "each of the 4 sizes must be 1 or match [batch, heads, queries, keys]")
    block_sizes = (
        fit_block_size(block_q, round_up(q_length, LANES)),
        fit_block_size(block_k, round_up(kv_length, LANES)),
    )
    settings = Settings(head_size**-0.5 if scale is None else scale, soft_cap, *block_sizes)
    operands = Operands(q, k, v, spans.astype(jnp.int32), key_segments.astype(jnp.int32), bias)
    return _run_attention(settings, operands, sinks)


def _pad_to_blocks(array: jax.Array) -> jax.Array:
    """Pad the length and the head size of `array` to the multiples that the kernels require."""
    padded_length = round_up(array.shape[2], LANES)
    padded_head_size = round_up(array.shape[3], _HEAD_MULTIPLE)
    return pad_to(pad_to(array, 2, padded_length), 3, padded_head_size)


def _pad_operands(operands: Operands) -> Operands:
    """Pad the operands to complete blocks. No span includes a padded key, and the span of a padded query is empty."""
    q, k, v = map(_pad_to_blocks, (operands.q, operands.k, operands.v))
    spans = jnp.concatenate([operands.spans[:, :2].clip(0, operands.k.shape[2]), operands.spans[:, 2:]], 1)
    bias = operands.bias
    if bias is not None:
        if bias.shape[2:] == (1, 1):  # Mosaic cannot broadcast along both dimensions of a matrix.
            bias = bias.repeat(k.shape[2], 3)
        for axis, size in (2, q.shape[2]), (3, k.shape[2]):
            if bias.shape[axis] != 1:
                bias = pad_to(bias, axis, size)
    return Operands(q, k, v, pad_to(spans, 2, q.shape[2]), pad_to(operands.key_segments, 1, k.shape[2]), bias)


def _unpad(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Remove the padding of `array`, so that it has `shape`."""
    return array[tuple(map(slice, shape))]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run_attention(settings: Settings, operands: Operands, sinks: jax.Array | None) -> jax.Array:
    """Compute the output for inference. The softmax statistics are computed only if `sinks` needs them."""
    if sinks is not None:
        return _run_forward(settings, operands, sinks)[0]
    (output,) = kernels.compute_output(settings, _pad_operands(operands), keep_statistics=False)
    return _unpad(output, (*operands.q.shape[:3], operands.v.shape[3]))


def _run_forward(settings: Settings, operands: Operands, sinks: jax.Array | None) -> tuple[jax.Array, _Residuals]:
    """Return the output and the residuals. The kernel ignores `sinks`, so its output is rescaled for them here."""
    output, statistics = kernels.compute_output(settings, _pad_operands(operands), keep_statistics=True)
    output = _unpad(output, (*operands.q.shape[:3], operands.v.shape[3]))
    max_logit, weight_sum = (_unpad(statistics[:, :, index, :, 0], output.shape[:3]) for index in range(2))
    if sinks is not None:
        new_max_logit = jnp.maximum(max_logit, sinks[:, None].astype(F32))
        key_weight_sum = weight_sum * jnp.exp(max_logit - new_max_logit)
        weight_sum = key_weight_sum + jnp.exp(sinks[:, None] - new_max_logit)
        max_logit = new_max_logit
        output = (output * (key_weight_sum / jnp.maximum(weight_sum, 1))[..., None]).astype(output.dtype)
    return output, (operands, sinks, output, jnp.stack([max_logit, 1 / jnp.maximum(weight_sum, 1)], 2))


def _run_backward(settings: Settings, residuals: _Residuals, cotangent: jax.Array) -> tuple[Operands, jax.Array | None]:
    """Return the gradients of the operands and of the sinks."""
    operands, sinks, output, statistics = residuals
    padded = _pad_operands(operands)
    output_dot_cotangent = (output.astype(F32) * cotangent).sum(3)
    padded_statistics = pad_to(jnp.concatenate([statistics, output_dot_cotangent[:, :, None]], 2), 3, padded.q.shape[2])
    arguments = settings, padded, BackwardInputs(_pad_to_blocks(cotangent), padded_statistics)
    bias = operands.bias
    bias_gradient = None
    sinks_gradient = None
    q_gradient = kernels.compute_q_gradient(*arguments)
    k_gradient, v_gradient = kernels.compute_kv_gradients(*arguments)
    # The gradient of a constant that is added to the logits of all the keys of a query. It is zero without a sink.
    shift_gradient = jnp.zeros_like(output_dot_cotangent)
    if sinks is not None:
        shift_gradient = jnp.exp(sinks[:, None] - statistics[:, :, 0]) * statistics[:, :, 1] * output_dot_cotangent
        sinks_gradient = -shift_gradient.sum((0, 2)).astype(sinks.dtype)
    if bias is not None:
        broadcast_axes = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
        if _KEY_AXIS in broadcast_axes:
            bias_gradient = shift_gradient[..., None].sum(broadcast_axes, keepdims=True)
        else:
            bias_gradient = kernels.compute_bias_gradient(*arguments)
        bias_gradient = _unpad(bias_gradient, bias.shape).astype(bias.dtype)
    operand_gradients = Operands(
        q=_unpad(q_gradient, operands.q.shape),
        k=_unpad(k_gradient, operands.k.shape),
        v=_unpad(v_gradient, operands.v.shape),
        spans=None,
        key_segments=None,
        bias=bias_gradient,
    )
    return operand_gradients, sinks_gradient


_run_attention.defvjp(_run_forward, _run_backward)
