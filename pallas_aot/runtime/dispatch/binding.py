"""The binding of a call's arguments, including meshes, to a signature."""

from __future__ import annotations

import inspect
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, SupportsInt, TypeAlias

import torch

from pallas_aot.payloads.dtypes import DTYPES, parse_dtype
from pallas_aot.payloads.errors import CallError, DeviceError, ShardingError
from pallas_aot.payloads.formatting import pluralize, quote_name
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.signatures import Nested, Signature, StaticValue, TensorSpec, iter_leaves, map_leaves
from pallas_aot.runtime.torch_ops.internals import get_symbolic_size_hint

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import Backend

AxisNames = Sequence[str] | None


class DeviceIdArray(Protocol):
    """The device ids of a mesh, as a NumPy array or a tensor."""

    def flatten(self) -> Sequence[SupportsInt]: ...


def check_mesh(axis_names: AxisNames, devices: DeviceIdArray) -> None:
    """Raise ShardingError unless the mesh has axis names, and its device ids are in the order 0, 1, 2 and so on."""
    if not axis_names:
        raise ShardingError("The mesh argument has no axis names. Create it with those that the manifest declares.")
    device_ids = list(map(int, devices.flatten()))
    if len(device_ids) > 1 and device_ids != list(range(len(device_ids))):
        raise ShardingError(
            f"The mesh argument has the device ids {device_ids}, but the kernel is built for devices in the order "
            "0, 1, 2 and so on. Create the mesh with `numpy.arange(n)` as its device ids."
        )


def get_mesh_axes(
    value: object, validate_mesh: Callable[[AxisNames, DeviceIdArray], None] = check_mesh
) -> dict[str, int] | None:
    """Return the axis sizes by name if `value` is a torch_xla `Mesh` or a `DeviceMesh`, and otherwise None.

    A mesh is recognized by its attributes, so that neither class has to be imported.
    """
    if hasattr(value, "mesh_shape") and hasattr(value, "axis_names") and hasattr(value, "device_ids"):
        validate_mesh(value.axis_names, value.device_ids)
        return {name: int(size) for name, size in zip(value.axis_names, value.mesh_shape)}
    if hasattr(value, "mesh_dim_names") and hasattr(value, "shape") and hasattr(value, "mesh"):
        validate_mesh(value.mesh_dim_names, value.mesh)
        return {name: int(size) for name, size in zip(value.mesh_dim_names, value.shape)}
    return None


def get_mesh_mismatch_reason(device_count: int, backend: Backend) -> str | None:
    """Return why this process cannot run a program for a mesh of `device_count` devices, or None if it can."""
    reason = f"the kernel is built for a mesh of {pluralize(device_count, 'device')}"
    if device_count > 1 and not backend.is_spmd():
        return f"{reason}, which requires torch_xla's SPMD mode (`runtime.use_spmd()`)"
    if device_count == backend.get_device_count():
        return None
    if device_count == 1:
        reason += " and addresses that device by its id"
    return f"{reason}, but the device count is {backend.get_device_count()}"


Argument: TypeAlias = (
    "torch.Tensor | bool | int | float | str | torch.dtype | Sequence[Argument] | Mapping[str, Argument] | None"
)
# A call argument in which each tensor has been replaced with a `_TensorSlot`.
_MarkedArgument: TypeAlias = (
    "_TensorSlot | _MeshLiteral | Argument | list[_MarkedArgument] | dict[str, _MarkedArgument]"
)
Size: TypeAlias = "int | torch.SymInt"

TORCH_DTYPES = {name: getattr(torch, dtype.library_name) for name, dtype in DTYPES.items()}
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


class BoundCall(NamedTuple):
    """A call's signature and tensors, after its arguments have been bound to the kernel's parameters."""

    signature: Signature
    tensors: list[torch.Tensor]  # The tensors, in the signature's order.
    caller_indices: list[int]  # The index of each tensor in the order in which the caller passed them.


class _TensorSlot:
    """A tensor argument, with its index in the order in which the caller passed the tensors."""

    def __init__(self, caller_index: int, tensor: torch.Tensor) -> None:
        self.caller_index = caller_index
        self.tensor = tensor


class _MeshLiteral:
    """A mesh that the caller passed in the manifest's notation, as in `{"mesh": {"x": 2}}`."""

    def __init__(self, axes: Mapping[str, Argument]) -> None:
        self.axes = axes


def _are_axis_sizes(axes: Mapping[str, Argument]) -> bool:
    return bool(axes) and all(isinstance(size, int | torch.SymInt) for size in axes.values())


def bind_arguments(
    kernel_name: str, parameters: ParameterList, args: Sequence[Argument], kwargs: Mapping[str, Argument]
) -> BoundCall:
    """Bind `args` and `kwargs` to `parameters`, and separate tensors from static values.

    Raises:
        CallError: The arguments do not match the parameters, or one has an unsupported type.
    """
    counter = itertools.count()

    def mark_tensors(value: Argument) -> _MarkedArgument:
        """Replace each tensor with a slot, in the order in which `call_cache.extend_cache_key` collects them."""
        if isinstance(value, torch.Tensor):
            return _TensorSlot(next(counter), value)
        if isinstance(value, list | tuple):
            return [mark_tensors(item) for item in value]
        if isinstance(value, Mapping):
            if list(value) == ["mesh"] and isinstance(axes := value["mesh"], Mapping) and _are_axis_sizes(axes):
                return _MeshLiteral(axes)
            items = {key: mark_tensors(item) for key, item in value.items()}
            if not all(isinstance(key, str) for key in items):
                raise TypeError("the keys of a dict must be strings")
            return dict(sorted(items.items()))
        return value

    try:
        bound_arguments = parameters.bind_arguments(
            [mark_tensors(value) for value in args], {name: mark_tensors(value) for name, value in kwargs.items()}
        )
    except TypeError as error:
        raise CallError(f"{quote_name(kernel_name)}({', '.join(parameters.names)}): {error}.") from None
    signature = Signature({}, {})
    slots = []
    for name, value in bound_arguments.items():
        try:
            if _has_tensor_or_dict(value):
                signature.args[name] = _to_tensor_specs(value)
                slots += [slot for _, slot in iter_leaves(value) if isinstance(slot, _TensorSlot)]
            else:
                signature.static[name] = _to_static_value(value)
        except ValueError as error:
            raise CallError(
                f"{quote_name(kernel_name)} got an unsupported value for {quote_name(name)}: {error}"
            ) from None
    return BoundCall(
        parameters.canonicalize_signature(signature),
        [slot.tensor for slot in slots],
        [slot.caller_index for slot in slots],
    )


def get_tensor_spec(tensor: torch.Tensor) -> TensorSpec:
    """Return the dtype and shape of `tensor`. A symbolic size gives its current value, and installs no guard."""
    dtype = _DTYPE_NAMES.get(tensor.dtype) or parse_dtype(str(tensor.dtype)).name
    return TensorSpec(dtype, tuple(map(get_size_hint, tensor.shape)))


def get_signature_sizes(signature: Signature) -> list[int]:
    """Return the size of every dimension of every tensor of `signature`, as one flat list."""
    return [size for spec in signature.get_tensor_specs().values() for size in spec.shape]


def get_size_hint(size: Size) -> int:
    """Return the current value of `size` without installing a guard. Raise ValueError if it is data-dependent."""
    if not isinstance(size, torch.SymInt):
        return size
    hint = get_symbolic_size_hint(size)
    if hint is None:
        raise ValueError("a dimension depends on tensor values, so no signature can declare it. Use a static size.")
    return int(hint)


def check_tensor_devices(kernel_name: str, signature: Signature, tensors: Sequence[torch.Tensor], device: str) -> None:
    """Raise DeviceError unless all tensors are on `device`, or all are meta tensors."""
    misplaced_tensors = [
        (path, tensor) for path, tensor in zip(signature.get_tensor_specs(), tensors) if tensor.device.type != device
    ]
    if misplaced_tensors and not all(tensor.is_meta for tensor in tensors):
        path, tensor = misplaced_tensors[0]
        raise DeviceError(
            f"{quote_name(kernel_name)} needs its tensors on the {device} device, but {path} is on {tensor.device}. "
            f'Use `.to("{device}")`.'
        )


def create_python_signature(parameters: ParameterList) -> inspect.Signature:
    """Return the JAX function's Python signature, with each default in the form that a torch caller would pass."""

    def to_argument(default: StaticValue) -> Argument:
        if isinstance(default, list):
            return tuple(map(to_argument, default))
        return TORCH_DTYPES[default["dtype"]] if isinstance(default, dict) else default

    python_parameters = parameters.python_signature.parameters.values()
    return inspect.Signature(
        [parameter.replace(default=to_argument(parameter.default)) for parameter in python_parameters]
    )


def _has_tensor_or_dict(value: _MarkedArgument) -> bool:
    return any(map(_has_tensor_or_dict, value)) if isinstance(value, list) else isinstance(value, _TensorSlot | dict)


def _to_tensor_specs(value: _MarkedArgument) -> Nested[str]:
    def format_spec(slot: _MarkedArgument) -> str:
        if not isinstance(slot, _TensorSlot):
            raise ValueError(
                f"a dict, or a list with tensors, may contain only tensors and None, but has {type(slot).__name__}. "
                "Pass that value as a separate argument."
            )
        return str(get_tensor_spec(slot.tensor))

    return map_leaves(value, format_spec)


def _to_static_value(value: _MarkedArgument) -> StaticValue:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, list):
        return [_to_static_value(item) for item in value]
    if isinstance(value, torch.dtype):
        return {"dtype": parse_dtype(str(value)).name}
    if isinstance(value, str):
        return str.__str__(value)
    # NumPy's boolean type is recognized by name, to avoid importing NumPy.
    if isinstance(value, torch.SymBool) or type(value).__name__ in ("bool", "bool_"):
        return bool(value)
    if isinstance(value, numbers.Integral | torch.SymInt):
        return int(value)
    if isinstance(value, numbers.Real | torch.SymFloat):
        return float(value)
    axes = value.axes if isinstance(value, _MeshLiteral) else get_mesh_axes(value)
    if axes:
        return {"mesh": {name: _to_static_value(size) for name, size in axes.items()}}
    raise ValueError(
        f"the type {type(value).__name__} is neither a tensor nor a static value (a number, string, dtype, mesh, "
        "None or list of those). Create such objects inside a Python wrapper of the JAX function."
    )
