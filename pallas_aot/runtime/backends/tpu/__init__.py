"""The `Backend` implementation for torch_tpu. It is imported only after torch has loaded torch_tpu."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import torch
from torch_tpu._internal import execution_mode
from torch_tpu._internal.device import _device_ops_backend
from torch_tpu._internal.pallas.tpu_torch_pallas import call_custom_kernel, register_custom_kernel

from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.errors import CallError, TargetError
from pallas_aot.payloads.formatting import join_with_and
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.registry.stores import Store
from pallas_aot.runtime.backends.tpu.buffers import covers_storage, unshare_buffer
from pallas_aot.runtime.dispatch.binding import TORCH_DTYPES
from pallas_aot.runtime.host import Host, detect_pci_chip, get_chip_name, get_installed_libtpu_version
from pallas_aot.runtime.torch_ops.internals import get_storage_id

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import LoadedModule, Mesh

DEVICE = "tpu"
HAS_PHYSICAL_DTYPES = False
COMPILES_EACH_SIZE = False
HAS_CPU_DEVICE = False
get_physical_dtype = operator.attrgetter("device")
get_module_blob = operator.attrgetter("stablehlo")


def detect_host() -> Host:
    """Describe the host's TPU generation and libtpu version."""
    # Query the PCI bus first, because a process that has opened the device cannot fork.
    chip = detect_pci_chip() or get_chip_name(_device_ops_backend._get_local_device_attributes()["device_kind"])
    if chip == "cpu":  # TPU_LIBRARY_PATH names XLA's CPU plugin, as in the test harness.
        return Host("torch_tpu", "CPU", is_device_chosen=True)
    return Host("torch_tpu", "TPU", is_device_chosen=True, chip=chip, libtpu=get_installed_libtpu_version())


def prepare_runtime() -> None:
    """Mark the `torch.tpu` device module as initialized."""
    # torch_tpu omits `_initialized`. Without it, `torch.utils.checkpoint` recomputes dropout with another mask.
    torch.tpu._initialized = True


def load_module(
    name: str, store: Store, program: Program, output_specs: Sequence[TensorSpec], donated_indices: Sequence[int]
) -> LoadedModule:
    """Register the program's StableHLO module as a custom kernel, and return a function that calls it.

    torch_tpu aborts on a wrong output shape and casts a wrong dtype, so both come from `program.outputs`.
    """
    if program.stablehlo is None:
        raise TargetError(f"{store.name} has no module for torch_tpu. {detect_host().format_build_hint()}")
    kernel_name = name.rpartition("::")[2]
    # The key is a content digest, because torch_tpu keeps only the first module that is registered under a key.
    key = program.stablehlo.digest
    register_custom_kernel(kernel_name, key, serialized_mlir_module=store.read_blob(program.stablehlo))
    outputs = [torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype], device="meta") for spec in program.outputs]

    def call_module(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return call_custom_kernel(kernel_name, key, inputs=tensors or _create_dummy_inputs(), output_shapes=outputs)

    def call_with_donation(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        exclusive_indices = _prepare_donation(tensors, donated_indices)
        return call_custom_kernel(
            kernel_name, key, inputs=tensors, output_shapes=outputs, donate_argnums=exclusive_indices
        )

    return call_with_donation if donated_indices else call_module


def _create_dummy_inputs() -> list[torch.Tensor]:
    """Return the one unused scalar that a module takes if its kernel has no tensor inputs."""
    return [torch.zeros((), dtype=torch.int32, device=DEVICE)]


def _prepare_donation(tensors: Sequence[torch.Tensor], candidate_indices: Sequence[int]) -> list[int]:
    """Return the `candidate_indices` of the tensors that an eager call can donate, after unsharing their buffers."""
    if execution_mode.eager_mode == execution_mode.EagerMode._INTERNAL_COMPILE_FX_GRAPH:
        return []  # `compiled_graphs.py` donates the inputs of a compiled graph.
    storage_ids = [get_storage_id(tensor) for tensor in tensors]
    donated_indices = [
        index
        for index in candidate_indices
        if covers_storage(tensors[index]) and storage_ids.count(storage_ids[index]) == 1
    ]
    for index in donated_indices:
        unshare_buffer(tensors[index])
    return donated_indices


def check_inputs(name: str, program: Program, tensors: Sequence[torch.Tensor]) -> None:
    """Raise CallError if the dtypes or shapes of `tensors` differ from those of the program's inputs."""
    actual_types = [(tensor.dtype, tensor.shape) for tensor in tensors]
    if actual_types != [(TORCH_DTYPES[spec.dtype], spec.shape) for spec in program.inputs]:
        actual = join_with_and(f"{dtype}{list(shape)}" for dtype, shape in actual_types)
        raise CallError(
            f"The backward pass of {name} takes {join_with_and(map(str, program.inputs))}, but got {actual}. "
            "A hook or an assignment to `.data` may have changed a saved tensor: restore its shape and dtype."
        )


def cast_to_logical_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` unchanged, because torch_tpu always stores a tensor in its dtype."""
    return tensor


def overwrite_tensor(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Copy `value` into `tensor`, and return `tensor`."""
    return tensor.copy_(value)


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy `tensors` to the CPU."""
    return [tensor.cpu() for tensor in tensors]


def launch_computation(tensors: Sequence[torch.Tensor], *, wait: bool) -> None:
    """Start computing `tensors`. With `wait`, block until the device has finished."""
    from torch_tpu._internal.sync import sync

    sync.synchronize(list(tensors), wait=wait)


def prepare_operators(namespace: str) -> None:
    """Patch torch_tpu's compiler to donate the inputs that `Kernel.in_place` overwrites."""
    from pallas_aot.runtime.backends.tpu.compiled_graphs import patch_compiler

    patch_compiler()


def get_device_count() -> int:
    """Return the world size, because torch_tpu runs one process for each device."""
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def is_spmd() -> bool:
    """Return False, because torch_tpu has no SPMD mode."""
    return False


def is_any_sharded(tensors: Sequence[torch.Tensor], *, include_pending: bool) -> bool:
    """Return False, because only DTensors are sharded in torch_tpu."""
    return False


def get_global_mesh() -> None:
    """Return None, because FSDP and tensor parallelism pass a model's layers their shards as regular tensors."""


def wrap_mesh(mesh: object) -> Mesh:
    """Wrap a `torch.distributed.DeviceMesh`. Raise ShardingError for any other object."""
    from pallas_aot.runtime.backends.tpu.meshes import DTensorMesh

    return DTensorMesh(mesh)


def serialize_mesh(mesh: Hashable) -> Hashable:
    """Return `mesh` for torch to pickle. Recreating a `DeviceMesh` from its ranks would be a collective operation."""
    return mesh


def deserialize_mesh(state: Hashable) -> Hashable:
    """Return `state`, which is the `DeviceMesh` that torch has unpickled."""
    return state
