"""The interface between the runtime and a framework. Binding, autograd, operators and sharding are built on it.

A backend is a module that implements `Backend`. This module has only types, and `pallas_aot.load` does not import it.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Literal, Protocol

import torch

from pallas_aot.payloads.artifacts import Program
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.registry.stores import Store
from pallas_aot.runtime.host import Host

# A program that is ready to call. It does not validate its inputs, which must have the program's shapes and must have
# passed through `cast_to_logical_dtype`.
LoadedModule = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
ShardingSpec = tuple[tuple[int, ...], ...]  # For each tensor dimension, the indices of the mesh axes that shard it.
TensorFunction = Callable[[torch.Tensor], torch.Tensor]


class _MeshProperties(Protocol):
    names: Sequence[str | int]
    sizes: Sequence[int]
    identity: str  # A string that is the same for equal meshes in every process.


class LocalMesh(_MeshProperties, Protocol):
    """A mesh in which each process has one shard of a DTensor. torch can differentiate and trace the conversions."""

    has_dtensors: Literal[True]

    def shard_map(
        self,
        function: LoadedModule,
        input_specs: Sequence[ShardingSpec],
        output_specs: Sequence[ShardingSpec],
        split_axes: Collection[int],
    ) -> LoadedModule:
        """Convert `function`, which maps shards to shards, to a function of global tensors.

        `split_axes` has the indices of the mesh axes along which the shards differ.
        """


class SpmdMesh(_MeshProperties, Protocol):
    """A mesh in which one graph describes all shards. Autograd cannot differentiate conversions to and from shards."""

    has_dtensors: Literal[False]

    def make_to_shard(self, spec: ShardingSpec) -> TensorFunction:
        """Return a function that converts a global tensor to this device's shard."""

    def make_to_global(self, spec: ShardingSpec, shape: Sequence[int]) -> TensorFunction:
        """Return a function that converts this device's shard to the global tensor, whose shape is `shape`."""


Mesh = LocalMesh | SpmdMesh  # A wrapper of the framework's device mesh.


class Backend(Protocol):
    """The constants and functions that a backend module defines."""

    DEVICE: str  # The `torch.device` type of the framework's tensors.
    HAS_PHYSICAL_DTYPES: bool  # Whether a tensor may be stored on the device in another type than its dtype.
    # Whether each size of a dynamic dimension is compiled separately. Otherwise the framework pads the dimension to a
    # bound, which no payload supports.
    COMPILES_EACH_SIZE: bool
    HAS_CPU_DEVICE: bool  # Whether a process on a TPU host can select a CPU device instead.

    # Device detection

    def detect_host(self) -> Host:
        """Describe the host's device. Avoid opening the device if possible, because a launcher may fork later."""

    def prepare_runtime(self) -> None:
        """Prepare the framework at each load. Raise DeviceError for a setting that would make kernel results wrong."""

    # Loading and calling

    def get_module_blob(self, program: Program, /) -> BlobRef | None:
        """Return the blob that `load_module` reads for `program`, or None if it has none for this framework."""

    def load_module(
        self,
        name: str,
        store: Store,
        program: Program,
        output_specs: Sequence[TensorSpec],
        donated_indices: Sequence[int],
        /,
    ) -> LoadedModule:
        """Load the program's module in the framework's format. It may donate the inputs at `donated_indices`."""

    def check_inputs(self, name: str, program: Program, tensors: Sequence[torch.Tensor]) -> None:
        """Raise CallError if `tensors` do not match `program`, unless the framework checks that itself.

        This is for the backward pass, whose inputs have not been matched against a signature.
        """

    def overwrite_tensor(self, tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Write `value` into the donated `tensor`, and return `tensor`."""

    def get_physical_dtype(self, tensor: torch.Tensor, /) -> Hashable:
        """Return a cache key for the type in which `tensor` is stored on the device, which may not be its dtype.

        The key and the dtype determine what `cast_to_logical_dtype` does. For a tensor on another device, return a
        different key or raise RuntimeError.
        """

    def cast_to_logical_dtype(self, tensor: torch.Tensor) -> torch.Tensor:
        """Cast `tensor` if the framework stores it in another type than its dtype. Otherwise return it unchanged."""

    def to_host(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Compute `tensors`, but no other pending tensors, and copy them to the CPU."""

    def launch_computation(self, tensors: Sequence[torch.Tensor], *, wait: bool) -> None:
        """Start computing `tensors` on the device. With `wait`, block until that and all earlier work has finished."""

    def prepare_operators(self, namespace: str) -> None:
        """Prepare the framework's compiler for operators in `namespace`. This is called before each is defined."""

    # Sharding

    def get_device_count(self) -> int:
        """Return the number of devices across all processes of the program."""

    def is_spmd(self) -> bool:
        """Return whether a regular tensor may be sharded across devices."""

    def is_any_sharded(self, tensors: Sequence[torch.Tensor], *, include_pending: bool) -> bool:
        """Return whether any of `tensors` is sharded. `include_pending` also searches pending graphs, which is slow."""

    def get_global_mesh(self) -> Hashable | None:
        """Return the program's global mesh, or None if it has set none or the framework has no such setting."""

    def wrap_mesh(self, mesh: object) -> Mesh:
        """Wrap the framework's mesh object. Raise ShardingError if `mesh` is anything else."""

    def serialize_mesh(self, mesh: Any) -> object:
        """Return the value that represents the framework's `mesh` in the pickle of a sharded kernel."""

    def deserialize_mesh(self, state: Any) -> Hashable:
        """Recreate the mesh that `serialize_mesh` returned `state` for."""
