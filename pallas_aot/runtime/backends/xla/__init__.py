"""The `Backend` implementation for torch_xla."""

from __future__ import annotations

import functools
import operator
import os
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.errors import DeviceError
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.registry.stores import Store
from pallas_aot.runtime.host import Host, detect_pci_chip, get_chip_name, get_installed_libtpu_version
from pallas_aot.runtime.torch_ops.internals import is_fake_tensor, is_transformed, register_device_module

# PJRT_DEVICE is read before torch_xla is imported, because the import sets it to a fallback device.
_IS_DEVICE_CHOSEN = bool(os.environ.get("PJRT_DEVICE"))

import torch_xla  # noqa: E402
import torch_xla.runtime  # noqa: E402
from torch_xla.core import xla_builder, xla_model  # noqa: E402
from torch_xla.experimental import scan  # noqa: E402

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import LoadedModule, Mesh

T = TypeVar("T")
DEVICE = "xla"
HAS_PHYSICAL_DTYPES = True
COMPILES_EACH_SIZE = True
HAS_CPU_DEVICE = True
_C = torch_xla._XLAC
_DEVICE_MODULE_LOCK = threading.Lock()  # `torch_xla.launch` can call `load` in several threads at once.
_TILED_SHARDING_PREFIX = "{devices=["  # The start of a tiled, as opposed to replicated, sharding in HLO text.
_DOWNCAST_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_USE_FP16", "XLA_DOWNCAST_FP16")
_XLA_DTYPE_NAMES = {getattr(torch, dtype.library_name): dtype.xla_name for dtype in DTYPES.values()}

# torch_xla's `call_jax` uses this binding. Unlike `_xla_tpu_custom_call`, it preserves input-output aliases.
_call_user_computation = _C._xla_user_computation
get_module_blob = operator.attrgetter("hlo")


def _get_physical_dtype_checked(tensor: torch.Tensor) -> str:
    """Return the XLA element type. Check the device first, because torch_xla 2.8 crashes on a non-XLA tensor."""
    if not tensor.is_xla:
        raise RuntimeError(f"The tensor is on {tensor.device}, expected the xla device.")
    return _C._get_xla_tensor_shape_type(tensor)


get_physical_dtype = (
    _get_physical_dtype_checked if torch_xla.__version__.startswith("2.8.") else _C._get_xla_tensor_shape_type
)


def detect_host() -> Host:
    """Describe the PJRT device type and, on a TPU, its generation and libtpu version."""
    host = Host("torch_xla", _get_device_type(), _IS_DEVICE_CHOSEN)
    if not host.is_tpu:
        return host
    # Query the PCI bus first, because opening the device at load would break a later `torch_xla.launch`. The virtual
    # device of SPMD mode has no device kind.
    chip = detect_pci_chip() or (None if is_spmd() else get_chip_name(xla_model.xla_device_kind()))
    return host._replace(chip=chip, libtpu=get_installed_libtpu_version())


def _get_device_type() -> str:
    return torch_xla.runtime.device_type() or "none"


def prepare_runtime() -> None:
    """Reject downcasting environment variables, register `torch.xla`, and give `scan` a `shard_as` without JAX."""
    _check_downcast_variables()
    with _DEVICE_MODULE_LOCK:
        if not hasattr(torch, DEVICE):
            from pallas_aot.runtime.backends.xla import device_module

            register_device_module(DEVICE, device_module)
    # Patch `scan.shard_as` even outside SPMD mode, which may be enabled after `pallas_aot.load`.
    if hasattr(scan, "shard_as"):
        scan.shard_as = _shard_as


def _check_downcast_variables() -> None:
    for name in _DOWNCAST_VARIABLES:
        if os.environ.get(name, "").lower() not in ("", "0", "false"):
            raise DeviceError(
                f"{name}={os.environ[name]} makes torch_xla store tensors in another type than their dtype, "
                f"so a kernel would misread them. Unset {name}, "
                "and cast the model with `.to(torch.bfloat16)`."
            )


def _shard_as(a: T, b: T) -> tuple[T, T]:
    """Call the JAX-free `shard_as`. This replaces torch_xla's function, so it has the same parameter names."""
    # The `shard_as` module is imported lazily, because few programs need it.
    from pallas_aot.runtime.backends.xla.shard_as import shard_as

    return shard_as(a, b, _load_shard_group_module, cast_to_logical_dtype)


@functools.cache
def _load_shard_group_module(hlo: bytes) -> LoadedModule:
    return _load_hlo("pallas_aot::shard_as", hlo)


def load_module(
    name: str, store: Store, program: Program, output_specs: Sequence[TensorSpec], donated_indices: Sequence[int]
) -> LoadedModule:
    """Load the program's HLO module, and return a function that calls it.

    `donated_indices` is ignored: torch_xla donates only the inputs of a complete graph, as `overwrite_tensor` arranges.
    """
    _check_downcast_variables()
    module = _load_hlo(name, store.read_blob(program.hlo))
    if program.has_side_effects:
        module = functools.partial(_call_with_side_effects, module)
    if not any(spec.dtype in ("u16", "u32") for spec in output_specs):
        return module
    # torch_xla reports a signed dtype for the u16 and u32 results of a computation.
    dtypes = [getattr(torch, DTYPES[spec.dtype].library_name) for spec in output_specs]
    return lambda tensors: [tensor.to(dtype) for tensor, dtype in zip(module(tensors), dtypes)]


def _call_with_side_effects(module: LoadedModule, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Call `module`, replicated in SPMD mode. The mode is checked per call, since it may be enabled after the load."""
    if not is_spmd():
        return module(tensors)
    from pallas_aot.runtime.backends.xla.side_effects import call_replicated

    return call_replicated(module, tensors)


def _load_hlo(name: str, hlo: bytes) -> LoadedModule:
    computation = _C._xla_op_computation_from_module_proto(name.rpartition("::")[2], hlo)
    # If the kernel has no tensor inputs, the module takes one unused scalar, from which torch_xla gets the device.
    return lambda tensors: _call_user_computation(
        name, tensors or [torch.zeros((), dtype=torch.int32, device=DEVICE)], computation
    )


def check_inputs(name: str, program: Program, tensors: Sequence[torch.Tensor]) -> None:
    """Do nothing, because XLA validates the inputs of a computation itself."""


def overwrite_tensor(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Copy `value` into `tensor`. The next sync donates the old buffer, unless another tensor shares it."""
    from pallas_aot.runtime.backends.xla.eager_updates import track_old_buffer

    is_lazy_tensor = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_xla and not is_transformed()
    if is_lazy_tensor and not is_fake_tensor(tensor):
        track_old_buffer(tensor)
    return tensor.copy_(value)


def cast_to_logical_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Cast `tensor` to its dtype if XLA stores it in another element type.

    torch_xla promotes values by XLA's rules but reports dtypes by torch's, so for an int32 `x`, `x + x.sum()` is an
    int32 tensor stored as s64. `Tensor.to` reads only the reported dtype, so it cannot convert such a tensor.
    """
    physical_dtype = get_physical_dtype(tensor)
    logical_dtype = _XLA_DTYPE_NAMES.get(tensor.dtype, physical_dtype)
    if physical_dtype == logical_dtype:
        return tensor
    computation = _build_cast_computation(physical_dtype, logical_dtype, tuple(tensor.shape))
    (result,) = _call_user_computation("pallas_aot::cast_to_logical_dtype", [tensor], computation)
    return result.to(tensor.dtype)  # torch_xla reports the dtype int32 for a u32 result.


@functools.cache
def _build_cast_computation(
    physical_dtype: str, logical_dtype: str, sizes: tuple[int, ...]
) -> torch_xla._XLAC.XlaComputation:
    return xla_builder.create_computation(
        "cast_to_logical_dtype", lambda x: x.cast(logical_dtype), [xla_builder.mkshape(physical_dtype, sizes)]
    )


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Compute `tensors`, but no other pending tensors, and copy them to the CPU."""
    return _C._xla_get_cpu_tensors(list(tensors))


def launch_computation(tensors: Sequence[torch.Tensor], *, wait: bool) -> None:
    """Start computing `tensors`. With `wait`, block until the device has finished all its work."""
    _C._xla_sync_multi(list(tensors), devices=[], wait=wait)
    if wait:
        xla_model.wait_device_ops()


def prepare_operators(namespace: str) -> None:
    """Patch torch_xla's Dynamo bridge for graphs that call an operator in `namespace`."""
    from pallas_aot.runtime.backends.xla.bridge import patch_dynamo_bridge

    patch_dynamo_bridge(namespace)


def get_device_count() -> int:
    """Return the number of devices across all processes."""
    return torch_xla.runtime.global_runtime_device_count()


def is_spmd() -> bool:
    """Return whether torch_xla is in SPMD mode."""
    return torch_xla.runtime.is_spmd()


def is_any_sharded(tensors: Sequence[torch.Tensor], *, include_pending: bool) -> bool:
    """Return whether any of `tensors` or, with `include_pending`, of their graphs' inputs has a tiled sharding."""
    if any(_TILED_SHARDING_PREFIX in _C._get_xla_sharding_spec(tensor) for tensor in tensors):
        return True
    # A pending tensor has no sharding until XLA compiles, but the HLO of its graph shows those of its sources.
    return include_pending and bool(tensors) and _TILED_SHARDING_PREFIX in _C._get_xla_tensors_hlo(list(tensors))


def get_global_mesh() -> Hashable | None:
    """Return the mesh that `set_global_mesh` set, or None outside SPMD mode."""
    if not is_spmd():
        return None
    from torch_xla.distributed.spmd import get_global_mesh as get_spmd_mesh

    return get_spmd_mesh()


def wrap_mesh(mesh: object) -> Mesh:
    """Wrap a `torch_xla.distributed.spmd.Mesh`. Raise ShardingError for any other object, or outside SPMD mode."""
    from pallas_aot.runtime.backends.xla.meshes import XlaMesh

    return XlaMesh(mesh)


def serialize_mesh(mesh: Any) -> dict[str, object]:
    """Return the device ids, shape and axis names of a `torch_xla.distributed.spmd.Mesh`."""
    return {"device_ids": mesh.device_ids.tolist(), "shape": mesh.mesh_shape, "axis_names": mesh.axis_names}


def deserialize_mesh(state: Mapping[str, Any]) -> Hashable:
    """Recreate the mesh that `serialize_mesh` returned `state` for."""
    import numpy as np
    from torch_xla.distributed import spmd

    # Skip `Mesh.__init__`, which opens the device and would reject a mesh pickled on a host with another device count.
    mesh = spmd.Mesh.__new__(spmd.Mesh)
    mesh.device_ids = np.array(state["device_ids"])
    mesh.mesh_shape = state["shape"]
    mesh.axis_names = state["axis_names"]
    return mesh
