"""The stock kernels `gmm` and `tgmm`: grouped matrix products that wrap JAX's megablox kernels."""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from pallas_aot.stock import megablox
from pallas_aot.stock.metadata import BlockSizeConfig, Sample, define_stock_kernel
from pallas_aot.stock.tiling import LANES, check_shape, pad_to, round_up, zero_invalid_rows

Tiling = tuple[int, int, int]  # The tile sizes along m, k and n.
# On a device that has the matrices of only some groups, the index in `group_sizes` of the first of those groups.
GroupOffset: TypeAlias = jax.Array | int | None
# The values that the forward pass saves for the backward pass: lhs, rhs, group_sizes and group_offset.
_Residuals = tuple[jax.Array, jax.Array, jax.Array, GroupOffset]
_TGMM_TILING = (512, 512, 512)
_CANDIDATES: list[BlockSizeConfig] = [{}]
_CANDIDATES += [{"tiling": (m, k, n)} for m in (128, 256, 512) for k in (512, 1024, 2048) for n in (512, 1024)]


def _make_group_masks(row_count: int, group_sizes: jax.Array, group_offset: GroupOffset, group_count: int) -> jax.Array:
    """Return a `[group_count, row_count, 1]` mask of the rows of each group, starting with group `group_offset`."""
    row_groups = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(row_count), side="right", method="compare_all")
    first_group = 0 if group_offset is None else group_offset
    return ((jnp.arange(group_count)[:, None] + first_group == row_groups) & (row_groups < len(group_sizes)))[..., None]


def _compute_gmm_reference(
    lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, group_offset: GroupOffset, transpose_rhs: bool
) -> jax.Array:
    group_masks = _make_group_masks(len(lhs), group_sizes, group_offset, len(rhs))
    weights = rhs.swapaxes(1, 2) if transpose_rhs else rhs

    def add_group(total: jax.Array, group: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        row_mask, matrix = group
        return total + jnp.where(row_mask, lhs, 0).astype(jnp.float32) @ matrix.astype(jnp.float32), None

    total = jnp.zeros((len(lhs), weights.shape[2]), jnp.float32)
    return jax.lax.scan(add_group, total, (group_masks, weights))[0].astype(lhs.dtype)


def _compute_tgmm_reference(
    lhs: jax.Array, rhs: jax.Array, group_sizes: jax.Array, group_offset: GroupOffset, num_actual_groups: int | None
) -> jax.Array:
    group_masks = _make_group_masks(len(rhs), group_sizes, group_offset, num_actual_groups or len(group_sizes))

    def multiply_group(row_mask: jax.Array) -> jax.Array:
        """Multiply the columns of `lhs` by the rows of `rhs` that `row_mask` selects."""
        return jnp.where(row_mask, lhs.T, 0).T.astype(jnp.float32) @ jnp.where(row_mask, rhs, 0).astype(jnp.float32)

    return jax.lax.map(multiply_group, group_masks).astype(lhs.dtype)


def _make_sample(
    lhs: jax.ShapeDtypeStruct,
    rhs: jax.ShapeDtypeStruct,
    group_sizes: jax.ShapeDtypeStruct,
    group_offset: jax.ShapeDtypeStruct | int | None,
) -> Sample:
    """Return uneven group sizes that leave the last eighth of the rows unused. Of 3 or more groups, one is empty."""
    is_gmm = rhs.ndim == 3
    row_count = lhs.shape[0] if is_gmm else rhs.shape[0]
    group_count = group_sizes.shape[0]
    proportions = np.random.default_rng(0).random(group_count) + 0.2
    if group_count >= 3:
        proportions[1] = 0
    sizes = np.diff(np.round(np.cumsum(proportions) / proportions.sum() * (row_count - row_count // 8)), prepend=0)
    return {
        "group_sizes": sizes,
        "group_offset": np.zeros(()) if isinstance(group_offset, jax.ShapeDtypeStruct) else None,
    }


@define_stock_kernel(reference=_compute_gmm_reference, sample=_make_sample, grad=("lhs", "rhs"), candidates=_CANDIDATES)
def gmm(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    tiling: Tiling | None = None,
    group_offset: GroupOffset = None,
    transpose_rhs: bool = False,
) -> jax.Array:
    """Multiply each group of consecutive rows of `lhs` by that group's matrix in `rhs`.

    Args:
        lhs: The rows, `[m, k]`, sorted by group.
        rhs: The matrix of each group, `[groups, k, n]`.
        group_sizes: The number of rows in each group.
        tiling: The tile sizes along m, k and n. The default depends on the shapes, as in torch_xla.
        group_offset: The index in `group_sizes` of the group whose matrix is `rhs[0]`. None means 0.
        transpose_rhs: Whether `rhs` has the shape `[groups, n, k]`.

    Returns:
        An `[m, n]` array with the dtype of `lhs`. A row that has no matrix in `rhs` is zero.
    """
    return _run_gmm(lhs, rhs, group_sizes, group_offset, tiling, transpose_rhs)


@define_stock_kernel(reference=_compute_tgmm_reference, sample=_make_sample, candidates=_CANDIDATES)
def tgmm(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    tiling: Tiling = _TGMM_TILING,
    group_offset: GroupOffset = None,
    num_actual_groups: int | None = None,
) -> jax.Array:
    """Multiply each group's columns of `lhs` by that group's rows of `rhs`.

    Args:
        lhs: `[k, m]`, whose columns are sorted by group.
        rhs: `[m, n]`, whose rows are sorted by group.
        group_sizes: The number of columns of `lhs`, and of rows of `rhs`, in each group.
        tiling: The upper bounds of the tile sizes along m, k and n.
        group_offset: The index in `group_sizes` of the first group to compute. None means 0.
        num_actual_groups: The number of groups to compute. None means `len(group_sizes)`.

    Returns:
        A `[groups, k, n]` array with the dtype of `lhs`. The matrix of a group past the end of `group_sizes` is zero.

    Raises:
        ValueError: `rhs` does not have one row for each column of `lhs`.
    """
    k, m = lhs.shape
    n = rhs.shape[1]
    check_shape("rhs", rhs, (m, n), "a row for each column of lhs")
    tile_sizes = tuple(map(min, tiling, (m, k, n)))
    padded_m = round_up(m, tile_sizes[0])
    lhs = pad_to(lhs, 1, padded_m)
    rhs = pad_to(rhs, 0, padded_m)
    output = megablox.tgmm(
        lhs, rhs, group_sizes, lhs.dtype, tile_sizes, _to_optional_array(group_offset), num_actual_groups
    )
    if group_offset is None and len(output) <= len(group_sizes):
        return output  # The kernel writes the matrix of every group in `group_sizes`, even of an empty group.
    first_group = 0 if group_offset is None else group_offset
    return zero_invalid_rows(jnp.arange(len(output)) + first_group < len(group_sizes), output)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _run_gmm(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    group_offset: GroupOffset,
    tiling: Tiling | None,
    transpose_rhs: bool,
) -> jax.Array:
    """Pad `lhs` to complete tiles, run JAX's kernel, and zero the rows that have no matrix in `rhs`."""
    m, k = lhs.shape
    n = rhs.shape[1 if transpose_rhs else 2]
    # The default tile has as many rows as two groups of average size.
    tm, tk, tn = tiling or (
        _select_tile_size(2 * m // len(rhs), 512),
        _select_tile_size(k, 2048),
        _select_tile_size(n, 2048),
    )
    tile_sizes = min(tm, m), tk, tn
    padded_lhs = pad_to(lhs, 0, round_up(m, tile_sizes[0]))
    output = megablox.gmm(
        padded_lhs,
        rhs,
        group_sizes,
        lhs.dtype,
        tile_sizes,
        _to_optional_array(group_offset),
        transpose_rhs=transpose_rhs,
    )
    matrix_indices = jnp.arange(len(group_sizes)) - (0 if group_offset is None else group_offset)
    rows = jnp.arange(m)
    start_row = group_sizes.sum(where=matrix_indices < 0)
    end_row = group_sizes.sum(where=matrix_indices < len(rhs))
    return zero_invalid_rows((start_row <= rows) & (rows < end_row), output[:m])


def _run_gmm_backward(
    tiling: Tiling | None, transpose_rhs: bool, residuals: _Residuals, cotangent: jax.Array
) -> tuple[jax.Array, jax.Array, None, None]:
    lhs, rhs, group_sizes, group_offset = residuals
    lhs_gradient = _run_gmm(
        cotangent, rhs if transpose_rhs else rhs.swapaxes(1, 2), group_sizes, group_offset, tiling, False
    )
    rhs_gradient = tgmm(lhs.T, cotangent, group_sizes, tiling or _TGMM_TILING, group_offset, len(rhs)).astype(rhs.dtype)
    return lhs_gradient, rhs_gradient.swapaxes(1, 2) if transpose_rhs else rhs_gradient, None, None


_run_gmm.defvjp(lambda *args: (_run_gmm(*args), args[:4]), _run_gmm_backward)


def _to_optional_array(offset: GroupOffset) -> jax.Array | None:
    return None if offset is None else jnp.asarray(offset)


def _select_tile_size(size: int, max_tile_size: int) -> int:
    """Return torch_xla's tile size for a dimension of length `size`.

    A short dimension is one tile. A long one gets its largest lane-aligned divisor from 512 to `max_tile_size`, or
    `max_tile_size` if it has no such divisor.
    """
    if size < max_tile_size:
        return round_up(max(size, 1), LANES)
    return max(
        (tile_size for tile_size in range(512, max_tile_size + 1, LANES) if size % tile_size == 0),
        default=max_tile_size,
    )
