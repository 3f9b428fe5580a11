"""Replicated calls in SPMD mode, where XLA accepts a module with side effects only if it is manually sharded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch_xla
from torch_xla.distributed import spmd

from pallas_aot.runtime.backends.xla.meshes import XlaMesh

if TYPE_CHECKING:
    from pallas_aot.runtime.backends.protocol import LoadedModule


def call_replicated(module: LoadedModule, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Call `module` in a manually sharded region in which every tensor is replicated on every device."""
    if any("manual" in torch_xla._XLAC._get_xla_sharding_spec(tensor) for tensor in tensors):
        return module(tensors)  # The caller is already in a manually sharded region.
    device_count = torch_xla.runtime.global_runtime_device_count()
    mesh = XlaMesh(spmd.Mesh(np.arange(device_count), (device_count,)))
    shards = [mesh.make_to_shard(((),) * tensor.ndim)(tensor) for tensor in tensors]
    return [mesh.make_to_global(((),) * output.ndim, output.shape)(output) for output in module(shards)]
