"""Handlers for reductions and matrix multiplication. Floats accumulate in f32, and integers in int32."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.interpreter import OpRegistry
from pallas_aot.compiler.mosaic.executor.storage_types import (
    BF16,
    Array,
    from_f32,
    to_f32,
    to_signed,
    to_unsigned,
    wrap_to_storage,
)
from pallas_aot.compiler.mosaic.ir.nodes import ElementType, Operation, to_integers

HANDLERS = OpRegistry()

# For each reduction kind, the reduction function and the function that combines its result with the accumulator.
_REDUCTIONS = {
    "add": (jnp.sum, lax.add),
    "mul": (jnp.prod, lax.mul),
    **dict.fromkeys(("maximumf", "maxsi", "maxui"), (jnp.max, lax.max)),
    **dict.fromkeys(("minimumf", "minsi", "minui"), (jnp.min, lax.min)),
}
_NAN_SORT_KEYS = {"maximumf": np.int32(2**31 - 1), "minimumf": np.int32(-(2**31))}
_MAX_UNFOLDED_ROW_LENGTH = 32
_INDEX_REDUCTIONS = {"arg_max": jnp.argmax, "arg_min": jnp.argmin}


def _widen_for_accumulation(stored: Array, element: ElementType) -> Array:
    return to_f32(stored, element) if element.kind == "float" else to_signed(stored, element).astype(np.int32)


def _narrow_to_storage(values: Array, element: ElementType) -> Array:
    return from_f32(values, element) if element.kind == "float" else wrap_to_storage(values, element)


@HANDLERS.register_pure("vector.multi_reduction", attributes="kind reduction_dims fastmath")
def _reduce_vector(operation: Operation, x: Array, accumulator: Array) -> Array:
    kind = operation.get_attribute("kind", str)
    element = operation.type.element
    if kind not in _REDUCTIONS:
        raise make_unsupported_error(operation, f"the executor does not implement the reduction `{kind}`")
    decode = to_unsigned if kind.endswith("ui") else _widen_for_accumulation
    values = decode(x, element)
    initial_value = decode(accumulator, element)
    dimensions = operation.get_integers("reduction_dims")
    if kind not in _NAN_SORT_KEYS:
        return _narrow_to_storage(_reduce_dimensions(kind, values, initial_value, dimensions), element)
    # torch_xla's CPU device compiles with a maximum that may drop a NaN, so the reduction uses integer sort keys, in
    # which NaN is the extreme value.
    sort_keys = (
        jnp.where(lax.ne(x, x), _NAN_SORT_KEYS[kind], _flip_negatives(lax.bitcast_convert_type(x, np.int32)))
        for x in (values, initial_value)
    )
    result_bits = _flip_negatives(_reduce_dimensions(kind, next(sort_keys), next(sort_keys), dimensions))
    return _narrow_to_storage(lax.bitcast_convert_type(result_bits, np.float32), element)


def _flip_negatives(bits: Array) -> Array:
    """Map the bits of floats to int32 keys that sort as the floats do. The mapping is its own inverse."""
    return bits ^ ((bits >> 31) & (2**31 - 1))


def _reduce_dimensions(kind: str, values: Array, initial_value: Array, dimensions: tuple[int, ...]) -> Array:
    reduce, combine = _REDUCTIONS[kind]
    # XLA's CPU backend does not vectorize a long reduction along rows, so each row is first halved repeatedly.
    while values.ndim - 1 in dimensions and values.shape[-1] > _MAX_UNFOLDED_ROW_LENGTH and values.shape[-1] % 2 == 0:
        half = values.shape[-1] // 2
        values = combine(values[..., :half], values[..., half:])
    return combine(reduce(values, dimensions), initial_value)


@HANDLERS.register_pure("tpu.reduce_index", attributes="axis kind")
def _reduce_to_index(operation: Operation, x: Array) -> Array:
    kind = operation.get_attribute("kind", str)
    if kind not in _INDEX_REDUCTIONS:
        raise make_unsupported_error(operation, f"the executor does not implement the reduction `{kind}`")
    values = _widen_for_accumulation(x, operation.operands[0].type.element)
    indices = _INDEX_REDUCTIONS[kind](values, operation.get_attribute("axis", int))
    # In newer JAX releases, the result keeps the reduced axis with size 1.
    return wrap_to_storage(indices.reshape(operation.type.static_shape), operation.type.element)


@HANDLERS.register_pure(
    "tpu.matmul", attributes="dimension_numbers precision transpose_lhs transpose_rhs transpose_lhs_hint"
)
def _multiply_matrices(operation: Operation, *operands: Array) -> Array:
    """Multiply in full f32 precision, unless the attribute `precision` is bf16. A TPU's default may round more."""
    left, right, accumulator = (
        _widen_for_accumulation(x, value.type.element) for x, value in zip(operands, operation.operands)
    )
    if operation.attributes.get("precision") == "bf16" and accumulator.dtype == np.float32:
        left, right = (to_f32(from_f32(x, BF16), BF16) for x in (left, right))
    left, right = (x.astype(accumulator.dtype) for x in (left, right))
    axes = _get_dimension_numbers(operation)
    dimension_numbers = (axes.left_contracting, axes.right_contracting), (axes.left_batch, axes.right_batch)
    product = lax.dot_general(left, right, dimension_numbers, precision=lax.Precision.HIGHEST)
    # Each dimension of the product is identified by an (operand index, operand dimension) pair.
    product_dimensions = [(0, axis) for axis in (*axes.left_batch, *sorted(axes.left_free))]
    product_dimensions += [(1, axis) for axis in sorted(axes.right_free)]
    product_axes = {pair: index for index, pair in enumerate(product_dimensions)}
    product_axes |= {(1, axis): index for index, axis in enumerate(axes.right_batch)}
    output_dimensions = zip(axes.output_order[::2], axes.output_order[1::2])
    product = lax.transpose(product, [product_axes[pair] for pair in output_dimensions])
    return _narrow_to_storage(product + accumulator, operation.type.element)


class _DimensionNumbers(NamedTuple):
    """The attribute `dimension_numbers` of `tpu.matmul`, with its fields in their serialized order."""

    left_contracting: tuple[int, ...]
    right_contracting: tuple[int, ...]
    left_free: tuple[int, ...]
    right_free: tuple[int, ...]
    output_order: tuple[int, ...]  # The result's dimensions, as flattened (operand index, operand dimension) pairs.
    left_batch: tuple[int, ...]
    right_batch: tuple[int, ...]


def _get_dimension_numbers(operation: Operation) -> _DimensionNumbers:
    """Return the attribute `dimension_numbers` of a matmul, or derive it from the transpose attributes."""
    if "dimension_numbers" in operation.attributes:
        return _DimensionNumbers(*map(to_integers, operation.get_attribute("dimension_numbers", tuple)))
    left_axis = 0 if operation.attributes.get("transpose_lhs") else 1
    right_axis = 1 if operation.attributes.get("transpose_rhs") else 0
    return _DimensionNumbers(
        left_contracting=(left_axis,),
        right_contracting=(right_axis,),
        left_free=(1 - left_axis,),
        right_free=(1 - right_axis,),
        output_order=(0, 1 - left_axis, 1, 1 - right_axis),
        left_batch=(),
        right_batch=(),
    )
