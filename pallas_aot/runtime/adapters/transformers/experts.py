"""`experts_implementation="pallas_aot"`, which sorts the tokens by expert and runs one gmm for each projection.

No shape depends on the routing, so XLA compiles a step once, and no token is dropped. Under a mesh, each device sorts
and multiplies its own tokens.
"""

import math
from collections.abc import Callable, Hashable

import torch

from pallas_aot.payloads.errors import CallError
from pallas_aot.runtime.adapters.common import (
    MATMUL_DTYPES,
    apply_autocast,
    call_deferring_gradient_error,
    group_mesh_axes,
)
from pallas_aot.runtime.adapters.derived_kernels import cache_on_kernel
from pallas_aot.runtime.adapters.transformers.masks import IMPLEMENTATION_NAME
from pallas_aot.runtime.kernel import Kernel, get_kernel_by_handle, get_kernel_impl

_LANE_COUNT = 128  # A tile size must be a multiple of the lane count of a TPU vector register.
_TILE_ROW_COUNT = 512
_MAX_TILE_ROW_BYTES = 2048


def experts_forward(
    get_handle: Callable[[str], str],
    experts: torch.nn.Module,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    """Apply the routed experts to `hidden_states`, as Transformers' `ExpertsInterface` specifies.

    `hidden_states` is `[tokens, hidden]`, and `top_k_index` and `top_k_weights` are `[tokens, k]`. `get_handle` maps
    the name of a stock kernel to its handle.
    """
    if getattr(experts, "_is_expert_parallel", False):
        raise CallError(
            f'experts_implementation="{IMPLEMENTATION_NAME}" does not support expert parallelism. Use "grouped_mm".'
        )
    gmm_handle = get_handle("gmm")
    token_count, top_k = top_k_index.shape
    expert_count = experts.down_proj.shape[0]
    shard_count = _get_shard_count(gmm_handle)

    def take_rows(rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        if shard_count == 1:
            return rows.index_select(0, index[0])
        return _take_rows_per_shard(get_handle("take_rows"), rows, index)

    rows = hidden_states
    expert_ids = top_k_index.clamp(max=expert_count - 1).int()
    if padding_count := -token_count % shard_count:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, padding_count))
        expert_ids = torch.nn.functional.pad(expert_ids, (0, 0, 0, padding_count))
    sorted_ids, order = expert_ids.reshape(shard_count, -1).sort(1)
    all_expert_ids = torch.arange(expert_count, dtype=torch.int32, device=sorted_ids.device)
    group_sizes = (sorted_ids[:, :, None] == all_expert_ids).sum(1).int().flatten()
    rows = take_rows(rows, order // top_k)
    sorted_ids = sorted_ids.flatten()

    def apply_projection(rows: torch.Tensor, name: str) -> torch.Tensor:
        output = _run_gmm(gmm_handle, rows, getattr(experts, name), group_sizes, not experts.is_transposed)
        if not experts.has_bias:
            return output
        return output + getattr(experts, f"{name}_bias").index_select(0, sorted_ids).to(output.dtype)

    if getattr(experts, "has_gate", True):
        rows = apply_projection(experts._apply_gate(apply_projection(rows, "gate_up_proj")), "down_proj")
    else:
        rows = apply_projection(experts.act_fn(apply_projection(rows, "up_proj")), "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, sorted_ids)
    rows = take_rows(rows, order.argsort(1)).unflatten(0, (-1, top_k))[:token_count]
    # Some routers mark an unused slot with an expert index past the last expert.
    weights = top_k_weights.masked_fill(top_k_index >= expert_count, 0)
    return (rows * weights[..., None]).sum(1).to(hidden_states.dtype)


@torch.compiler.assume_constant_result
def _get_shard_count(handle: str) -> int:
    backend = get_kernel_impl(get_kernel_by_handle(handle)).backend
    mesh = backend.get_global_mesh()
    return 1 if mesh is None else group_mesh_axes(backend, mesh).all_axes.shard_count


@torch.compiler.allow_in_graph
def _take_rows_per_shard(handle: str, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Gather rows within each device's shard of `rows`. `index` has one row of local indices for each device."""
    kernel = get_kernel_by_handle(handle)
    return call_deferring_gradient_error(
        _derive_take_rows_kernel(kernel, get_kernel_impl(kernel).backend.get_global_mesh()),
        rows,
        index.int().flatten(),
    )


@torch.compiler.allow_in_graph
def _run_gmm(
    handle: str, rows: torch.Tensor, weights: torch.Tensor, group_sizes: torch.Tensor, transpose_rhs: bool
) -> torch.Tensor:
    kernel = get_kernel_by_handle(handle)
    backend = get_kernel_impl(kernel).backend
    rows, weights = apply_autocast(backend, rows, weights)
    if weights.dtype not in MATMUL_DTYPES:
        raise CallError(
            f'experts_implementation="{IMPLEMENTATION_NAME}" needs float32 or bfloat16 weights, not {weights.dtype}. '
            "Cast the model with `.to(torch.bfloat16)`."
        )
    gmm = _derive_gmm_kernel(kernel, backend.get_global_mesh())
    return call_deferring_gradient_error(
        gmm, rows.to(weights.dtype), weights, group_sizes, _choose_tiling(weights), transpose_rhs=transpose_rhs
    )


def _choose_tiling(weights: torch.Tensor) -> tuple[int, int, int] | None:
    """Return gmm tile sizes for large `weights`, or None if gmm's default tiles fit in VMEM.

    The returned tiles take at most 12 MiB, for any number of tokens.
    """
    max_tile_size = _MAX_TILE_ROW_BYTES // weights.dtype.itemsize
    smaller_size, larger_size = sorted(map(int, weights.shape[1:]))
    if larger_size <= max_tile_size:
        return None
    # gmm's `k` and `n` tile sizes are equal, because its backward pass swaps those dimensions but keeps the tiling.
    tile_size = min(max_tile_size, math.ceil(smaller_size / _LANE_COUNT) * _LANE_COUNT)
    return _TILE_ROW_COUNT, tile_size, tile_size


@cache_on_kernel
def _derive_gmm_kernel(gmm: Kernel, mesh: Hashable | None) -> Kernel:
    """Return `gmm` with its rows padded, and sharded over `mesh` if there is one. Padding rows belong to no group."""
    if mesh is not None:
        axes = group_mesh_axes(get_kernel_impl(gmm).backend, mesh).all_axes.names
        gmm = gmm.sharded(mesh, [(axes, None), (None, None, None), (axes,)], (axes, None))
    return gmm.padded({"lhs": ("rows", None)}, ("rows", None))


@cache_on_kernel
def _derive_take_rows_kernel(kernel: Kernel, mesh: Hashable) -> Kernel:
    axes = group_mesh_axes(get_kernel_impl(kernel).backend, mesh).all_axes.names
    kernel = kernel.sharded(mesh, [(axes, None), (axes,)], (axes, None))
    return kernel.padded([("rows", None), ("picks",)], ("picks", None))
