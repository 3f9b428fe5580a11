"""The forward and backward kernels of `masked_attention`.

They compute flash attention, with a mask that is derived from a few integers for each token.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_aot.stock.masked_grid import (
    F32,
    BackwardInputs,
    BlockIndex,
    Grid,
    Operands,
    Settings,
    make_grid_over_keys,
    make_grid_over_queries,
)
from pallas_aot.stock.masked_launch import Step, launch_kernel
from pallas_aot.stock.tiling import Ref


def compute_output(settings: Settings, operands: Operands, keep_statistics: bool) -> list[jax.Array]:
    """Return the attention output, followed by the softmax statistics if `keep_statistics` is set.

    The statistics have the shape `[batch, heads, 2, queries, 1]`: each query's maximum logit and sum of weights.
    """
    grid = make_grid_over_keys(settings, operands)
    *leading, q_length, _ = operands.q.shape
    value_size = operands.v.shape[3]
    outputs = [
        (
            jax.ShapeDtypeStruct((*leading, q_length, value_size), operands.q.dtype),
            grid.make_query_spec(settings.block_q, value_size),
        )
    ]
    if keep_statistics:
        spec = grid.make_spec(
            (None, None, 2, settings.block_q, 1), lambda block: (block.batch, block.head, 0, block.q, 0)
        )
        outputs.append((jax.ShapeDtypeStruct((*leading, 2, q_length, 1), F32), spec))
    scratch_shapes = [(settings.block_q, 1), (settings.block_q, 1), (settings.block_q, value_size)]
    return launch_kernel(
        "masked_attention_forward", _accumulate_output, settings, grid, operands, None, outputs, scratch_shapes
    )


def compute_q_gradient(settings: Settings, operands: Operands, backward_inputs: BackwardInputs) -> jax.Array:
    """Return the gradient of `operands.q`."""
    grid = make_grid_over_keys(settings, operands)
    block_shape = (settings.block_q, operands.q.shape[3])
    return launch_kernel(
        "masked_attention_q_gradient",
        _accumulate_q_gradient,
        settings,
        grid,
        operands,
        backward_inputs,
        [(operands.q, grid.make_query_spec(*block_shape))],
        [block_shape],
    )[0]


def compute_kv_gradients(settings: Settings, operands: Operands, backward_inputs: BackwardInputs) -> list[jax.Array]:
    """Return the gradients of `operands.k` and `operands.v`."""
    grid = make_grid_over_queries(settings, operands)
    group_size = operands.q.shape[1] // operands.k.shape[1]
    outputs = [
        (array, grid.make_key_spec(settings.block_k, array.shape[3], group_size)) for array in (operands.k, operands.v)
    ]
    scratch_shapes = [(settings.block_k, array.shape[3]) for array, _ in outputs]
    return launch_kernel(
        "masked_attention_kv_gradients",
        _accumulate_kv_gradients,
        settings,
        grid,
        operands,
        backward_inputs,
        outputs,
        scratch_shapes,
        keys_first=True,
    )


def compute_bias_gradient(settings: Settings, operands: Operands, backward_inputs: BackwardInputs) -> jax.Array:
    """Return the gradient of `operands.bias`, which must not be broadcast along the keys.

    This is a separate Pallas call, so that XLA can remove it if the gradient is unused.
    """
    assert operands.bias is not None
    shape = operands.bias.shape
    batch_size, head_count, q_length, _ = operands.q.shape
    sizes = batch_size, head_count, q_length // settings.block_q, operands.k.shape[2] // settings.block_k
    # The axes along which the bias is broadcast come last in the grid, because the gradient is summed over them.
    axis_order = sorted(range(4), key=lambda axis: shape[axis] == 1)
    grid = Grid(
        sizes=tuple(sizes[axis] for axis in axis_order),
        parallel_rank=4 - shape.count(1),
        active_ranges=jnp.zeros(1, jnp.int32),  # An unused placeholder, since this grid skips no step.
        locate=lambda *step: BlockIndex(*(step[axis_order.index(axis)] for axis in range(4))),
    )
    outputs = [(jax.ShapeDtypeStruct(shape, F32), grid.make_bias_spec(settings, shape))]
    return launch_kernel(
        "masked_attention_bias_gradient",
        _accumulate_bias_gradient,
        settings,
        grid,
        operands,
        backward_inputs,
        outputs,
        [],
    )[0]


def _multiply_by_block(matrix: jax.Array, block: Ref) -> jax.Array:
    """Return `matrix @ block` in f32, after rounding `matrix` to the dtype of `block`."""
    return jnp.dot(matrix.astype(block.dtype), block[...], preferred_element_type=F32)


def _clear_on_first_step(step: Step, *refs: Ref) -> None:
    @pl.when(step.is_first)
    def _() -> None:
        for ref in refs:
            ref[...] = jnp.zeros(ref.shape, ref.dtype)


def _store_on_last_step(step: Step, outputs: Sequence[Ref], *accumulators: Ref) -> None:
    @pl.when(step.is_last)
    def _() -> None:
        for output, accumulator in zip(outputs, accumulators):
            output[...] = accumulator[...].astype(output.dtype)


def _accumulate_output(
    step: Step, outputs: Sequence[Ref], max_logit: Ref, weight_sum: Ref, weighted_values: Ref
) -> None:
    """Add one block of keys to the online softmax of one block of queries."""

    @pl.when(step.is_first)
    def _() -> None:
        # The initial maximum is finite, because subtracting -inf from a masked logit would give NaN.
        max_logit[...] = jnp.full(max_logit.shape, jnp.finfo(F32).min)

    _clear_on_first_step(step, weight_sum, weighted_values)

    @pl.when(step.is_active)
    def _() -> None:
        logits, _ = step.compute_logits()
        new_max_logit = jnp.maximum(max_logit[...], logits.max(1, keepdims=True))
        weights = jnp.exp(logits - new_max_logit)
        correction = jnp.exp(max_logit[...] - new_max_logit)
        max_logit[...] = new_max_logit
        weight_sum[...] = weight_sum[...] * correction + weights.sum(1, keepdims=True)
        weighted_values[...] = weighted_values[...] * correction + _multiply_by_block(weights, step.refs.v)

    @pl.when(step.is_last)
    def _() -> None:
        # The maximum logit has the weight 1, so the sum is below 1 only for a query with no visible key.
        outputs[0][...] = (weighted_values[...] / jnp.maximum(weight_sum[...], 1)).astype(outputs[0].dtype)
        for statistics in outputs[1:]:
            statistics[0], statistics[1] = max_logit[...], weight_sum[...]


def _accumulate_q_gradient(step: Step, outputs: Sequence[Ref], q_accumulator: Ref) -> None:
    """Add the contribution of one block of keys to the gradient of one block of queries."""
    _clear_on_first_step(step, q_accumulator)

    @pl.when(step.is_active)
    def _() -> None:
        q_accumulator[...] += _multiply_by_block(step.compute_gradients().products, step.refs.k)

    _store_on_last_step(step, outputs, q_accumulator)


def _accumulate_kv_gradients(step: Step, outputs: Sequence[Ref], k_accumulator: Ref, v_accumulator: Ref) -> None:
    """Add the contribution of one block of queries to the gradients of one block of keys and values."""
    _clear_on_first_step(step, k_accumulator, v_accumulator)

    @pl.when(step.is_active)
    def _() -> None:
        gradients = step.compute_gradients()
        k_accumulator[...] += _multiply_by_block(gradients.products, step.refs.q)
        v_accumulator[...] += _multiply_by_block(gradients.weights, step.backward_inputs.cotangent)

    _store_on_last_step(step, outputs, k_accumulator, v_accumulator)


def _accumulate_bias_gradient(step: Step, outputs: Sequence[Ref]) -> None:
    """Add the gradient of one step's logits to the gradient of its bias block."""
    (bias_gradient,) = outputs
    gradient = step.compute_gradients().logits
    _clear_on_first_step(step, bias_gradient)
    bias_gradient[...] += gradient.sum(0, keepdims=True) if bias_gradient.shape[0] == 1 else gradient
