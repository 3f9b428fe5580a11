"""A patch that lets Transformers' dynamic cache contain fewer tokens than its sliding window.

Transformers keeps `keys[:, :, -window + 1 :]`. torch_xla 2.9 raises an error where such a slice would begin before the
tensor does, so Mistral and Gemma would fail on every short sequence, whatever computes their attention.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch


class _ClampedSlices(torch.overrides.TorchFunctionMode):
    """A function mode that clamps the negative start of a slice to the beginning of the tensor."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[torch.Tensor] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is torch.Tensor.__getitem__:
            tensor, index = args
            if isinstance(index, tuple) and all(isinstance(item, slice) for item in index):
                return function(tensor, tuple(map(_clamp_slice, index, tensor.shape)))
        return function(*args, **(kwargs or {}))


def _clamp_slice(index: slice, size: int) -> slice:
    if index.start is not None and index.start < -size:
        return slice(0, index.stop, index.step)
    return index


@functools.cache
def patch_sliding_window_cache() -> None:
    """Patch `DynamicSlidingWindowLayer.update` to clamp its slices, as torch does on every other device."""
    from transformers.cache_utils import DynamicSlidingWindowLayer

    original = DynamicSlidingWindowLayer.update

    @functools.wraps(original)
    def update(*args: object, **kwargs: object) -> object:
        with _ClampedSlices():
            return original(*args, **kwargs)

    DynamicSlidingWindowLayer.update = update
