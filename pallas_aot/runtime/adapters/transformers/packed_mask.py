"""The tensor that carries spans and segment ids from Transformers' mask function to its attention function."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch

from pallas_aot.payloads.errors import CallError
from pallas_aot.runtime.torch_ops.internals import disable_subclass_torch_function

# `PackedMask` allows these metadata operations, which Transformers, Dynamo and checkpointing call on any tensor.
_METADATA_OPERATIONS = frozenset(
    {
        *("__get__", "__set__", "__len__", "__hash__", "__repr__", "__format__", "__reduce_ex__", "__dir__"),
        *("dim", "ndimension", "size", "numel", "nelement", "element_size", "stride", "storage_offset"),
        *("get_device", "data_ptr", "untyped_storage", "dim_order", "has_names", "_is_view", "_is_zerotensor"),
        *("is_contiguous", "is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "is_pinned"),
    }
)
# `PackedMask` allows these copying operations, provided that the result is still int32.
_COPY_OPERATIONS = frozenset({"to", "cpu", "clone", "contiguous", "detach", "requires_grad_"})


class PackedMask(torch.Tensor):
    """An int32 tensor of `[batch, 3 * queries + keys, 1, 1]` that raises CallError if a model computes with it.

    Transformers passes on a mask that it has already made only if that is a tensor with four dimensions. A plain tensor
    would broadcast against the logits at some lengths, so a model that applies the mask itself would compute a wrong
    result without an error.
    """

    values_tensor: torch.Tensor  # The mask's elements as a plain `torch.Tensor`.
    lengths: tuple[int, int]  # The numbers of queries and keys.

    @staticmethod
    def from_values(values: torch.Tensor, lengths: tuple[int, int]) -> PackedMask:
        """Wrap `values`, which must not be a view: `__torch_function__` exposes no other `_base` than `values`."""
        mask = values.as_subclass(PackedMask)
        mask.values_tensor = values
        mask.lengths = lengths
        return mask

    def __deepcopy__(self, memo: dict[int, object]) -> PackedMask:
        return PackedMask.from_values(copy.deepcopy(self.values_tensor, memo), self.lengths)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = function.__name__
        mask = args[0] if args else None
        if isinstance(mask, PackedMask):
            if name in _METADATA_OPERATIONS:
                with disable_subclass_torch_function():
                    result = function(*args, **(kwargs or {}))
                # Of the attributes that are tensors, only `_base` is allowed, because Dynamo reads it.
                if not isinstance(result, torch.Tensor) or result is mask.values_tensor:
                    return result
            elif name in _COPY_OPERATIONS:
                result = function(mask.values_tensor, *args[1:], **(kwargs or {}))
                if isinstance(result, torch.Tensor) and result.dtype == torch.int32:
                    return mask if result is mask.values_tensor else PackedMask.from_values(result, mask.lengths)
            elif name == "__getitem__" and _selects_every_element(mask, args[1]):
                return mask
        raise _create_error(name)


def _create_error(operation: str) -> CallError:
    return CallError(
        'attn_implementation="pallas_aot" does not support a model that uses the attention mask itself. '
        f"The model called `{operation}` on the mask, which contains packed spans and segment ids. "
        'Use attn_implementation="sdpa" or "eager".'
    )


def _reject_operator(name: str) -> None:
    """Make the binary operator method `name` of `PackedMask` raise CallError."""

    def raise_error(mask: PackedMask, other: object) -> NoReturn:
        raise _create_error(name)

    setattr(PackedMask, name, raise_error)


# CallError is a TypeError, which torch's binary operators turn into NotImplemented: `mask == 0` would be False.
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _reject_operator(f"__{_name}__")
for _name in "add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift":
    _reject_operator(f"__{_name}__")
    _reject_operator(f"__r{_name}__")


def get_plain_tensor(mask: torch.Tensor) -> torch.Tensor:
    """Return the values of a `PackedMask`, or any other tensor as it is."""
    return mask.values_tensor if isinstance(mask, PackedMask) else mask


def _selects_every_element(mask: PackedMask, index: object) -> bool:
    """Return whether `index` would leave the dense mask unchanged, as `mask[:, :, :, :key_length]` does."""
    sizes = mask.values_tensor.shape[0], 1, *mask.lengths
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and parts[0] is Ellipsis:
        parts[:1] = [slice(None)] * (len(sizes) - len(parts) + 1)
    return len(parts) <= len(sizes) and all(
        isinstance(part, slice) and range(size)[part] == range(size) for part, size in zip(parts, sizes)
    )
