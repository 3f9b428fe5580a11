"""The keys and launchers of the call cache.

A launcher runs an eager call whose arguments have been bound. Later calls with an equal key reuse it, and skip binding.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from pallas_aot.payloads.artifacts import Gradient, ProgramKind, ResultTree, ReturnValue, unflatten_result
from pallas_aot.runtime.dispatch.binding import BoundCall, get_mesh_axes, get_signature_sizes
from pallas_aot.runtime.dispatch.executable import CompositeExecutable, Executable
from pallas_aot.runtime.torch_ops.internals import is_traced

if TYPE_CHECKING:
    from pallas_aot.payloads.signatures import Signature
    from pallas_aot.runtime.dispatch.executable import ExecutableResolver, FlatFunction, Runnable

# A launcher takes the tensors in the order in which the caller passed them.
Launcher: TypeAlias = "Callable[[list[torch.Tensor]], ReturnValue[torch.Tensor]]"

_Tensor = torch.Tensor
_Parameter = torch.nn.Parameter
_SCALAR_TYPES = frozenset({bool, int, str, type(None), torch.dtype})
# A cache key has this marker in place of an argument that it cannot represent. Such a call is never cached.
_UNCACHEABLE = object()


def extend_cache_key(
    values: Iterable[Any],  # The items are `Any` because mypy cannot follow the fast dispatch on exact types.
    key: list[Hashable],
    tensors: list[torch.Tensor],
    get_physical_dtype: Callable[[torch.Tensor], Hashable],
) -> None:
    """Append to `key` everything that binding `values` depends on, and collect their tensors. This is the hot path."""
    for value in values:
        value_type: type = type(value)
        if value_type is _Tensor or value_type is _Parameter:
            key += value.shape, value.dtype, get_physical_dtype(value), value.requires_grad
            tensors.append(value)
        elif value_type in _SCALAR_TYPES:
            key += value_type, value
        elif isinstance(value, float):
            key += float, value or repr(value)  # `==` does not distinguish 0.0 from -0.0.
        elif isinstance(value, tuple | list):
            key += list, len(value)
            extend_cache_key(value, key, tensors, get_physical_dtype)
        elif value_type is dict:
            key += dict, tuple(value)
            extend_cache_key(value.values(), key, tensors, get_physical_dtype)
        else:
            mesh_axes = get_mesh_axes(value)
            key.append(tuple(mesh_axes.items()) if mesh_axes else _UNCACHEABLE)


def is_cacheable(key: Iterable[Hashable]) -> bool:
    """Return whether `key` identifies its call exactly, so that a launcher may be cached under it."""
    return not any(part is _UNCACHEABLE or part != part for part in key)  # A key with NaN would never match again.


def can_bypass_dispatcher(call: BoundCall, device: str) -> bool:
    """Return whether all tensors are plain tensors on `device`. Subclasses and meta tensors need the dispatcher."""
    return all(type(tensor) in (_Tensor, _Parameter) and tensor.device.type == device for tensor in call.tensors)


def create_launcher(function: FlatFunction, caller_indices: Sequence[int], result: ResultTree) -> Launcher:
    """Return a launcher that reorders its tensors for `function`, and returns the outputs in the structure `result`."""
    if list(caller_indices) != sorted(caller_indices):
        return lambda tensors: unflatten_result(result, function([tensors[index] for index in caller_indices]))
    if result == 0:  # The kernel returns one bare tensor.
        return lambda tensors: function(tensors)[0]
    return lambda tensors: unflatten_result(result, function(tensors))


def create_eager_function(
    resolver: ExecutableResolver, signature: Signature, executable: Runnable, example_inputs: Sequence[torch.Tensor]
) -> FlatFunction:
    """Return a function that runs `executable` outside torch's dispatcher.

    The function is specialized to the physical dtypes and `requires_grad` of `example_inputs`, and to the grad mode.
    """
    if isinstance(executable, CompositeExecutable):
        return executable.apply
    eager_executable = _EagerExecutable(resolver, signature, executable, example_inputs)
    if any(tensor.requires_grad for tensor in example_inputs):
        # The import is lazy because inference does not need autograd.
        from pallas_aot.runtime.torch_ops.autograd import DirectCallFunction, needs_gradient

        if needs_gradient(resolver, signature, executable, example_inputs):
            apply = DirectCallFunction.apply
            return lambda tensors: apply(eager_executable, *tensors)
    if eager_executable.is_passthrough and isinstance(executable, Executable):
        return executable.load_module("call")
    return functools.partial(eager_executable.run_program, "call")


class _EagerExecutable:
    """An executable as a launcher runs it, outside torch's dispatcher.

    The cache key has validated the inputs, but not the cotangents.
    """

    def __init__(
        self,
        resolver: ExecutableResolver,
        signature: Signature,
        executable: Runnable,
        example_inputs: Sequence[torch.Tensor],
    ) -> None:
        self.outputs = executable.outputs
        self.result = executable.result
        self._resolver = resolver
        self._signature = signature
        self._executable = executable
        self._cast_to_logical_dtype = resolver.backend.cast_to_logical_dtype
        self._needs_cast = any(self._cast_to_logical_dtype(tensor) is not tensor for tensor in example_inputs)
        self._may_gather = isinstance(executable, Executable) and resolver.backend.is_spmd()
        self.is_passthrough = not self._needs_cast and not self._may_gather

    @property
    def gradient(self) -> Gradient | None:
        """The gradient metadata of the wrapped executable."""
        return self._executable.gradient

    def ensure_built(self, kind: ProgramKind) -> None:
        """Build the program `kind` of the wrapped executable if necessary."""
        self._executable.ensure_built(kind)

    def run_program(self, kind: ProgramKind, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the program `kind`, after casting any tensor whose physical dtype differs from its logical dtype."""
        if kind == "backward":
            return self._run_backward(tensors)
        if self._may_gather:
            from pallas_aot.runtime.dispatch.spmd_warning import warn_if_gathered

            warn_if_gathered(self._resolver, self._executable, tensors)
        if self._needs_cast:
            tensors = [*map(self._cast_to_logical_dtype, tensors)]
        return self._executable.run_program(kind, tensors)

    def _run_backward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the backward program, which may be traced though the forward was not, as in `vmap` of `autograd.grad`."""
        if not is_traced():
            return self._executable.run_program("backward", [*map(self._cast_to_logical_dtype, tensors)])
        from pallas_aot.runtime.torch_ops.operators import check_make_fx_inputs, get_operator_group

        check_make_fx_inputs(self._resolver.name, tensors)
        sizes = get_signature_sizes(self._signature)
        return get_operator_group(self._resolver, self._signature).operators["backward"](list(tensors), sizes)
