"""The inputs and grids of the `masked_attention` kernels.

Every length here is a multiple of its block size. Each grid step handles one block of queries and one block of keys.
Blocks before the first or after the last block with a visible query-key pair are neither loaded nor computed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_aot.stock.tiling import Ref

F32 = jnp.float32
Index: TypeAlias = jax.Array | int


class Settings(NamedTuple):
    """The static arguments of the kernels."""

    scale: float
    soft_cap: float | None
    block_q: int
    block_k: int


class Operands(NamedTuple):
    """The inputs of every kernel. They are arrays outside a kernel, and references to the current blocks inside."""

    q: jax.Array  # [batch, heads, queries, size]
    k: jax.Array  # [batch, key heads, keys, size]
    v: jax.Array  # [batch, key heads, keys, value size]
    spans: jax.Array  # [batch, 3, queries]
    key_segments: jax.Array  # [batch, keys]
    bias: jax.Array | None  # [batch, heads, queries, keys], where any size may be 1, but not both of the last two


class BackwardInputs(NamedTuple):
    """The inputs that the backward kernels take in addition to `Operands`."""

    cotangent: jax.Array  # The gradient of the output.
    # [batch, heads, 3, queries]: the maximum logit, the reciprocal of the sum of the weights, and the dot product of
    # the output and its cotangent. The first two are not combined into a log-sum-exp, because that would round away the
    # sum in a row whose bias masks every key with the lowest finite number.
    statistics: jax.Array


class BlockIndex(NamedTuple):
    """The batch index, the query head, and the indices of the query block and the key block of a grid step."""

    batch: Index
    head: Index
    q: Index
    k: Index


class Grid(NamedTuple):
    """The grid of a Pallas call, and the mapping from its steps to blocks."""

    sizes: tuple[int, ...]
    parallel_rank: int  # The number of leading dimensions along which steps write different output blocks.
    # The first and last block index that may have an unmasked query-key pair, from `_compute_active_ranges`. Pallas
    # prefetches these pairs for `locate`.
    active_ranges: jax.Array
    locate: Callable[..., BlockIndex]  # Maps a step's grid indices and `active_ranges` to the step's blocks.

    def make_spec(
        self, shape: Sequence[int | None], index_map: Callable[[BlockIndex], tuple[Index, ...]]
    ) -> pl.BlockSpec:
        """Return a `BlockSpec` whose `index_map` takes a `BlockIndex` instead of grid indices."""
        return pl.BlockSpec(tuple(shape), lambda *step: index_map(self.locate(*step)))

    def make_query_spec(self, block_size: int, size: int) -> pl.BlockSpec:
        """Return the `BlockSpec` of an array that has one row for each query."""
        return self.make_spec((None, None, block_size, size), lambda block: (block.batch, block.head, block.q, 0))

    def make_key_spec(self, block_size: int, size: int, group_size: int) -> pl.BlockSpec:
        """Return the `BlockSpec` of an array with one row for each key. `group_size` query heads share a key head."""
        return self.make_spec(
            (None, None, block_size, size), lambda block: (block.batch, jax.lax.div(block.head, group_size), block.k, 0)
        )

    def make_bias_spec(self, settings: Settings, shape: Sequence[int], keys_first: bool = False) -> pl.BlockSpec:
        """Return the `BlockSpec` of a bias of `shape`, or with `keys_first` of its transpose."""

        def order_axes(values: Sequence[Index]) -> tuple[Index, ...]:
            return (*values[:2], values[3], values[2]) if keys_first else tuple(values)

        block_q = min(settings.block_q, shape[2])
        block_k = min(settings.block_k, shape[3])
        block_shape = (block_k, block_q) if keys_first else (block_q, block_k)
        return self.make_spec(
            (None, None, *block_shape),
            lambda block: order_axes([index if size > 1 else 0 for index, size in zip(block, shape)]),
        )


def _compute_active_ranges(settings: Settings, operands: Operands, axis: int) -> jax.Array:
    """Return the first and the last block along `axis` that may contain a visible query-key pair.

    `axis` is an axis of `[batch, query blocks, key blocks]`. The result is a flat array with one (first, last) pair for
    each index of the other two axes.
    """
    batch_size = len(operands.q)
    start, end, segment = operands.spans.swapaxes(0, 1).reshape(3, batch_size, -1, 1, settings.block_q)
    key_segments = operands.key_segments.reshape(batch_size, 1, -1, settings.block_k)
    key_offsets = jnp.arange(key_segments.shape[2]) * settings.block_k
    int32_min = jnp.iinfo(jnp.int32).min
    int32_max = jnp.iinfo(jnp.int32).max
    has_keys = start < end
    is_active = (
        (jnp.where(has_keys, start, int32_max).min(3) < key_offsets + settings.block_k)
        & (jnp.where(has_keys, end, int32_min).max(3) > key_offsets)
        & (jnp.where(has_keys, segment, int32_max).min(3) <= key_segments.max(3))
        & (jnp.where(has_keys, segment, int32_min).max(3) >= key_segments.min(3))
    )
    block_indices = jax.lax.broadcasted_iota(jnp.int32, is_active.shape, axis)
    first_block = jnp.where(is_active, block_indices, is_active.shape[axis] - 1).min(axis)
    last_block = jnp.where(is_active, block_indices, -1).max(axis)
    return jnp.stack([first_block, last_block], -1).ravel()


def _clamp_to_active_range(block_index: Index, active_ranges: Ref, range_index: Index) -> jax.Array:
    """Clamp `block_index`, so that a skipped step has the block of an adjacent step and Pallas loads nothing for it."""
    return jnp.maximum(jnp.minimum(block_index, active_ranges[2 * range_index + 1]), active_ranges[2 * range_index])


def make_grid_over_keys(settings: Settings, operands: Operands) -> Grid:
    """Return a grid that iterates over the key blocks for each query block."""
    batch_size, head_count, q_length, _ = operands.q.shape
    kv_length = operands.k.shape[2]
    query_block_count = q_length // settings.block_q
    return Grid(
        sizes=(batch_size, head_count, query_block_count, kv_length // settings.block_k),
        parallel_rank=3,
        active_ranges=_compute_active_ranges(settings, operands, 2),
        locate=lambda batch, head, q, k, active_ranges: BlockIndex(
            batch, head, q, _clamp_to_active_range(k, active_ranges, batch * query_block_count + q)
        ),
    )


def make_grid_over_queries(settings: Settings, operands: Operands) -> Grid:
    """Return a grid that iterates, for each key block, over the query blocks of every head that shares those keys."""
    batch_size, head_count, q_length, _ = operands.q.shape
    _, key_head_count, kv_length, _ = operands.k.shape
    key_block_count = kv_length // settings.block_k
    group_size = head_count // key_head_count
    return Grid(
        sizes=(batch_size, key_head_count, key_block_count, group_size, q_length // settings.block_q),
        parallel_rank=3,
        active_ranges=_compute_active_ranges(settings, operands, 1),
        locate=lambda batch, head, k, head_in_group, q, active_ranges: BlockIndex(
            batch,
            head * group_size + head_in_group,
            _clamp_to_active_range(q, active_ranges, batch * key_block_count + k),
            k,
        ),
    )
