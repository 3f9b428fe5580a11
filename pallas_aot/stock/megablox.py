"""JAX's megablox kernels, with a faster computation of the group and the tile of each grid step.

JAX's `make_group_metadata` uses a histogram, a search loop and several scatters, which account for most of the trace
time and of the graph size.
"""

import importlib
import inspect
import types
from collections.abc import Callable

import jax
import jax.numpy as jnp

# JAX's `megablox` package shadows its submodule `gmm` with the function `gmm`, which a `from` import would return.
_jax_megablox = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")


def make_group_metadata(
    *,
    group_sizes: jax.Array,
    m: int,
    tm: int,
    start_group: jax.Array,
    num_nonzero_groups: int,
    visit_empty_groups: bool,
) -> tuple[tuple[jax.Array, jax.Array, jax.Array], jax.Array]:
    """Return `(group_offsets, step_groups, step_tiles), step_count`, with the parameters of JAX's function.

    The device has the `num_nonzero_groups` groups from `start_group` on. Each of those gets one grid step for each tile
    of `tm` rows that it overlaps, in order.
    """
    tile_count = m // tm
    group_count = len(group_sizes)
    steps = jnp.arange(tile_count + group_count - 1)
    groups = jnp.arange(group_count)
    group_ends = jax.lax.cumsum(group_sizes)
    first_tiles = jax.lax.div(group_ends - group_sizes, tm)
    last_tiles = jax.lax.div(group_ends - 1, tm)
    step_counts = jax.lax.select(
        group_sizes > 0, last_tiles - first_tiles + 1, jnp.full_like(group_ends, visit_empty_groups)
    )
    step_counts *= (start_group <= groups) & (groups < start_group + num_nonzero_groups)
    end_steps = jax.lax.cumsum(step_counts)
    start_steps = end_steps - step_counts
    # `is_in_group` is [groups, steps]. A grid step after those of the last group is in no group, and never runs.
    is_in_group = (start_steps[:, None] <= steps) & (steps < end_steps[:, None])
    step_groups = (is_in_group * groups[:, None]).sum(0)
    # Clamp the tile indices: an empty group may start at row `m`, and the group sizes may add up to more than `m`.
    step_tiles = jax.lax.clamp(0, steps + (is_in_group * (first_tiles - start_steps)[:, None]).sum(0), tile_count - 1)
    return (jax.lax.pad(group_ends, 0, [(1, 0, 0)]), step_groups, step_tiles), jax.lax.min(end_steps[-1], len(steps))


def _replace_group_metadata(jitted: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Return an unjitted copy of `jitted` that calls this module's `make_group_metadata`. JAX is not patched."""
    function = inspect.unwrap(jitted)
    new_globals = function.__globals__ | {"make_group_metadata": make_group_metadata}
    return types.FunctionType(function.__code__, new_globals, function.__name__, function.__defaults__)


gmm = _replace_group_metadata(_jax_megablox.gmm)
tgmm = _replace_group_metadata(_jax_megablox.tgmm)
