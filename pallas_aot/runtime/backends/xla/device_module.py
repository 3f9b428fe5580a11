"""`torch.xla`: the device module that `torch.utils.checkpoint` looks up by device type, and that torch_xla omits.

With it, a checkpoint saves and restores the device's random state, so that dropout has the same mask when recomputed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch_xla
from torch_xla import device_count as device_count
from torch_xla.core import xla_model

_initialized = True  # `torch.utils.checkpoint` preserves the random state only if this is true.


def is_available() -> bool:
    """Return True, because torch_xla always has at least a CPU device."""
    return True


def is_initialized() -> bool:
    """Return whether torch_xla has initialized its runtime."""
    return torch_xla._XLAC._xla_runtime_is_initialized()


def current_device() -> int:
    """Return the index of the current xla device."""
    return torch_xla.device().index


@contextlib.contextmanager
def device(index: int) -> Iterator[None]:
    """Make the device with this index the current one."""
    previous_device = torch_xla._XLAC._xla_set_default_device(f"xla:{index}")
    try:
        yield
    finally:
        torch_xla._XLAC._xla_set_default_device(previous_device)


def get_rng_state(device: int | None = None) -> int:
    """Return the running seed of the device with this index, by default of the current one."""
    return xla_model.get_rng_state(_format_device(device))


def set_rng_state(new_state: int, device: int | None = None) -> None:
    """Set the running seed of the device with this index, by default of the current one."""
    xla_model.set_rng_state(new_state, _format_device(device))


def _format_device(index: int | None) -> str | None:
    return None if index is None else f"xla:{index}"
