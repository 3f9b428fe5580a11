"""The `LocalMesh` implementation for a `DeviceMesh`, in which each process has one shard of a DTensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from pallas_aot.payloads.errors import ShardingError
from pallas_aot.runtime.torch_ops.internals import compute_global_shape_and_stride

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import LoadedModule, ShardingSpec


class DTensorMesh:
    """A `LocalMesh` that wraps a `torch.distributed.DeviceMesh` of TPU devices."""

    has_dtensors: Literal[True] = True

    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise ShardingError(f"`mesh` must be a torch.distributed.DeviceMesh, not {type(mesh).__name__}.")
        if mesh.device_type != "tpu":
            raise ShardingError(
                f'`mesh` has the device type "{mesh.device_type}", expected "tpu". Use `init_device_mesh("tpu", ...)`.'
            )
        self._mesh = mesh
        self.sizes: Sequence[int] = list(mesh.shape)
        self.names: Sequence[str | int] = list(mesh.mesh_dim_names or range(mesh.ndim))
        self.identity = repr((self.names, mesh.mesh.tolist()))

    def shard_map(
        self,
        function: LoadedModule,
        input_specs: Sequence[ShardingSpec],
        output_specs: Sequence[ShardingSpec],
        split_axes: Collection[int],
    ) -> LoadedModule:
        """Convert `function`, which maps shards to shards, to a function of DTensors or replicated tensors."""
        input_placements = [self._to_placements(spec) for spec in input_specs]
        output_placements = [self._to_placements(spec) for spec in output_specs]
        # An input that is replicated over an axis gets a part of its gradient from each shard along that axis.
        gradient_placements = [
            [
                Partial() if axis in split_axes and placement.is_replicate() else placement
                for axis, placement in enumerate(tensor_placements)
            ]
            for tensor_placements in input_placements
        ]

        def call_on_shards(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            meshes = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
            for tensor_mesh in meshes:
                if tensor_mesh != self._mesh:
                    raise ShardingError(
                        f"The kernel is sharded over {self._mesh}, but got a DTensor on {tensor_mesh}. "
                        "Pass the tensor's mesh to `sharded`."
                    )
            # Use an input's mesh object, because a compiled graph distinguishes even equal meshes.
            mesh = meshes[0] if meshes else self._mesh
            shards = [
                _to_dtensor(tensor, mesh).redistribute(placements=placements).to_local(grad_placements=gradient)
                for tensor, placements, gradient in zip(tensors, input_placements, gradient_placements)
            ]
            results = [
                _from_shard(shard, mesh, placements) for shard, placements in zip(function(shards), output_placements)
            ]
            return results if meshes else [result.full_tensor() for result in results]

        return call_on_shards

    def _to_placements(self, spec: ShardingSpec) -> list[Placement]:
        for axes in spec:
            if list(axes) != sorted(axes):
                raise ShardingError(
                    f"A spec lists the axes {[self.names[axis] for axis in axes]} for one dimension, but a DTensor "
                    f"requires them in the mesh's order, {self.names}. Reorder them in the spec."
                )
        shards = {axis: Shard(dimension) for dimension, axes in enumerate(spec) for axis in axes}
        return [shards.get(axis, Replicate()) for axis in range(len(self.sizes))]


def _to_dtensor(tensor: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    """Return `tensor` as a DTensor. A regular tensor is treated as replicated in every process."""
    return tensor if isinstance(tensor, DTensor) else _from_shard(tensor, mesh, [Replicate()] * mesh.ndim)


def _from_shard(shard: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Wrap `shard` in a DTensor. Passing the global shape avoids torch_tpu's warning that shards may be uneven."""
    shape, stride = compute_global_shape_and_stride(shard, mesh, placements)
    return DTensor.from_local(shard, mesh, placements, shape=shape, stride=stride)
