"""Padded and sharded calls of the stock `masked_attention`, shared by `attention` and the Transformers adapter."""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch

from pallas_aot.payloads.errors import CallError
from pallas_aot.runtime.adapters.common import (
    MATMUL_DTYPES,
    apply_autocast,
    call_deferring_gradient_error,
    group_mesh_axes,
)
from pallas_aot.runtime.adapters.derived_kernels import cache_on_kernel
from pallas_aot.runtime.dispatch.binding import Size
from pallas_aot.runtime.kernel import Kernel, get_kernel_impl
from pallas_aot.runtime.torch_ops.internals import is_traced

ATTENTION_KERNEL_NAME = "masked_attention"


class SpanMask(NamedTuple):
    """An attention mask in which a query attends to the keys that are in its span and have its segment id.

    Padding both tensors with zeros does not unmask any pair of a query and a key.

    Attributes:
        spans: int32 `[batch, 3, queries]`: each query's first key, exclusive end and segment id.
        key_segments: int32 `[batch, keys]`: each key's segment id.
    """

    spans: torch.Tensor
    key_segments: torch.Tensor


def get_default_mask(q: torch.Tensor, k: torch.Tensor, diagonal: "Size | None") -> SpanMask:
    """Return the mask in which query `i` attends to the keys up to `i + diagonal`, or to all if `diagonal` is None."""
    create_mask = _create_default_mask if is_traced() else _get_cached_default_mask
    batch_size, _, query_length, _ = q.shape
    return create_mask(batch_size, query_length, k.shape[2], diagonal, q.device)


def _create_default_mask(
    batch_size: Size, query_length: Size, key_length: Size, diagonal: "Size | None", device: torch.device
) -> SpanMask:
    positions = torch.arange(query_length, dtype=torch.int32, device=device)
    zeros = torch.zeros_like(positions)
    end = zeros + key_length if diagonal is None else (positions + (diagonal + 1)).clamp(max=key_length)
    return SpanMask(
        torch.stack([zeros, end, zeros]).repeat(batch_size, 1, 1), positions.new_zeros(batch_size, key_length)
    )


@functools.lru_cache(32)
def _get_cached_default_mask(
    batch_size: int, query_length: int, key_length: int, diagonal: int | None, device: torch.device
) -> SpanMask:
    """Create the mask on the host and cache it on the device, since creating it costs many times a kernel call."""
    with torch.inference_mode(False):  # A later call may save the mask for its backward pass.
        mask = _create_default_mask(batch_size, query_length, key_length, diagonal, torch.device("cpu"))
        return SpanMask(mask.spans.to(device), mask.key_segments.to(device))


def to_additive_bias(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Convert a boolean mask to a bias of 0 and -inf in `dtype`. Return a floating-point mask unchanged."""
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
    if mask.dtype not in MATMUL_DTYPES:
        raise CallError(f"Unsupported attention mask dtype {mask.dtype}. Cast the mask to bool, float32 or bfloat16.")
    return mask


def run_attention(
    kernel: Kernel,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: SpanMask,
    bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> torch.Tensor:
    """Run attention on `[batch, heads, length, size]` operands, with batch and lengths up to the largest built."""
    q, k, v = apply_autocast(get_kernel_impl(kernel).backend, q, k, v)
    return call_deferring_gradient_error(
        derive_attention_kernel(kernel, q, k, v, bias), q, k, v, *mask, bias, sinks, scale, soft_cap
    )


def derive_attention_kernel(
    kernel: Kernel, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None
) -> Kernel:
    """Validate the operands, and return `kernel` with the padding and sharding that they need."""
    if not q.dtype == k.dtype == v.dtype or q.dtype not in MATMUL_DTYPES:
        raise CallError(
            f"The query, key and value have the dtypes {q.dtype}, {k.dtype} and {v.dtype}. "
            "Cast them all to float32 or all to bfloat16, which are the dtypes of a TPU matrix multiplication."
        )
    is_full_size = None
    if bias is not None:
        logits_shape = (*q.shape[:3], k.shape[2])
        if bias.ndim != 4 or any(
            size != 1 and size != logits_size for size, logits_size in zip(bias.shape, logits_shape)
        ):
            raise CallError(
                f"An attention mask or bias of shape {list(bias.shape)} does not broadcast to "
                f"[batch, heads, queries, keys], which is {list(logits_shape)}."
            )
        is_full_size = tuple(bool(size == logits_size) for size, logits_size in zip(bias.shape, logits_shape))
    mesh = get_kernel_impl(kernel).backend.get_global_mesh()
    return _shard_and_pad_kernel(kernel, is_full_size, mesh, 0 if mesh is None else int(k.shape[1]))


@cache_on_kernel
def _shard_and_pad_kernel(
    kernel: Kernel, is_full_size: tuple[bool, ...] | None, mesh: Hashable | None, key_head_count: int
) -> Kernel:
    """Shard `kernel` over `mesh`, if there is one, and pad its batch, query and key dimensions.

    `is_full_size` tells for each dimension of the bias whether it has the size of the logits. It is None with no bias.
    """

    def make_bias_spec(*entries: str | tuple[str | int, ...] | None) -> list[str | tuple[str | int, ...] | None]:
        return [entry if is_full else None for entry, is_full in zip(entries, is_full_size or ())]

    if mesh is not None:
        axes = group_mesh_axes(get_kernel_impl(kernel).backend, mesh)
        batch_axes = axes.batch.names
        head_axes = axes.heads.names if key_head_count % axes.heads.shard_count == 0 else ()
        spec = batch_axes, head_axes, None, None
        mask_specs = {"spans": (batch_axes, None, None), "key_segments": (batch_axes, None), "sinks": (head_axes,)}
        kernel = kernel.sharded(
            mesh, {"q": spec, "k": spec, "v": spec, "bias": make_bias_spec(*spec), **mask_specs}, spec
        )
    query_dims = ("batch", None, "queries", None)
    key_dims = ("batch", None, "keys", None)
    # The bias has separate dimension names, so that a call with one query matches a built signature whether or not that
    # signature's bias broadcasts.
    bias_dims = make_bias_spec("bias batch", None, "bias queries", "bias keys")
    mask_dims = {"spans": ("batch", None, "queries"), "key_segments": ("batch", "keys"), "bias": bias_dims}
    return kernel.padded({"q": query_dims, "k": key_dims, "v": key_dims, **mask_dims}, query_dims)
