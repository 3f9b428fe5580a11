"""Conversion of Transformers' mask functions to spans and segment ids.

Transformers composes a mask function from a few primitives. Calling it for every query and key would create the dense
mask, so this module inspects its closures instead, and rejects any primitive that it does not support.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CodeType
from typing import NamedTuple, Protocol

import torch

from pallas_aot.payloads.errors import CallError
from pallas_aot.runtime.adapters.masked_attention import SpanMask
from pallas_aot.runtime.adapters.transformers.packed_mask import PackedMask, get_plain_tensor

IMPLEMENTATION_NAME = "pallas_aot"
MaskFunction = Callable[..., torch.Tensor]
_MAX_POSITION = 2**30  # Larger than any token position.


class ModelConfig(Protocol):
    """The attributes of a Transformers model configuration that this module reads."""

    model_type: str
    sub_configs: object


class _VisibleKeys(NamedTuple):
    """The keys that each query attends to: the positions in `[start, end)`, which include the query's position.

    Attributes:
        start: The first visible position for each query, as `[batch or 1, queries]`.
        end: The position after the last visible one, with the shape of `start`.
        segment_ids: An id for each position, as `[batch, positions]`. A query attends only to keys with its own id.
        padding_mask: A `[batch, positions]` tensor that is false at each padding position.
    """

    start: torch.Tensor
    end: torch.Tensor
    segment_ids: torch.Tensor | None = None
    padding_mask: torch.Tensor | None = None


def create_unsupported_error(feature: str, hint: str = 'Use attn_implementation="sdpa" or "eager".') -> CallError:
    """Return the CallError for an unsupported `feature`, which is a noun phrase. `hint` is the suggested fix."""
    return CallError(f'attn_implementation="{IMPLEMENTATION_NAME}" does not support {feature}. {hint}')


@torch.compiler.disable  # Dynamo cannot trace the inspection of closures.
def make_mask(
    *,
    batch_size: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_length: int = 0,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    attention_mask: torch.Tensor | None = None,
    device: torch.device | str = "cpu",
    cache_position: torch.Tensor | None = None,  # Early releases of Transformers 5 pass the query positions here.
    config: ModelConfig | None = None,
    **hints: object,  # The other arguments are redundant with `mask_function`, or only permit optimizations.
) -> PackedMask:
    """Return the spans and segment ids that `mask_function` describes, packed into one tensor."""
    if config is not None:
        _require_attention_interface(config)
    query_positions = torch.arange(q_length, device=device) + q_offset if cache_position is None else cache_position
    key_positions = torch.arange(kv_length, device=query_positions.device) + kv_offset
    visible = _analyze_mask_function(mask_function, query_positions[None])
    start = (visible.start - kv_offset).clamp(0, kv_length)
    end = (visible.end - kv_offset).clamp(0, kv_length)
    query_segments = torch.zeros_like(query_positions)
    key_segments = torch.zeros_like(key_positions)
    if visible.segment_ids is not None:  # Segment ids are doubled, so that the id 1 is free to mark padding keys.
        query_segments = 2 * _gather_positions(visible.segment_ids, query_positions)
        key_segments = 2 * _gather_positions(visible.segment_ids, key_positions)
    for padding_mask in visible.padding_mask, attention_mask:
        if padding_mask is not None:
            key_segments = torch.where(_gather_positions(padding_mask, key_positions).bool(), key_segments, 1)
    parts = [part.int().expand(batch_size, -1) for part in (start, end, query_segments, key_segments)]
    return PackedMask.from_values(torch.cat(parts, 1)[:, :, None, None].clone(), (len(query_positions), kv_length))


def unpack_mask(packed_mask: torch.Tensor, query_length: int, key_length: int) -> SpanMask:
    """Split the tensor that `make_mask` returned into spans and segment ids."""
    values = get_plain_tensor(packed_mask)
    expected_size = 3 * query_length + key_length
    if values.shape[1:] != (expected_size, 1, 1):
        raise create_unsupported_error(
            "a mask that the model has changed or created for other lengths: attention_mask has the shape "
            f"{list(values.shape)}, expected [batch, {expected_size}, 1, 1] for query_length={query_length} and "
            f"key_length={key_length}"
        )
    spans, key_segments = values.flatten(1).split([3 * query_length, key_length], 1)
    return SpanMask(spans.unflatten(1, (3, query_length)), key_segments)


def _require_attention_interface(config: ModelConfig) -> None:
    """Raise CallError if the model implements attention itself. Transformers accepts any registered name for it."""
    module = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    is_modeling = module is not None and ".modeling_" in module.__name__
    if is_modeling and not config.sub_configs and not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        raise create_unsupported_error(
            f"the model type {config.model_type}, whose attention Transformers cannot replace"
        )


def _gather_positions(values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return `values[:, positions]`, with zero for positions past the end, which occur with a static cache."""
    return torch.nn.functional.pad(values.int(), (0, 1)).index_select(1, positions.clamp(max=values.shape[1]))


def _analyze_mask_function(function: MaskFunction, positions: torch.Tensor) -> _VisibleKeys:
    """Return the keys that the mask `function` makes visible to the queries at `positions`."""
    function_name = _get_mask_function_names().get(function.__code__) if inspect.isfunction(function) else None
    closure_variables = inspect.getclosurevars(function).nonlocals if function_name else {}
    first = torch.full_like(positions, -_MAX_POSITION)
    last = torch.full_like(positions, _MAX_POSITION)
    match function_name, closure_variables:
        case "causal_mask_function", _:
            return _VisibleKeys(first, positions + 1)
        case "bidirectional_mask_function", _:
            return _VisibleKeys(first, last)
        case "sliding_window_overlay", {"sliding_window": window}:
            return _VisibleKeys(positions - (window - 1), last)
        case "sliding_window_bidirectional_overlay", {"sliding_window": window}:
            return _VisibleKeys(positions - window, positions + (window + 1))
        case "chunked_overlay", {"chunk_size": size, "left_padding": padding}:
            start = positions - (positions - padding[:, None]) % size
            return _VisibleKeys(start, start + size)
        case "blockwise_overlay", {"block_sequence_ids": ids}:
            return _VisibleKeys(*(_gather_positions(bound, positions[0]) for bound in _compute_block_bounds(ids)))
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            return _VisibleKeys(first, last, segment_ids=ids)
        case "padding_mask_function", {"padding_mask": padding_mask}:
            return _VisibleKeys(first, last, padding_mask=padding_mask)
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
            # In a packed row, a query attends only to its own sequence, in which position ids and token indices differ
            # by a constant offset.
            position_ids = _gather_positions(ids, positions[0])
            visible = _analyze_mask_function(inner, position_ids)
            if visible.segment_ids is None and visible.padding_mask is None:
                offsets = positions - position_ids
                return _VisibleKeys(visible.start + offsets, visible.end + offsets)
        case "and_masks", {"mask_functions": parts}:
            return functools.reduce(_intersect_masks, [_analyze_mask_function(part, positions) for part in parts])
        case "or_masks", {"mask_functions": parts}:
            return functools.reduce(_merge_masks, [_analyze_mask_function(part, positions) for part in parts])
    raise create_unsupported_error(f"the mask function {getattr(function, '__qualname__', repr(function))}")


@functools.cache
def _get_mask_function_names() -> Mapping[CodeType, str]:
    """Map the code of each Transformers mask function, and of the closures that it defines, to the function's name.

    `__qualname__` is not enough: on Python 3.10, a closure that Dynamo has rebuilt loses its outer function's name.
    """
    from transformers import masking_utils

    functions = [inspect.unwrap(value) for value in vars(masking_utils).values() if inspect.isfunction(value)]
    outer_codes = [function.__code__ for function in functions if function.__module__ == masking_utils.__name__]
    return {
        code: outer.co_name for outer in outer_codes for code in (outer, *outer.co_consts) if isinstance(code, CodeType)
    }


def _intersect_masks(left: _VisibleKeys, right: _VisibleKeys) -> _VisibleKeys:
    if left.segment_ids is not None and right.segment_ids is not None:
        raise create_unsupported_error("a mask with two sets of sequence ids")
    if left.padding_mask is not None and right.padding_mask is not None:
        raise create_unsupported_error("a mask that combines two padding mask functions")
    return _VisibleKeys(
        torch.maximum(left.start, right.start),
        torch.minimum(left.end, right.end),
        left.segment_ids if right.segment_ids is None else right.segment_ids,
        left.padding_mask if right.padding_mask is None else right.padding_mask,
    )


def _merge_masks(left: _VisibleKeys, right: _VisibleKeys) -> _VisibleKeys:
    """Return the union of two masks. Both spans contain the query's position, so their union is one span."""
    if any(mask.segment_ids is not None or mask.padding_mask is not None for mask in (left, right)):
        raise create_unsupported_error("`or_masks` of a mask that has sequence ids or padding")
    return _VisibleKeys(torch.minimum(left.start, right.start), torch.maximum(left.end, right.end))


def _compute_block_bounds(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the start and end of each position's block, such as an image. A negative id is a block of one token."""
    positions = torch.arange(ids.shape[1])
    start = positions.repeat(len(ids), 1)
    end = start + 1
    for row_index, row_ids in enumerate(ids.cpu()):  # The ids are read on the host to check that blocks are contiguous.
        for block_id in row_ids[row_ids >= 0].unique():
            members = positions[row_ids == block_id]
            if members[-1] - members[0] >= len(members):
                raise create_unsupported_error(
                    f"block_sequence_ids in which the tokens of block {int(block_id)} are not adjacent"
                )
            start[row_index, members] = members[0]
            end[row_index, members] = members[-1] + 1
    return start.to(ids.device), end.to(ids.device)
