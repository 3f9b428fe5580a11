"""The detection of other tensors that refer to a tensor's device buffer, which donation would invalidate.

torch_xla implements `clone`, `copy_` and `to(copy=True)` by sharing the source's buffer, gives equal scalars one
buffer, and donates without checking for other references. It has no binding that counts them, so this module reads
the reference counts of its C++ objects. Any count but the expected one means "shared", which only costs a copy.
"""

import ctypes
from collections.abc import Sequence

import torch
import torch_xla

_C = torch_xla._XLAC
# torch_xla allocates IR nodes and buffer handles with `std::make_shared`. In libstdc++, which all of its wheels use,
# the 32-bit strong and weak reference counts directly precede such an object.
_USE_COUNT_OFFSET = -8
# An unshared buffer handle has three references: the tensor, its IR node and the result of `create_handle_owner`.
_EXCLUSIVE_HANDLE_USE_COUNT = 3


def is_buffer_exclusive(tensor: torch.Tensor) -> bool:
    """Return whether no other tensor and no pending operation refers to the buffer. Call `materialize` first."""
    if get_use_count(tensor) != 1:
        return False
    return not _has_ir_node(tensor) or get_use_count(create_handle_owner(tensor)) == _EXCLUSIVE_HANDLE_USE_COUNT


def is_pending(tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether any of `tensors` has yet to be computed."""
    return any(_C._check_tensor_need_materialization(tensors))


def materialize(tensors: Sequence[torch.Tensor]) -> None:
    """Give each tensor a buffer handle, and wait until all graph launches have released theirs.

    This does not wait for the device.
    """
    _C._xla_sync_multi(tensors, devices=[], wait=True)


def create_handle_owner(tensor: torch.Tensor) -> torch.Tensor:
    """Return a new tensor with the buffer handle of `tensor` and no IR node. The buffer gets the new tensor's id."""
    with torch.no_grad():
        owner = torch.alias_copy(tensor)
    materialize([owner])
    return owner


def _has_ir_node(tensor: torch.Tensor) -> bool:
    return "," in _C._unique_id_for_ir_and_data(tensor)


def get_use_count(tensor: torch.Tensor) -> int:
    """Return the reference count of the tensor's IR node or, if it has none, of its buffer handle."""
    # `_unique_id_for_ir_and_data` returns either "<node address>,<output index>" or "<handle address>".
    address, _, _ = _C._unique_id_for_ir_and_data(tensor).partition(",")
    return ctypes.c_int32.from_address(int(address) + _USE_COUNT_OFFSET).value
