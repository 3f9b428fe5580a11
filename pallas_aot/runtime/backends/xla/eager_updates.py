"""Patches torch_xla's syncs, so that none donates the old buffer of an updated tensor that another can still read.

A sync donates each buffer that stores the id of an overwritten tensor. That is safe for clones and pending operations
that the same sync computes. It is not safe for a tensor that already holds the buffer's handle, as after `copy_` and a
sync, or for a clone that was read on the host. So each update tracks its old buffer, and the next sync checks it.
"""

import functools
import threading
from collections.abc import Sequence

import torch
import torch_xla
import torch_xla.runtime

from pallas_aot.runtime.backends.xla.buffers import create_handle_owner, get_use_count, is_pending, materialize

_C = torch_xla._XLAC
# An unshared buffer has two references: its entry in `old_buffers`, and the IR node that pending operations read.
_UNSHARED_USE_COUNT = 2


class _ThreadState(threading.local):
    """The tracked buffers of one thread. `torch_xla.launch` may run a thread for each device."""

    def __init__(self) -> None:
        # Each of these tensors holds only the handle of a buffer that the next sync may donate.
        self.old_buffers: list[torch.Tensor] = []


_state = _ThreadState()


def track_old_buffer(tensor: torch.Tensor) -> None:
    """Record the buffer of `tensor`, which the caller is about to overwrite."""
    _patch_syncs()
    # Drop the buffers that nothing else refers to, so that a program that never syncs does not accumulate them.
    _state.old_buffers = [owner for owner in _state.old_buffers if get_use_count(owner) > 1]
    if is_pending([tensor]):
        return
    if not torch_xla.runtime.is_spmd():
        stored_ids, owners = _C._get_tensors_xla_device_data_node([tensor])
        # A clone's buffer stores the source tensor's id, so it is not donated and needs no tracking.
        if stored_ids == [_C._xla_get_tensor_id(tensor)]:
            _state.old_buffers += owners
    elif "XLAData: None" not in _C._get_xla_tensor_debug_info(tensor):
        # Getting a sharded buffer's handle overwrites the tensor id in the buffer. Donation needs that id to be the id
        # of `tensor`, so replace `tensor` with the newest owner of the handle.
        _state.old_buffers.append(create_handle_owner(tensor))
        _C._replace_xla_tensor(tensor, create_handle_owner(tensor))


def _protect_shared_buffers() -> None:
    """Prevent the donation of each shared buffer in `old_buffers` by changing its tensor id, and clear the list."""
    old_buffers = _state.old_buffers
    _state.old_buffers = []
    for owner in old_buffers:
        if get_use_count(owner) > _UNSHARED_USE_COUNT:
            materialize([owner])  # Wait for earlier graph launches, which may still hold a reference to the buffer.
        if get_use_count(owner) > _UNSHARED_USE_COUNT:
            # Reading `owner` stores its tensor id in the buffer, so the next sync does not donate the buffer.
            torch.alias_copy(owner)


@functools.cache
def _patch_syncs() -> None:
    """Wrap torch_xla's two sync bindings, so that each protects the tracked buffers before it donates."""
    sync_all = _C._xla_step_marker
    sync_some = _C._xla_sync_multi

    def sync_all_tensors(*args: object, **kwargs: object) -> None:
        _protect_shared_buffers()
        sync_all(*args, **kwargs)

    def sync_some_tensors(tensors: Sequence[torch.Tensor], *args: object, **kwargs: object) -> None:
        # A compiled graph and `xm.save` sync only their own inputs. Such a partial sync would donate a
        # buffer that other pending operations still read, so sync everything first.
        if _state.old_buffers and is_pending(tensors):
            torch_xla.sync(reset_scope=False)
        sync_some(tensors, *args, **kwargs)

    _C._xla_step_marker = sync_all_tensors
    _C._xla_sync_multi = sync_some_tensors
