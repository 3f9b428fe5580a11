"""Wrappers for every private torch API that the runtime uses, so that a torch upgrade has one module to check.

`pallas_aot.load` imports this module, so a torch module that is slow to import is only accessed inside a function.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

# Tracers and transforms

is_transformed = torch._C._are_functorch_transforms_active

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_count_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = torch._C._is_tracing
_forward_ad = torch.autograd.forward_ad


def is_traced() -> bool:
    """Return whether a tracer, a `torch.func` transform, forward-mode autograd or a torch mode is active.

    A kernel call must then go through an operator, because a tracer would treat a direct call's result as a constant.
    """
    if _count_dispatch_modes() or is_transformed() or _is_jit_tracing() or _forward_ad._current_level >= 0:
        return True
    return _count_function_modes() > 0 and _has_tracing_function_mode()


def _has_tracing_function_mode() -> bool:
    """Return whether a function mode is active, ignoring that of `torch.set_default_device` to keep calls fast."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def is_make_fx_tracing_real_tensors() -> bool:
    """Return whether `make_fx` is tracing without a fake tensor mode."""
    mode_keys = torch._C._TorchDispatchModeKey
    return bool(torch._C._get_dispatch_mode(mode_keys.PROXY)) and not torch._C._get_dispatch_mode(mode_keys.FAKE)


@contextlib.contextmanager
def pause_jit_trace() -> Iterator[None]:
    """Pause `torch.jit.trace`, under which each size is a tensor instead of an int."""
    state = torch._C._get_tracing_state()
    # No trace is active. Skip `_set_tracing_state`, which fails an assertion in an operator's fake implementation.
    if state is None:
        yield
        return
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


def disable_subclass_torch_function() -> contextlib.AbstractContextManager[None]:
    """Return a context in which torch does not call the `__torch_function__` of tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


# Dynamo

# The check of `create_tensor_guard` compares the thread's dispatch keys, which reveal every tracer except forward-mode
# autograd and function modes. This expression excludes those two. It is source text so that a guard can inline it.
UNTRACED_CONDITION = "forward_ad._current_level < 0 and not (count_function_modes() and is_traced())"
UNTRACED_CONDITION_GLOBALS = {
    "forward_ad": _forward_ad,
    "count_function_modes": _count_function_modes,
    "is_traced": is_traced,
}


def create_tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a C++ check that its arguments have the class, device, dtype, shape and `requires_grad` of `tensors`.

    The check ignores strides, and fails if one tensor is passed twice.
    """
    guard = torch._C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[[None] * tensor.ndim for tensor in tensors],
    )
    return guard.check


def discard_compiled_graphs() -> None:
    """Make `torch.compile` trace every function again at its next call."""
    torch._dynamo.reset_code_caches()


# Autograd

set_forward_grad_enabled = _forward_ad._set_fwd_grad_enabled
dispatch_below_autograd = torch._C._AutoDispatchBelowAutograd
is_legacy_batched_tensor = torch._C._functorch.is_legacy_batchedtensor


def is_forward_ad_active() -> bool:
    """Return whether the caller is inside a `dual_level` of forward-mode autograd."""
    return _forward_ad._current_level >= 0


class SingleLevelFunction(torch.autograd.function._SingleLevelFunction):
    """The base class of autograd functions that run inside an operator's Autograd kernel.

    The dispatcher calls that kernel once for each `torch.func.grad` around the call, and once for ordinary autograd.
    The function therefore records itself at the current level only, as torch's built-in operators do.
    """

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @classmethod
    def apply_at_current_level(cls, *args: object) -> list[torch.Tensor]:
        """Run `forward` on `args`, and record the call only for the innermost active level of autograd."""
        with torch._functorch.utils.enable_single_level_autograd_function():
            return list(cls.apply(*args))


# Tensors

is_functional_tensor = torch._is_functional_tensor
get_storage_id = torch._C._storage_id


def is_fake_tensor(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` is a `FakeTensor`, or a wrapper of one."""
    return torch._subclasses.fake_tensor.is_fake(tensor)


def get_tensor_version(tensor: torch.Tensor) -> int:
    """Return the version counter of `tensor`, which each in-place operation increments."""
    return tensor._version


def get_symbolic_size_hint(size: torch.SymInt) -> int | None:
    """Return the current value of `size` without installing a guard, or None if the size is data-dependent."""
    return size.node.hint


def compute_global_shape_and_stride(
    shard: torch.Tensor, mesh: object, placements: Sequence[object]
) -> tuple[torch.Size, tuple[int, ...]]:
    """Return the shape and stride of the evenly split DTensor that has the local tensor `shard`."""
    from torch.distributed.tensor._utils import compute_global_tensor_info

    shape, stride = compute_global_tensor_info(shard, mesh, placements)
    return torch.Size(shape), tuple(stride)


def flatten_pytree(tree: object) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """Return the leaves of `tree`, and a function that builds the same structure from other leaves."""
    leaves, structure = torch.utils._pytree.tree_flatten(tree)
    return leaves, structure.unflatten


# Registration


def get_extension_device_type() -> str:
    """Return the name of the out-of-tree device that an extension has registered, such as "tpu"."""
    return torch._C._get_privateuse1_backend_name()


def register_device_module(device_type: str, module: ModuleType) -> None:
    """Make `module` available as `torch.<device_type>`."""
    torch._register_device_module(device_type, module)


def unregister_library(library: torch.library.Library) -> None:
    """Remove every operator implementation that was registered through `library`."""
    library._destroy()
