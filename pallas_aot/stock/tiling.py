"""Block size selection, padding and input validation for the stock kernels."""

from typing import TypeAlias

import jax
import jax.numpy as jnp

LANES = 128  # The width of a TPU vector register. Most block sizes must be a multiple of it.
TRANSPOSED_RHS_DIMENSIONS = (((1,), (1,)), ((), ()))  # The `dot_general` dimension numbers of `a @ b.T`.
Ref: TypeAlias = jax.Array  # A Pallas reference to a block, which is indexed like an array.


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def fit_block_size(preferred_size: int, size: int) -> int:
    """Return a block size that divides `size`.

    The result is `preferred_size` if possible, else the next smaller multiple of `LANES` that divides `size`, else
    `size`.
    """
    if size % min(preferred_size, size) == 0:
        return min(preferred_size, size)
    largest_aligned_size = max(preferred_size // LANES, 1) * LANES
    for block_size in range(largest_aligned_size, 0, -LANES):
        if size % block_size == 0:
            return block_size
    return size


def check_shape(name: str, array: jax.Array | None, expected_shape: tuple[int, ...], reason: str) -> None:
    """Raise ValueError if the optional argument `name` does not have the expected `expected_shape`.

    Call this for an array that gets padded, since the padding would hide a wrong length from the kernel's own checks.
    """
    if array is not None and array.shape != expected_shape:
        raise ValueError(f"{name} has shape {list(array.shape)}. Expected {list(expected_shape)}: {reason}.")


def check_head_size(q: jax.Array, cache_names: str) -> None:
    """Raise ValueError unless the last axis of `q` is a multiple of `LANES`, as a paged kernel requires."""
    head_size = q.shape[-1]
    if head_size % LANES:
        raise ValueError(
            f"q has head size {head_size}, and the kernel needs a multiple of {LANES}. Pad the last axis of q and "
            f"{cache_names} with zeros to {round_up(head_size, LANES)}, "
            "keep the softmax scale of the original head size, and slice the output."
        )


def check_head_groups(head_count: int, key_head_count: int) -> None:
    """Raise ValueError unless each key head serves the same number of query heads."""
    if head_count % key_head_count:
        raise ValueError(
            f"q has {head_count} heads, and the kernel needs a multiple of the {key_head_count} key heads. "
            "Give each key head the same number of query heads."
        )


def check_block_sizes(**block_sizes: int) -> None:
    """Raise ValueError unless each block size is positive."""
    for name, block_size in block_sizes.items():
        if block_size < 1:
            raise ValueError(f"{name} is {block_size}, and the kernel needs at least 1. Pass a positive block size.")


def pad_to(array: jax.Array, axis: int, size: int, value: jax.typing.ArrayLike = 0) -> jax.Array:
    """Pad the end of `axis` with `value`, so that it has the length `size`."""
    if array.shape[axis] == size:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = 0, size - array.shape[axis]
    return jnp.pad(array, widths, constant_values=value)


def zero_invalid_rows(is_valid: jax.Array, array: jax.Array) -> jax.Array:
    """Return `array` with zeros where `is_valid`, a mask over its leading dimensions, is False.

    A kernel does not write the rows that belong to no group or sequence, so they contain uninitialized memory.
    """
    return jnp.where(
        jnp.expand_dims(is_valid, tuple(range(is_valid.ndim, array.ndim))), array, jnp.zeros((), array.dtype)
    )


def pad_segment_ids(
    q_ids: jax.Array | None,
    kv_ids: jax.Array | None,
    q: jax.Array,
    k: jax.Array,
    padded_q_length: int,
    padded_kv_length: int,
) -> tuple[jax.Array, jax.Array]:
    """Return query and key segment ids of the padded lengths, with which no query of `q` attends to a padded key."""
    if q_ids is None or kv_ids is None:
        q_ids, kv_ids = (jnp.zeros((len(q), array.shape[2]), jnp.int32) for array in (q, k))
        return pad_to(q_ids, 1, padded_q_length, 1), pad_to(kv_ids, 1, padded_kv_length, 1)
    if padded_kv_length == k.shape[2]:
        return pad_to(q_ids, 1, padded_q_length), kv_ids
    # Find an unused segment id for the padding. Any value may be in use, but n ids cannot cover all of 0 to n.
    unused_id = jnp.argmin(jnp.zeros(q_ids.size + 1, bool).at[q_ids.astype(jnp.int32)].set(True, mode="drop"))
    dtype = jnp.float32 if jnp.issubdtype(jnp.result_type(q_ids, kv_ids), jnp.floating) else jnp.int32
    return pad_to(q_ids.astype(dtype), 1, padded_q_length, unused_id), pad_to(
        kv_ids.astype(dtype), 1, padded_kv_length, unused_id
    )
