"""`pallas_aot.attention`: an implementation of torch's `scaled_dot_product_attention` that runs a stock kernel."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch

from pallas_aot.payloads.errors import CallError, UndeclaredCallError
from pallas_aot.runtime.adapters.common import StockKernels, call_deferring_gradient_error
from pallas_aot.runtime.adapters.masked_attention import (
    ATTENTION_KERNEL_NAME,
    SpanMask,
    derive_attention_kernel,
    get_default_mask,
    run_attention,
    to_additive_bias,
)
from pallas_aot.runtime.kernel import Kernel, get_kernel_by_handle, get_kernel_impl
from pallas_aot.runtime.loading import Kernels
from pallas_aot.runtime.pickling import Reduction, State, create_reduction
from pallas_aot.runtime.torch_ops.internals import is_traced

_is_compiling = torch.compiler.is_dynamo_compiling


class _UnmaskedCall(NamedTuple):
    """A cache entry for attention calls without `attn_mask`: the key, the padded kernel and the default mask."""

    cache_key: Hashable
    kernel: Kernel
    mask: SpanMask


class Attention:
    """A callable with the signature of `torch.nn.functional.scaled_dot_product_attention`, without dropout support."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._backend = get_kernel_impl(kernel).backend
        self._handle = get_kernel_impl(kernel).handle
        # torch reads the name of everything in `torch.nn.functional`, where a caller may assign this object.
        self.__name__ = self.__qualname__ = "scaled_dot_product_attention"
        # One cached call suffices, because every layer of a model repeats the same attention call.
        self._last_unmasked_call: _UnmaskedCall | None = None

    def __reduce__(self) -> Reduction:
        return create_reduction("attention", {"kernel": self._kernel})

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """Compute scaled dot-product attention.

        Args:
            query: A float32 or bfloat16 tensor of shape `[..., heads, queries, size]`.
            key: A tensor of shape `[..., key_heads, keys, size]`, with the dtype of `query`.
            value: A tensor of shape `[..., key_heads, keys, value_size]`, with the dtype of `query`.
            attn_mask: A boolean mask in which True means attend, an additive bias, or a `CausalBias`.
            dropout_p: Must be 0.
            is_causal: Whether query `i` attends only to the keys up to `i`.
            scale: The factor of the logits. The default is `1 / sqrt(size)`.
            enable_gqa: Whether groups of query heads share a key head and a value head.

        Returns:
            A tensor of shape `[..., heads, queries, value_size]`.

        Raises:
            CallError: `dropout_p` is not 0, an operand is nested, or the shapes or dtypes are incompatible.
            UndeclaredCallError: No built signature can serve the call.
        """
        if dropout_p:
            raise CallError(f"pallas_aot.attention does not support dropout, but dropout_p is {dropout_p}. Pass 0.")
        if query.is_nested or key.is_nested or value.is_nested:
            raise CallError(
                "pallas_aot.attention does not support a nested query, key or value. "
                "Pad the tensors, and pass an attn_mask that hides the padded keys."
            )
        scale = None if scale is None else float(scale)
        backend = self._backend
        if attn_mask is None and not (_is_compiling() or is_traced() or torch.is_autocast_enabled(backend.DEVICE)):
            shapes = query.shape, key.shape, value.shape
            dtypes = query.dtype, key.dtype, value.dtype
            cache_key = shapes, dtypes, query.device, is_causal, enable_gqa, backend.get_global_mesh()
            call = self._last_unmasked_call
            if call is None or call.cache_key != cache_key:
                call = None
                if _has_kernel_layout(*shapes, enable_gqa):
                    mask = get_default_mask(query, key, 0 if is_causal else None)
                    kernel = derive_attention_kernel(self._kernel, query, key, value, None)
                    call = self._last_unmasked_call = _UnmaskedCall(cache_key, kernel, mask)
            if call is not None:
                return call_deferring_gradient_error(call.kernel, query, key, value, *call.mask, None, None, scale)
        return _run_sdpa(self._handle, query, key, value, attn_mask, is_causal, scale, enable_gqa)


def attention(kernels: Kernels) -> Attention:
    """Return a replacement for `F.scaled_dot_product_attention` that runs the stock `masked_attention`.

    Args:
        kernels: The result of `load`. It must have a kernel that is built from `pallas_aot.stock:masked_attention`.

    Returns:
        A callable with the parameters of torch's function: `query`, `key`, `value`, `attn_mask`, `dropout_p`,
        `is_causal`, `scale` and `enable_gqa`. It pads each call, so it serves any batch size and lengths up to the
        largest that were built. It raises `CallError` for dropout, nested tensors and dtypes other than float32 and
        bfloat16, and `UndeclaredCallError` if no built signature is large enough. It can be pickled.

    Raises:
        UnknownKernelError: `kernels` has no `masked_attention`.
    """
    return Attention(StockKernels(kernels).get(ATTENTION_KERNEL_NAME))


def restore_attention(state: State) -> Attention:
    """Recreate the `Attention` whose `__reduce__` returned `state`."""
    return Attention(state["kernel"])


@torch.compiler.allow_in_graph
def _run_sdpa(
    handle: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    """Run the general case of `Attention`. Dynamo records this as one node, since it cannot trace kernel selection."""
    leading_shape = None
    if not _has_kernel_layout(q.shape, k.shape, v.shape, enable_gqa):
        leading_shape, (q, k, v) = _broadcast_operands(q, k, v, enable_gqa)
    kernel = get_kernel_by_handle(handle)
    diagonal = 0 if is_causal else None
    # `CausalBias` is matched by name, because importing it is slow.
    if mask is not None and type(mask).__name__ == "CausalBias":
        diagonal = _get_causal_diagonal(mask, q, k, is_causal)
        mask = None
    if mask is None:
        output = run_attention(kernel, q, k, v, get_default_mask(q, k, diagonal), None, None, scale)
    else:
        mask = _reshape_mask_to_4d(mask, q.shape[:2] if leading_shape is None else leading_shape, enable_gqa)
        output = _run_with_dense_mask(kernel, q, k, v, mask, diagonal, scale)
    return output if leading_shape is None else output.reshape(*leading_shape, *output.shape[2:])


def _has_kernel_layout(q_shape: torch.Size, k_shape: torch.Size, v_shape: torch.Size, enable_gqa: bool) -> bool:
    """Return whether the kernel accepts operands of these shapes without broadcasting or reshaping."""
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        return False
    batch_size, head_count, _, head_size = q_shape
    key_batch_size, key_head_count, key_length, key_head_size = k_shape
    value_batch_size, value_head_count, value_length, _ = v_shape
    are_compatible = (
        batch_size == key_batch_size == value_batch_size
        and key_head_count == value_head_count
        and key_length == value_length
        and head_size == key_head_size
    )
    return are_compatible and (head_count == key_head_count or (enable_gqa and head_count % key_head_count == 0))


def _run_with_dense_mask(
    kernel: Kernel,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    diagonal: int | None,
    scale: float | None,
) -> torch.Tensor:
    default_mask = get_default_mask(q, k, diagonal)
    mask_batch_size, mask_head_count, mask_query_length, mask_key_length = mask.shape
    batch_size, key_length = default_mask.key_segments.shape
    if (
        mask.dtype == torch.bool
        and mask_head_count == mask_query_length == 1
        and mask_batch_size in (1, batch_size)
        and mask_key_length in (1, key_length)
    ):
        # A mask that only hides keys becomes segment ids, so it needs the same signature as a call with no mask.
        segment_ids = default_mask.key_segments.masked_fill(~mask[:, 0, 0], 1)
        try:
            return run_attention(kernel, q, k, v, default_mask._replace(key_segments=segment_ids), scale=scale)
        except UndeclaredCallError:
            # With one query, a key padding mask is also a full mask, so a signature with a bias may match.
            if q.shape[2] != 1:
                raise
    return run_attention(kernel, q, k, v, default_mask, to_additive_bias(mask, q.dtype), scale=scale)


def _create_shape_error(shapes: tuple[torch.Size, ...], enable_gqa: bool) -> CallError:
    query, key, value = map(list, shapes)
    if enable_gqa:
        heads_hint = "The head counts of the key and the value must divide that of the query."
    else:
        heads_hint = "Pass `enable_gqa=True` if groups of query heads share a key head."
    return CallError(
        f"The shapes of the query {query}, key {key} and value {value} are incompatible. Expected "
        "[..., heads, queries, size], [..., heads, keys, size] and [..., heads, keys, value_size], "
        f"with leading sizes that broadcast. {heads_hint}"
    )


def _broadcast_operands(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, enable_gqa: bool
) -> tuple[torch.Size, list[torch.Tensor]]:
    """Return the result's leading shape, and the operands reshaped to `[batch, heads, length, size]`."""
    shapes = q.shape, k.shape, v.shape
    if min(map(len, shapes)) < (3 if enable_gqa else 2) or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise _create_shape_error(shapes, enable_gqa)
    if enable_gqa:
        if any(q.shape[-3] % operand.shape[-3] for operand in (k, v)):
            raise _create_shape_error(shapes, enable_gqa)
        common_head_count = math.lcm(k.shape[-3], v.shape[-3])
        k = _repeat_heads(k, common_head_count)
        v = _repeat_heads(v, common_head_count)
    # With `enable_gqa`, the head counts have been checked above, and need not broadcast.
    key_and_value_shapes = [(*operand.shape[:-3], 1) if enable_gqa else operand.shape[:-2] for operand in (k, v)]
    try:
        leading_shape = torch.broadcast_shapes(q.shape[:-2], *key_and_value_shapes)
    except RuntimeError:
        raise _create_shape_error(shapes, enable_gqa) from None
    batch_shape, head_shape = _split_batch_and_heads(leading_shape, enable_gqa)
    key_head_count = 1
    if head_shape:  # Keys and values that all heads share stay as one head.
        key_head_count = max(operand.shape[-3] if operand.ndim > 2 else 1 for operand in (k, v))

    def reshape_to_4d(operand: torch.Tensor, head_count: int) -> torch.Tensor:
        expanded_shape = (*batch_shape, head_count) if head_shape else batch_shape
        return operand.expand(*expanded_shape, -1, -1).reshape(math.prod(batch_shape), head_count, *operand.shape[-2:])

    operands = [
        reshape_to_4d(q, math.prod(head_shape)),
        reshape_to_4d(k, key_head_count),
        reshape_to_4d(v, key_head_count),
    ]
    return leading_shape, operands


def _repeat_heads(operand: torch.Tensor, head_count: int) -> torch.Tensor:
    """Repeat each head of `operand`, so that it has `head_count` heads."""
    if operand.shape[-3] == head_count:
        return operand
    return operand.repeat_interleave(head_count // operand.shape[-3], -3)


def _split_batch_and_heads(leading_shape: torch.Size, enable_gqa: bool) -> tuple[torch.Size, torch.Size]:
    """Split a leading shape into batch and head dimensions.

    Without `enable_gqa`, a single leading dimension counts as the batch, so that it is padded.
    """
    has_head_dimension = enable_gqa or len(leading_shape) > 1
    split_index = len(leading_shape) - 1 if has_head_dimension else len(leading_shape)
    return leading_shape[:split_index], leading_shape[split_index:]


def _reshape_mask_to_4d(mask: torch.Tensor, leading_shape: torch.Size, enable_gqa: bool) -> torch.Tensor:
    """Reshape `mask` to `[batch, heads, queries, keys]` to match the operands. Broadcast dimensions keep size 1."""
    shape = (*[1] * (len(leading_shape) + 2 - mask.ndim), *mask.shape)
    if len(shape) > len(leading_shape) + 2 or any(
        size not in (1, leading_size) for size, leading_size in zip(shape, leading_shape)
    ):
        raise CallError(
            f"An attn_mask of shape {list(mask.shape)} does not broadcast to the leading sizes {list(leading_shape)}, "
            "followed by the queries and the keys."
        )
    if len(leading_shape) == 2 and mask.ndim == 4:
        return mask
    batch_shape, head_shape = _split_batch_and_heads(torch.Size(shape[:-2]), enable_gqa)
    if math.prod(batch_shape) != 1:
        batch_shape = leading_shape[: len(batch_shape)]
    expanded_mask = mask.expand(*batch_shape, *head_shape, *shape[-2:])
    return expanded_mask.reshape(math.prod(batch_shape), math.prod(head_shape), *shape[-2:])


def _get_causal_diagonal(bias: torch.Tensor, q: torch.Tensor, k: torch.Tensor, is_causal: bool) -> int:
    """Return the diagonal offset of a `CausalBias` from `causal_upper_left` or `causal_lower_right`."""
    query_length = q.shape[2]
    key_length = k.shape[2]
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (query_length, key_length):
        raise CallError(
            f"A CausalBias requires is_causal=False and the call's lengths ({query_length}, {key_length}), "
            f"but got is_causal={is_causal} and the lengths ({bias.seq_len_q}, {bias.seq_len_kv})."
        )
    return key_length - query_length if bias.variant.name == "LOWER_RIGHT" else 0
