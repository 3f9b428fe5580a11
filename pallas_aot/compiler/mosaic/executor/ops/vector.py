"""Handlers that rearrange the elements of vectors: broadcasts, reshapes, slices, rotations and gathers."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.interpreter import OpRegistry
from pallas_aot.compiler.mosaic.executor.storage_types import Array, wrap_to_storage
from pallas_aot.compiler.mosaic.ir.nodes import Operation

HANDLERS = OpRegistry()


@HANDLERS.register_pure("vector.broadcast")
def _broadcast_vector(operation: Operation, x: Array) -> Array:
    shape = operation.type.static_shape
    return lax.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


@HANDLERS.register_pure("vector.shape_cast", "tpu.reshape")
def _reshape_vector(operation: Operation, x: Array) -> Array:
    return lax.reshape(x, operation.type.static_shape)


@HANDLERS.register_pure("vector.transpose", "tpu.transpose", attributes="permutation")
def _transpose_vector(operation: Operation, x: Array) -> Array:
    return lax.transpose(x, operation.get_integers("permutation"))


@HANDLERS.register_pure("vector.extract", attributes="static_position")
def _extract_element(operation: Operation, x: Array, *dynamic_position: Array) -> Array:
    if dynamic_position:
        raise make_unsupported_error(operation, "the executor does not support extraction at a dynamic position")
    return x[operation.get_integers("static_position")]


@HANDLERS.register_pure("vector.extract_strided_slice", attributes="offsets sizes strides")
def _slice_vector(operation: Operation, x: Array) -> Array:
    ranges = zip(*map(operation.get_integers, ("offsets", "sizes", "strides")))
    return x[tuple(slice(offset, offset + size * stride, stride) for offset, size, stride in ranges)]


@HANDLERS.register_pure("tpu.concatenate", attributes="dimension")
def _concatenate_vectors(operation: Operation, *parts: Array) -> Array:
    return lax.concatenate(parts, operation.get_attribute("dimension", int))


@HANDLERS.register_pure("tpu.repeat", attributes="dimension times")
def _tile_vector(operation: Operation, x: Array) -> Array:
    """Concatenate copies of the entire vector. Despite its name, `tpu.repeat` is `np.tile`, not `np.repeat`."""
    return lax.concatenate([x] * operation.get_attribute("times", int), operation.get_attribute("dimension", int))


@HANDLERS.register_pure("tpu.iota", attributes="dimensions")
def _emit_iota(operation: Operation) -> Array:
    """Return each element's row-major linear index within the attribute `dimensions`."""
    shape = operation.type.static_shape
    linear_indices = jnp.zeros(operation.type.static_shape, np.int32)
    for dimension in operation.get_integers("dimensions"):
        linear_indices = linear_indices * shape[dimension] + lax.broadcasted_iota(np.int32, shape, dimension)
    return wrap_to_storage(linear_indices, operation.type.element)


@HANDLERS.register_pure("tpu.dynamic_rotate", attributes="dimension stride stride_dimension")
def _rotate_vector(operation: Operation, x: Array, amount: Array) -> Array:
    dimension = operation.get_attribute("dimension", int)
    if "stride" not in operation.attributes:
        return jnp.roll(x, amount, dimension)
    rows = lax.broadcasted_iota(np.int32, x.shape, operation.get_attribute("stride_dimension", int))
    source_indices = (
        lax.broadcasted_iota(np.int32, x.shape, dimension) - amount - operation.get_attribute("stride", int) * rows
    )
    return jnp.take_along_axis(x, source_indices % x.shape[dimension], dimension, mode="promise_in_bounds")


@HANDLERS.register_pure("tpu.dynamic_gather", attributes="dimensions")
def _gather_elements(operation: Operation, x: Array, indices: Array) -> Array:
    """Gather by row-major linear indices into the attribute `dimensions`. Out-of-range indices wrap around."""
    dimensions = operation.get_integers("dimensions")
    sizes = [x.shape[dimension] for dimension in dimensions]
    indices_by_axis = dict(zip(dimensions, jnp.unravel_index(indices.astype(np.int32) % math.prod(sizes), sizes)))
    source_indices = (
        indices_by_axis[axis] if axis in indices_by_axis else lax.broadcasted_iota(np.int32, indices.shape, axis) % size
        for axis, size in enumerate(x.shape)
    )
    return x.at[tuple(source_indices)].get(mode="promise_in_bounds")
