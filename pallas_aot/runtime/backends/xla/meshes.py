"""The `SpmdMesh` implementation for torch_xla, which converts between global tensors and manually sharded ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import torch
import torch_xla
from torch_xla.distributed import spmd

from pallas_aot.payloads.errors import ShardingError

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import ShardingSpec, TensorFunction

_C = torch_xla._XLAC


class XlaMesh:
    """An `SpmdMesh` that wraps a `torch_xla.distributed.spmd.Mesh`."""

    has_dtensors: Literal[False] = False

    def __init__(self, mesh: spmd.Mesh) -> None:
        if not torch_xla.runtime.is_spmd():
            raise ShardingError("A sharded kernel needs SPMD mode. Call `torch_xla.runtime.use_spmd()` first.")
        if not isinstance(mesh, spmd.Mesh):
            raise ShardingError(f"`mesh` must be a torch_xla.distributed.spmd.Mesh, not {type(mesh).__name__}.")
        self._mesh = mesh
        self.sizes: Sequence[int] = [int(size) for size in mesh.mesh_shape]
        self.names: Sequence[str | int] = list(mesh.axis_names or range(len(self.sizes)))
        self.identity = str(mesh)

    def make_to_shard(self, spec: ShardingSpec) -> TensorFunction:
        """Return a function that converts a global tensor to this device's shard.

        torch_xla's `enable_manual_sharding` is not used, because it imports JAX and annotates the caller's tensor.
        """
        sharding = self._to_op_sharding(spec)

        def to_shard(global_tensor: torch.Tensor) -> torch.Tensor:
            copy = global_tensor.clone()
            _C._xla_annotate_custom_sharding(copy, sharding)
            return _C._spmd_full_to_shard_shape(copy)

        return to_shard

    def make_to_global(self, spec: ShardingSpec, shape: Sequence[int]) -> TensorFunction:
        """Return a function that converts this device's shard to the global tensor, whose shape is `shape`."""
        sharding = self._to_op_sharding(spec)
        manual_sharding = _C.OpSharding([], [], [], spmd.ShardingType.MANUAL)

        def to_global(shard: torch.Tensor) -> torch.Tensor:
            _C._mark_manual_sharding(shard, manual_sharding)
            return _C._spmd_shard_to_full_shape(shard, sharding, shape, shard.dtype)

        return to_global

    def _to_op_sharding(self, spec: ShardingSpec) -> torch_xla._XLAC.OpSharding:
        """Convert `spec` to an OpSharding. torch_xla takes an int for one axis, a tuple for several, or else None."""
        entries = [axes[0] if len(axes) == 1 else axes or None for axes in spec]
        return self._mesh.get_op_sharding(tuple(entries))
