"""The `sharded` transform, which applies a kernel to each shard of its tensors, like JAX's `shard_map`."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence, Set
from typing import TYPE_CHECKING, Any

import torch

from pallas_aot.payloads.artifacts import Gradient, ProgramKind
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import ShardingError, UndeclaredCallError
from pallas_aot.payloads.formatting import join_with_and, pluralize, quote_name
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.signatures import Signature, TensorSpec
from pallas_aot.runtime.dispatch.executable import CompositeExecutable, Executable, LocalResolver
from pallas_aot.runtime.transforms.specs import InSpecs, OutSpecs, normalize_input_specs, normalize_output_specs

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import Mesh, ShardingSpec


class MeshPartitioner:
    """A mesh, with methods that parse partition specs and convert between global and shard shapes."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self.axis_names = list(mesh.names)

    def parse_spec(self, spec: object, tensor: TensorSpec, tensor_name: str) -> ShardingSpec:
        """Validate a user's partition spec for `tensor`, and return the mesh axis indices of each dimension."""
        if not isinstance(spec, tuple | list) or len(spec) != len(tensor.shape):
            raise ShardingError(
                f"The spec of {tensor_name}: {tensor} needs one entry for each dimension, but is {spec!r}."
            )
        parsed = tuple(self._parse_spec_entry(entry, tensor_name) for entry in spec)
        if len(collect_mesh_axes(parsed)) < sum(map(len, parsed)):
            raise ShardingError(
                f"The spec of {tensor_name} uses a mesh axis twice: {spec!r}. Use each axis at most once."
            )
        if self.mesh.has_dtensors:  # The placements of a DTensor include every mesh axis, even one of size 1.
            return parsed
        # An axis of size one splits nothing.
        return tuple(tuple(axis for axis in entry if self.mesh.sizes[axis] > 1) for entry in parsed)

    def _parse_spec_entry(self, entry: str | int | Sequence[str | int] | None, tensor_name: str) -> tuple[int, ...]:
        """Return the mesh axis indices for one dimension's entry, which is None, an axis or a sequence of axes."""
        if entry is None:
            return ()
        names: Sequence[Any] = entry if isinstance(entry, tuple | list) else [entry]
        return tuple(self._get_axis_index(name, tensor_name) for name in names)

    def _get_axis_index(self, name: str | int, tensor_name: str) -> int:
        if type(name) is int and 0 <= name < len(self.axis_names):
            return name
        if name not in self.axis_names:
            raise ShardingError(
                f"The spec of {tensor_name} names the axis {name!r}, but the mesh axes are {self.axis_names}."
            )
        return self.axis_names.index(name)

    def count_shards(self, axes: Sequence[int]) -> int:
        """Return the number of shards of a dimension that is split over the mesh axes `axes`."""
        return math.prod(self.mesh.sizes[axis] for axis in axes)

    def to_global_spec(self, shard: TensorSpec, spec: ShardingSpec) -> TensorSpec:
        """Return the shape and dtype of the global tensor that has the shard `shard`."""
        return shard._replace(shape=tuple(size * self.count_shards(axes) for size, axes in zip(shard.shape, spec)))

    def to_shard_spec(self, global_spec: TensorSpec, spec: ShardingSpec, tensor_name: str) -> TensorSpec:
        """Return the shape and dtype of one shard. Raise ShardingError if a dimension does not split evenly."""
        for dimension, (size, axes) in enumerate(zip(global_spec.shape, spec)):
            if size % self.count_shards(axes):
                raise ShardingError(
                    f"Dimension {dimension} of {tensor_name}: {global_spec} "
                    f"is not divisible by its shard count {self.count_shards(axes)}. "
                    "Pad the tensor, or use `kernel.padded`."
                )
        return global_spec._replace(
            shape=tuple(size // self.count_shards(axes) for size, axes in zip(global_spec.shape, spec))
        )


def collect_mesh_axes(*specs: ShardingSpec) -> set[int]:
    """Return the indices of the mesh axes that any of `specs` uses."""
    return {axis for spec in specs for axes in spec for axis in axes}


class ShardedExecutableTable:
    """A view of an executable table through a mesh. Its signatures have global shapes."""

    is_sharded = True

    def __init__(self, table: LocalResolver, mesh: Hashable, in_specs: InSpecs, out_specs: OutSpecs) -> None:
        """`mesh` is the framework's own mesh object. Raise ShardingError if the backend does not accept it."""
        wrapped_mesh = table.backend.wrap_mesh(mesh)
        self.name = table.name
        self.backend = table.backend
        self.build_client = table.build_client
        self.device_count = math.prod(wrapped_mesh.sizes)
        identity_fields = [table.identity, wrapped_mesh.identity, repr(in_specs), repr(out_specs)]
        self.identity = BlobRef.from_content(encode_json(identity_fields)).digest
        self._table = table
        self._partitioner = MeshPartitioner(wrapped_mesh)
        self._in_specs = in_specs
        self._out_specs = out_specs
        self._executables: dict[str, SpmdExecutable | DTensorExecutable] = {}

    def get_updated_indices(self, signature: Signature) -> tuple[int, ...]:
        """Return the indices of the tensors of `signature` that are updated in place."""
        return self._table.get_updated_indices(signature)

    def _parse_input_specs(self, signature: Signature) -> list[ShardingSpec]:
        tensors = signature.get_tensor_specs()
        specs = normalize_input_specs(self._in_specs, signature)
        if len(specs) != len(tensors):
            raise ShardingError(
                f"{quote_name(self.name)} got {pluralize(len(specs), 'input spec')} for the tensors "
                f"{join_with_and(tensors)}. Pass one spec for each tensor, "
                "with None for each dimension that is replicated."
            )
        return [
            self._partitioner.parse_spec(spec, tensor, path) for spec, (path, tensor) in zip(specs, tensors.items())
        ]

    def _parse_output_specs(self, outputs: Sequence[TensorSpec]) -> list[ShardingSpec]:
        specs = normalize_output_specs(self._out_specs, outputs)
        if not isinstance(specs, tuple | list) or len(specs) != len(outputs):
            raise ShardingError(
                f"{quote_name(self.name)} has {pluralize(len(outputs), 'output')}, but `out_specs` is "
                f"{self._out_specs!r}. Pass a list with one spec for each output."
            )
        return [
            self._partitioner.parse_spec(spec, outputs[index], f"output {index}") for index, spec in enumerate(specs)
        ]

    def to_local_signature(self, signature: Signature) -> Signature:
        """Return the signature of one shard of the global `signature`."""
        specs_and_paths = zip(self._parse_input_specs(signature), signature.get_tensor_specs())
        return signature.map_tensors(lambda tensor: self._partitioner.to_shard_spec(tensor, *next(specs_and_paths)))

    def get_executable(self, signature: Signature) -> SpmdExecutable | DTensorExecutable:
        """Return the executable for the global `signature`, which runs the shard's executable on each device."""
        key = signature.key
        if key not in self._executables:
            local_signature = self.to_local_signature(signature)
            try:
                shard_executable = self._table.get_executable(local_signature)
            except UndeclaredCallError as error:
                raise UndeclaredCallError(f"The shapes below are those of one shard.\n{error}") from None
            if shard_executable.mesh_device_count:
                raise ShardingError(
                    f"{quote_name(self.name)} takes a mesh argument for its own `shard_map`, "
                    "so it does not support `sharded`. Call the unsharded kernel with the mesh and global tensors."
                )
            inputs = list(zip(signature.get_tensor_specs().values(), self._parse_input_specs(signature)))
            outputs = self._parse_output_specs(shard_executable.outputs)
            if self._partitioner.mesh.has_dtensors:
                self._executables[key] = DTensorExecutable(
                    self._table, local_signature, self._partitioner, inputs, outputs
                )
            else:
                self._executables[key] = SpmdExecutable(
                    shard_executable.copy_for_shards(), self._partitioner, inputs, outputs
                )
        return self._executables[key]

    def get_size_variants(self, signature: Signature) -> list[Signature]:
        """Return the global forms of the built signatures that differ from `signature` only in sizes."""

        def to_global_signature(shard: Signature) -> Signature:
            specs = iter(self._parse_input_specs(signature))
            return shard.map_tensors(lambda tensor: self._partitioner.to_global_spec(tensor, next(specs)))

        return [to_global_signature(shard) for shard in self._table.get_size_variants(signature)]


class _ShardBoundary:
    """The conversion of one tensor between the global graph and the manually sharded region.

    Along the mesh axes in `stacked_axes`, each shard has its own value. The global tensor stacks those values along a
    new first dimension, so that they survive outside the manually sharded region.
    """

    def __init__(
        self, partitioner: MeshPartitioner, shard: TensorSpec, spec: ShardingSpec, stacked_axes: Set[int] = frozenset()
    ) -> None:
        assert not partitioner.mesh.has_dtensors
        self.shard = shard
        self.spec = spec
        self.is_stacked = bool(stacked_axes)
        if stacked_axes:
            shard = shard._replace(shape=(1, *shard.shape))
            spec = (tuple(sorted(stacked_axes)), *spec)
        self.global_spec = partitioner.to_global_spec(shard, spec)
        self._to_shard = partitioner.mesh.make_to_shard(spec)
        self._to_global = partitioner.mesh.make_to_global(spec, self.global_spec.shape)

    def to_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        """Convert a global tensor to its shard, on entry to the manually sharded region."""
        shard = self._to_shard(tensor)
        return shard.squeeze(0) if self.is_stacked else shard

    def to_global(self, shard: torch.Tensor) -> torch.Tensor:
        """Convert a shard to the global tensor, on exit from the manually sharded region."""
        return self._to_global(shard.unsqueeze(0) if self.is_stacked else shard)


def _get_split_axes(
    partitioner: MeshPartitioner, inputs: list[tuple[TensorSpec, ShardingSpec]], outputs: list[ShardingSpec]
) -> set[int]:
    """Return the mesh axes along which shards can differ. Raise ShardingError if an output spec omits one."""
    used_axes = collect_mesh_axes(*(spec for _, spec in inputs), *outputs)
    split_axes = {axis for axis in used_axes if partitioner.mesh.sizes[axis] > 1}
    for output_index, spec in enumerate(outputs):
        if missing_axes := split_axes - collect_mesh_axes(spec):
            raise ShardingError(
                f"The spec of output {output_index} omits the mesh axis {partitioner.axis_names[min(missing_axes)]!r}. "
                "Shards can differ along that axis, so the output is not replicated. Add the axis to `out_specs`."
            )
    return split_axes


class DTensorExecutable(CompositeExecutable):
    """A sharded executable for DTensors.

    Each process calls the kernel on its local shards, and torch differentiates the surrounding operations.
    """

    def __init__(
        self,
        table: LocalResolver,
        local_signature: Signature,
        partitioner: MeshPartitioner,
        inputs: list[tuple[TensorSpec, ShardingSpec]],
        outputs: list[ShardingSpec],
    ) -> None:
        from pallas_aot.runtime.torch_ops.operators import dispatch_through_operator

        assert partitioner.mesh.has_dtensors
        self._shard_executable = table.get_executable(local_signature)
        split_axes = _get_split_axes(partitioner, inputs, outputs)
        self.result = self._shard_executable.result
        self.outputs = tuple(map(partitioner.to_global_spec, self._shard_executable.outputs, outputs))
        # The operator checks each shard's actual shape, which a DTensor's metadata does not guarantee.
        run_on_shards = functools.partial(dispatch_through_operator, table, local_signature)
        self.apply = partitioner.mesh.shard_map(run_on_shards, [spec for _, spec in inputs], outputs, split_axes)

    @property
    def gradient(self) -> Gradient | None:
        """The gradient metadata of one shard's executable."""
        return self._shard_executable.gradient

    def ensure_built(self, kind: ProgramKind) -> None:
        """Build the program `kind` of one shard's executable if necessary."""
        self._shard_executable.ensure_built(kind)

    def run_program(self, kind: ProgramKind, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Raise ShardingError, because only the unsharded kernel has programs and operators."""
        raise ShardingError(
            "A kernel that is sharded over a DeviceMesh has no operator. "
            "Use the operator of the unsharded kernel, and pass it local shards."
        )


class SpmdExecutable:
    """A sharded executable for torch_xla's SPMD mode. Each program has its own manually sharded region."""

    def __init__(
        self,
        shard_executable: Executable,
        partitioner: MeshPartitioner,
        inputs: list[tuple[TensorSpec, ShardingSpec]],
        outputs: list[ShardingSpec],
    ) -> None:
        self._shard_executable = shard_executable
        self._partitioner = partitioner
        self._split_axes = _get_split_axes(partitioner, inputs, outputs)
        input_boundaries = [
            _ShardBoundary(partitioner, partitioner.to_shard_spec(tensor, spec, "an input"), spec)
            for tensor, spec in inputs
        ]
        output_boundaries = [
            _ShardBoundary(partitioner, shard, spec) for shard, spec in zip(shard_executable.outputs, outputs)
        ]
        self._boundaries = {"call": (input_boundaries, output_boundaries)}
        self.outputs = tuple(boundary.global_spec for boundary in output_boundaries)
        self.result = shard_executable.result
        self.gradient: Gradient | None = None
        if shard_executable.gradient:
            self._shard_gradient(shard_executable.gradient)

    def ensure_built(self, kind: ProgramKind) -> None:
        """Build the program `kind` of one shard's executable if necessary, and shard any gradient that this adds."""
        self._shard_executable.ensure_built(kind)
        if self._shard_executable.gradient and not self.gradient:
            self._shard_gradient(self._shard_executable.gradient)

    def _shard_gradient(self, gradient: Gradient) -> None:
        """Create the boundaries of the forward and backward programs, and the global gradient metadata."""
        inputs, outputs = self._boundaries["call"]
        saved = [
            _ShardBoundary(self._partitioner, spec, ((),) * len(spec.shape), self._split_axes)
            for spec in gradient.saved
        ]
        forward_tensors = inputs + outputs + saved
        residuals = [forward_tensors[index] for index in gradient.residuals]
        cotangents = [outputs[index] for index in gradient.outputs]
        gradients = []
        for index in gradient.inputs:
            primal = inputs[index]
            # An input that is replicated over an axis gets a part of its gradient from each shard along that axis.
            replicated_axes = self._split_axes - collect_mesh_axes(primal.spec)
            gradients.append(_ShardBoundary(self._partitioner, primal.shard, primal.spec, replicated_axes))
        self._boundaries["forward"] = inputs, outputs + saved
        self._boundaries["backward"] = residuals + cotangents, gradients
        self.gradient = gradient._replace(saved=tuple(boundary.global_spec for boundary in saved))

    def run_program(self, kind: ProgramKind, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the program `kind` on the shards of `tensors`, and return global tensors, summing partial gradients."""
        if kind not in self._boundaries:
            self.ensure_built(kind)
        input_boundaries, output_boundaries = self._boundaries[kind]
        input_shards = [boundary.to_shard(tensor) for boundary, tensor in zip(input_boundaries, tensors)]
        output_shards = self._shard_executable.run_program(kind, input_shards)
        results = [boundary.to_global(shard) for boundary, shard in zip(output_boundaries, output_shards)]
        if kind == "backward":
            return [
                result.sum(0, dtype=result.dtype) if boundary.is_stacked else result
                for boundary, result in zip(output_boundaries, results)
            ]
        return results
