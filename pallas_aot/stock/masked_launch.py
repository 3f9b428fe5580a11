"""The Pallas call that all `masked_attention` kernels share, and the masked logits of one grid step."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_aot.stock.masked_grid import (
    F32,
    BackwardInputs,
    BlockIndex,
    Grid,
    Index,
    Operands,
    Settings,
)
from pallas_aot.stock.tiling import TRANSPOSED_RHS_DIMENSIONS, Ref


class StepGradients(NamedTuple):
    """The matrices that the backward kernels compute for one block of queries and one block of keys."""

    weights: jax.Array  # The softmax weights.
    logits: jax.Array  # The gradient of the logits.
    products: jax.Array  # The gradient of `q @ k.T`.


class Step(NamedTuple):
    """The blocks and the predicates of one grid step.

    With `keys_first`, matrices are `[keys, queries]`, which avoids transpositions for the gradients of k and v.
    """

    settings: Settings
    refs: Operands
    backward_inputs: BackwardInputs
    keys_first: bool
    first_key: Index  # The index of the key block's first key.
    is_first: jax.Array | bool  # Whether this is the first of the steps that write the current output block.
    is_last: jax.Array | bool
    is_active: jax.Array  # False if the step is skipped, because its blocks have no visible query-key pair.

    def _multiply_rows(self, queries: Ref, keys: Ref) -> jax.Array:
        """Return the dot product of each row of `queries` with each row of `keys`."""
        left, right = (keys, queries) if self.keys_first else (queries, keys)
        return jax.lax.dot_general(left[...], right[...], TRANSPOSED_RHS_DIMENSIONS, preferred_element_type=F32)

    def compute_logits(self) -> tuple[jax.Array, jax.Array | float]:
        """Return the logits, which are -inf for a masked key, and their derivative with respect to `q @ k.T`."""
        refs = self.refs
        scale = self.settings.scale
        soft_cap = self.settings.soft_cap
        logits = self._multiply_rows(refs.q, refs.k) * scale
        derivative = scale
        if soft_cap is not None:
            tanh = jnp.tanh(logits / soft_cap)
            logits = tanh * soft_cap
            derivative = (1 - tanh * tanh) * scale
        if refs.bias is not None:
            logits += refs.bias[...].astype(F32)
        key_indices = self.first_key + jax.lax.broadcasted_iota(jnp.int32, logits.shape, 0 if self.keys_first else 1)
        mask = (
            (refs.spans[0] <= key_indices) & (key_indices < refs.spans[1]) & (refs.spans[2] == refs.key_segments[...])
        )
        return jnp.where(mask, logits, -jnp.inf), derivative

    def compute_gradients(self) -> StepGradients:
        """Return the softmax weights, the gradient of the logits, and the gradient of `q @ k.T`."""
        logits, derivative = self.compute_logits()
        cotangent, statistics = self.backward_inputs
        weights = jnp.exp(logits - statistics[0]) * statistics[1]
        logits_gradient = weights * (self._multiply_rows(cotangent, self.refs.v) - statistics[2])
        return StepGradients(weights, logits_gradient, logits_gradient * derivative)


def launch_kernel(
    name: str,
    body: Callable[..., None],
    settings: Settings,
    grid: Grid,
    operands: Operands,
    backward_inputs: BackwardInputs | None,
    outputs: Sequence[tuple[jax.Array | jax.ShapeDtypeStruct, pl.BlockSpec]],
    scratch_shapes: Sequence[tuple[int, int]],
    keys_first: bool = False,
) -> list[jax.Array]:
    """Emit a Pallas call that runs `body(step, output_refs, *scratch_refs)` at each grid step, and return its outputs.

    Args:
        name: The kernel name, which is stored in the payload.
        body: The computation of one grid step.
        settings: The static arguments.
        grid: The grid, and the blocks that each step accesses.
        operands: The inputs, padded to complete blocks.
        backward_inputs: The additional inputs of a backward kernel, or None.
        outputs: The shape, dtype and `BlockSpec` of each output.
        scratch_shapes: The shape of each f32 scratch buffer.
        keys_first: Whether the matrices of a step are `[keys, queries]`.
    """
    q, k, v, spans, key_segments, bias = operands
    block_q = settings.block_q
    block_k = settings.block_k
    group_size = q.shape[1] // k.shape[1]

    def make_token_input(
        array: jax.Array, is_per_key: bool, get_leading_indices: Callable[[BlockIndex], tuple[Index, ...]]
    ) -> list[object]:
        """Reshape an array whose last axis is the tokens, so that its blocks broadcast over the matrices of a step."""
        block_size = block_k if is_per_key else block_q
        is_row = is_per_key != keys_first
        squeezed_rank = len(get_leading_indices(BlockIndex(0, 0, 0, 0)))
        middle_sizes = array.shape[squeezed_rank:-1]
        matrix_shape = (1, block_size) if is_row else (block_size, 1)
        shape = (None,) * squeezed_rank + middle_sizes + matrix_shape

        def locate_block(block: BlockIndex) -> tuple[Index, ...]:
            position = block.k if is_per_key else block.q
            matrix_indices = (0, position) if is_row else (position, 0)
            return get_leading_indices(block) + (0,) * len(middle_sizes) + matrix_indices

        return [jnp.expand_dims(array, -2 if is_row else -1), grid.make_spec(shape, locate_block)]

    inputs = [
        [q, grid.make_query_spec(block_q, q.shape[3])],
        [k, grid.make_key_spec(block_k, k.shape[3], group_size)],
        [v, grid.make_key_spec(block_k, v.shape[3], group_size)],
        make_token_input(spans, False, lambda block: (block.batch,)),
        make_token_input(key_segments, True, lambda block: (block.batch,)),
    ]
    if bias is not None:
        inputs.append(
            [bias.swapaxes(2, 3) if keys_first else bias, grid.make_bias_spec(settings, bias.shape, keys_first)]
        )
    if backward_inputs:
        inputs.append([backward_inputs.cotangent, grid.make_query_spec(block_q, v.shape[3])])
        inputs.append(make_token_input(backward_inputs.statistics, False, lambda block: (block.batch, block.head)))

    def run_step(active_ranges: Ref, *refs: Ref) -> None:
        input_refs = list(refs[: len(inputs)])
        output_and_scratch_refs = refs[len(inputs) :]
        if bias is None:
            input_refs.insert(Operands._fields.index("bias"), None)
        operand_count = len(Operands._fields)
        indices = [pl.program_id(axis) for axis in range(len(grid.sizes))]
        reduction_axes = list(zip(indices, grid.sizes))[grid.parallel_rank :]
        block_index = grid.locate(*indices, active_ranges)
        step = Step(
            settings,
            Operands(*input_refs[:operand_count]),
            BackwardInputs(*(input_refs[operand_count:] or (None, None))),
            keys_first,
            first_key=block_index.k * block_k,
            is_first=functools.reduce(jnp.logical_and, [index == 0 for index, _ in reduction_axes], True),
            is_last=functools.reduce(jnp.logical_and, [index == size - 1 for index, size in reduction_axes], True),
            is_active=indices[-1] == (block_index.q if keys_first else block_index.k),
        )
        body(step, output_and_scratch_refs[: len(outputs)], *output_and_scratch_refs[len(outputs) :])

    arrays, specs = zip(*inputs)
    semantics = ("parallel",) * grid.parallel_rank + ("arbitrary",) * (len(grid.sizes) - grid.parallel_rank)
    return pl.pallas_call(
        run_step,
        out_shape=[jax.ShapeDtypeStruct(output.shape, output.dtype) for output, _ in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=grid.sizes,
            in_specs=list(specs),
            out_specs=[spec for _, spec in outputs],
            scratch_shapes=[pltpu.VMEM(shape, F32) for shape in scratch_shapes],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        name=name,
    )(grid.active_ranges, *arrays)
