"""Handlers that change the element type: conversions, bitcasts and packing."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.interpreter import OpRegistry
from pallas_aot.compiler.mosaic.executor.storage_types import (
    Array,
    from_f32,
    reinterpret_bits,
    to_f32,
    to_signed,
    to_unsigned,
    wrap_to_storage,
)
from pallas_aot.compiler.mosaic.ir.nodes import ElementType, Operation

HANDLERS = OpRegistry()
_RANDOM_BIT_COUNT = 23  # The number of bits of each random word that stochastic rounding uses.


def _get_source_element(operation: Operation) -> ElementType:
    return operation.operands[0].type.element


@HANDLERS.register_pure("arith.extf", "arith.truncf", attributes="fastmath")
def _convert_float_to_float(operation: Operation, x: Array) -> Array:
    return from_f32(to_f32(x, _get_source_element(operation)), operation.type.element)


@HANDLERS.register_pure("arith.extsi", "arith.trunci", "arith.index_cast", attributes="overflowFlags")
def _resize_signed(operation: Operation, x: Array) -> Array:
    return wrap_to_storage(to_signed(x, _get_source_element(operation)), operation.type.element)


@HANDLERS.register_pure("arith.extui", attributes="nonNeg")
def _resize_unsigned(operation: Operation, x: Array) -> Array:
    return wrap_to_storage(to_unsigned(x, _get_source_element(operation)), operation.type.element)


@HANDLERS.register_pure("arith.sitofp", "arith.uitofp", attributes="nonNeg")
def _convert_integer_to_float(operation: Operation, x: Array) -> Array:
    decode = to_signed if operation.name == "arith.sitofp" else to_unsigned
    return from_f32(
        lax.convert_element_type(decode(x, _get_source_element(operation)), np.float32), operation.type.element
    )


@HANDLERS.register_pure("arith.fptosi", "arith.fptoui")
def _convert_float_to_integer(operation: Operation, x: Array) -> Array:
    """Convert as XLA does: round toward zero, saturate, and map NaN to 0."""
    element = operation.type.element
    is_signed = operation.name == "arith.fptosi"
    integers = lax.convert_element_type(to_f32(x, _get_source_element(operation)), np.int32 if is_signed else np.uint32)
    if element.bits < 32:
        lowest = -(2 ** (element.bits - 1)) if is_signed else 0
        integers = jnp.clip(integers, lowest, lowest + 2**element.bits - 1)
    return wrap_to_storage(integers, element)


@HANDLERS.register_pure("arith.bitcast", "tpu.bitcast")
def _emit_bitcast(operation: Operation, x: Array) -> Array:
    return reinterpret_bits(x, _get_source_element(operation), operation.type.element)


def _get_packed_type(operation: Operation, attribute_name: str) -> ElementType:
    packed_type = operation.attributes[attribute_name]
    if not isinstance(packed_type, ElementType):
        raise make_unsupported_error(operation, f"the executor does not support the packed type {packed_type}")
    return packed_type


@HANDLERS.register_pure("tpu.pack_elementwise", attributes="target_type")
def _pack_elements(operation: Operation, *sources: Array) -> Array:
    """Pack one element of each source into each word, with the first source in the low bits."""
    packed_type = _get_packed_type(operation, "target_type")
    narrow_values = (
        from_f32(x, packed_type) if packed_type.kind == "float" else wrap_to_storage(x, packed_type) for x in sources
    )
    fields = (
        to_unsigned(x, packed_type).astype(np.uint32) << index * packed_type.bits
        for index, x in enumerate(narrow_values)
    )
    return wrap_to_storage(functools.reduce(lax.bitwise_or, fields), operation.type.element)


@HANDLERS.register_pure("tpu.unpack_elementwise", attributes="source_type index")
def _unpack_element(operation: Operation, words: Array) -> Array:
    packed_type = _get_packed_type(operation, "source_type")
    element = operation.type.element
    if element.bits != _get_source_element(operation).bits:
        raise make_unsupported_error(
            operation, f"the executor cannot unpack words of {_get_source_element(operation).name} as {element.name}"
        )
    narrow_values = wrap_to_storage(words >> operation.get_attribute("index", int) * packed_type.bits, packed_type)
    if packed_type.kind == "float":
        return from_f32(to_f32(narrow_values, packed_type), element)
    return wrap_to_storage(narrow_values, element)


@HANDLERS.register_pure("tpu.stochastic_convert")
def _round_stochastically(operation: Operation, x: Array, random_bits: Array) -> Array:
    """Round to one of the two adjacent representable values, with a probability that grows with its proximity.

    A TPU may choose the other value for the same random bits.
    """
    element = operation.type.element
    nearest = from_f32(x, element)
    # Incrementing the bits of a float gives the next float away from zero.
    toward_zero = jnp.where(abs(to_f32(nearest, element)) > abs(x), nearest - 1, nearest)
    low = abs(to_f32(toward_zero, element))
    high = abs(to_f32(toward_zero + 1, element))
    uniform_sample = (random_bits & (2**_RANDOM_BIT_COUNT - 1)).astype(np.float32) / 2**_RANDOM_BIT_COUNT
    return jnp.where(uniform_sample * (high - low) < abs(x) - low, toward_zero + 1, toward_zero)
