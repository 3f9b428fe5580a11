"""The Transformers attention function for `attn_implementation="pallas_aot"`."""

import sys
from collections.abc import Callable

import torch

from pallas_aot.runtime.adapters.masked_attention import (
    ATTENTION_KERNEL_NAME,
    SpanMask,
    get_default_mask,
    run_attention,
    to_additive_bias,
)
from pallas_aot.runtime.adapters.transformers.masks import create_unsupported_error, unpack_mask
from pallas_aot.runtime.adapters.transformers.packed_mask import get_plain_tensor
from pallas_aot.runtime.kernel import get_kernel_by_handle

# Models pass all their keyword arguments to attention. The ones below affect it only through the mask, if at all.
_IGNORED_ARGUMENTS = frozenset(
    {
        "cache_position",
        "position_ids",
        "position_embeddings",
        "seq_idx",
        "max_length_q",
        "max_length_k",
        "use_cache",
        "return_dict",
        "output_hidden_states",
        "output_router_logits",
        "logits_to_keep",
        "labels",
        "shift_labels",
        "num_items_in_batch",
        "deterministic",
    }
)


def attention_forward(
    get_handle: Callable[[str], str],
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **other_arguments: object,
) -> tuple[torch.Tensor, None]:
    """Compute attention on `[batch, heads, length, size]` operands, as Transformers' `AttentionInterface` specifies.

    Return the `[batch, length, heads, size]` output, and None for the attention weights. `get_handle` maps the name of
    a stock kernel to its handle.
    """
    if dropout:
        raise create_unsupported_error(
            f"an attention dropout of {dropout}", "Set the dropout to 0 in the model's config, or call `model.eval()`."
        )
    for name, argument in other_arguments.items():
        if argument is not None and argument is not False and name not in _IGNORED_ARGUMENTS:
            raise create_unsupported_error(f"the argument `{name}` of {type(module).__name__}")
    if _is_collecting_attention_weights():
        raise create_unsupported_error("`output_attentions`", 'Use attn_implementation="eager".')
    diagonal = None
    attention_mask = None if attention_mask is None else get_plain_tensor(attention_mask)
    if attention_mask is None:  # As in eager attention, a mask overrides `is_causal` and `sliding_window`.
        if sliding_window is not None and sliding_window < key.shape[2]:
            raise create_unsupported_error(
                f"sliding_window={sliding_window} without an attention_mask, as {type(module).__name__} passes it"
            )
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        if is_causal and query.shape[2] > 1:
            diagonal = 0
    elif attention_mask.ndim != 4:
        raise create_unsupported_error(
            f"an attention_mask of shape {list(attention_mask.shape)} from {type(module).__name__}: "
            "expected 4 dimensions"
        )
    mask_arguments = attention_mask, diagonal, cu_seq_lens_q, cu_seq_lens_k
    handle = get_handle(ATTENTION_KERNEL_NAME)
    output = _run_attention_layer(handle, query, key, value, *mask_arguments, position_bias, s_aux, scaling, softcap)
    return output, None


def _is_collecting_attention_weights() -> bool:
    """Return whether the model was called with `output_attentions`, which layers such as GPT-2's do not pass on."""
    if torch.compiler.is_dynamo_compiling():
        return False
    collector = getattr(sys.modules.get("transformers.utils.output_capturing"), "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())


@torch.compiler.allow_in_graph
def _run_attention_layer(
    handle: str,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: torch.Tensor | None,
    diagonal: int | None,
    q_bounds: torch.Tensor | None,
    k_bounds: torch.Tensor | None,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    soft_cap: float | None,
) -> torch.Tensor:
    """Build the mask and run the kernel. Dynamo records this as one node, since it cannot trace kernel selection."""
    if attention_mask is not None and attention_mask.dtype == torch.int32:
        mask = unpack_mask(attention_mask, q.shape[2], k.shape[2])
    else:
        mask = get_default_mask(q, k, diagonal)
        if attention_mask is not None:  # The caller passed a dense mask.
            mask_bias = to_additive_bias(attention_mask, q.dtype)
            bias = mask_bias if bias is None else bias + mask_bias
    if q_bounds is not None or k_bounds is not None:
        mask = _restrict_to_packed_sequences(mask, q_bounds, k_bounds)
    scale = None if scale is None else float(scale)
    soft_cap = None if soft_cap is None else float(soft_cap)
    output = run_attention(get_kernel_by_handle(handle), q, k, v, mask, bias, sinks, scale, soft_cap)
    return output.transpose(1, 2).contiguous()


def _restrict_to_packed_sequences(
    mask: SpanMask, q_bounds: torch.Tensor | None, k_bounds: torch.Tensor | None
) -> SpanMask:
    """Restrict each query's span to its sequence in a packed row. The bounds are flash attention's `cu_seq_lens`."""
    batch_size, _, query_length = mask.spans.shape
    key_length = mask.key_segments.shape[1]
    if q_bounds is None or k_bounds is None or batch_size != 1 or query_length != key_length:
        raise create_unsupported_error(
            "`cu_seq_lens_q` and `cu_seq_lens_k` unless both are passed, the batch size is 1 and the query and key "
            f"lengths are equal (got batch size {batch_size} and lengths {query_length} and {key_length})"
        )
    start, end, segment = mask.spans[0]
    q_bounds = q_bounds.to(start.device)
    k_bounds = k_bounds.to(start.device)
    sequence_indices = (torch.arange(query_length, device=start.device)[:, None] >= q_bounds[1:-1]).sum(1)
    start = torch.maximum(start, k_bounds[sequence_indices].int())
    end = torch.minimum(end, k_bounds[sequence_indices + 1].int())
    return mask._replace(spans=torch.stack([start, end, segment])[None])
