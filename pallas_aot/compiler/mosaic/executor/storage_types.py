"""The storage dtype of each Mosaic element type, and conversions to and from it.

Booleans and f32 are stored as themselves, and every other type as a signed integer with the same bits. Otherwise XLA's
CPU backend would widen an entire bf16 buffer to update a part of it, and would change the bits of NaNs and subnormals
that a kernel only copies. Types narrower than 8 bits are sign-extended to int8.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.ir.nodes import ELEMENT_TYPES, ElementType

Array: TypeAlias = jax.Array

F32 = ELEMENT_TYPES["f32"]
BF16 = ELEMENT_TYPES["bf16"]

# This word is NaN both as one f32 and as two bf16. As an integer it is negative, and no small multiple of it wraps
# around to a valid index.
_UNINITIALIZED_WORD = np.uint32(0xFFC1FFC1)
_STICKY_BITS_MASK = 2 ** (23 - 6) - 1  # The f32 mantissa bits below the six most significant ones.


def get_storage_dtype(element: ElementType) -> np.dtype:
    """Return the dtype of the arrays that hold values of type `element`."""
    return np.dtype(element.dtype if element.kind == "bool" or element == F32 else f"int{max(element.bits, 8)}")


def wrap_to_storage(integers: Array, element: ElementType) -> Array:
    """Truncate integers of any dtype to the bit width of `element`, and return them in its storage dtype."""
    if element.kind == "bool":
        return integers if integers.dtype == bool else (integers & 1) != 0
    if element == F32:
        return lax.bitcast_convert_type(integers, np.float32)
    if integers.dtype != get_storage_dtype(element):
        integers = lax.convert_element_type(integers, get_storage_dtype(element))
    unused_bit_count = 8 - element.bits
    return (integers << unused_bit_count) >> unused_bit_count if unused_bit_count > 0 else integers


def to_signed(stored: Array, element: ElementType) -> Array:
    """Interpret stored integers as signed. A true boolean is -1, as for MLIR's `i1`."""
    return -stored.astype(np.int8) if element.kind == "bool" else stored


def to_unsigned(stored: Array, element: ElementType) -> Array:
    """Return the bits of stored values of any type as zero-extended unsigned integers."""
    if element.kind == "bool":
        return stored.astype(np.uint8)
    bits = lax.bitcast_convert_type(stored, np.dtype(f"uint{max(element.bits, 8)}"))
    return bits & np.uint8(2**element.bits - 1) if element.bits < 8 else bits


def from_array(array: Array, element: ElementType) -> Array:
    """Bitcast `array`, whose dtype has the bit width of `element`, to the storage dtype."""
    if array.dtype == get_storage_dtype(element):
        return array
    if element.bits >= 8:
        return lax.bitcast_convert_type(array, get_storage_dtype(element))
    return lax.bitcast_convert_type(array, jnp.dtype(f"int{element.bits}")).astype(np.int8)


def to_array(stored: Array, element: ElementType, dtype: np.dtype) -> Array:
    """Bitcast stored values to `dtype`, which has the bit width of `element`."""
    if stored.dtype == dtype:
        return stored
    if element.bits < 8:
        stored = lax.convert_element_type(stored, jnp.dtype(f"int{element.bits}"))
    return lax.bitcast_convert_type(stored, dtype)


def to_f32(stored: Array, element: ElementType) -> Array:
    """Convert stored floats of type `element` to float32."""
    if element == F32:
        return stored
    return lax.convert_element_type(to_array(stored, element, jnp.dtype(element.dtype)), np.float32)


def from_f32(values: Array, element: ElementType) -> Array:
    """Convert float32 values to stored floats of type `element`, rounding to nearest even."""
    if element == F32:
        return values
    if element.bits <= 8:
        # XLA's CPU backend converts f32 to a float of 8 bits or fewer through f16, so it rounds twice. Rounding to odd
        # first keeps the result correct.
        bits = lax.bitcast_convert_type(values, np.int32)
        rounded_to_odd = ((bits & _STICKY_BITS_MASK) + _STICKY_BITS_MASK | bits) & ~_STICKY_BITS_MASK
        values = lax.bitcast_convert_type(rounded_to_odd, np.float32)
    return from_array(lax.convert_element_type(values, jnp.dtype(element.dtype)), element)


def encode_constant(value: object, element: ElementType) -> np.ndarray:
    """Convert a Python number, or a sequence of them, to stored values of type `element`."""
    array = np.array(value).astype(jnp.dtype(element.dtype))
    if element.bits in (2, 4):
        return array.view(jnp.dtype(f"int{element.bits}")).astype(np.int8)
    return array.view(get_storage_dtype(element))


_uses_alternate_fill = contextvars.ContextVar("uses_alternate_fill", default=False)


@contextlib.contextmanager
def use_alternate_fill() -> Iterator[None]:
    """Fill uninitialized memory with an ordinary value in the kernels that are translated inside the block.

    An output element that differs between a run with each fill derives from uninitialized memory.
    """
    token = _uses_alternate_fill.set(True)
    try:
        yield
    finally:
        _uses_alternate_fill.reset(token)


def make_uninitialized(element: ElementType, shape: Sequence[int] = ()) -> Array:
    """Return the contents of uninitialized memory: NaN if the type has one, or else a large negative value."""
    if _uses_alternate_fill.get():
        # A boolean's usual fill is true. XLA would simplify a product with a float of 0 or 1.
        fill_value = encode_constant(3 if element.kind == "float" else int(element.bits > 1), element)
    elif element.bits == 32:
        fill_value = _UNINITIALIZED_WORD.view(get_storage_dtype(element))
    elif element.kind == "float":
        fill_value = encode_constant(np.nan if element.bits > 4 else -np.inf, element)
    else:
        fill_value = encode_constant(-(2 ** (element.bits - 1)), element)
    return lax.broadcast(fill_value, tuple(shape))


def reinterpret_bits(stored: Array, source_type: ElementType, target_type: ElementType) -> Array:
    """Bitcast stored values from the element type `source_type` to `target_type`.

    If the bit widths differ, adjacent rows are packed into one word, with the first row in the low bits.
    """
    if source_type.bits == target_type.bits:
        if get_storage_dtype(source_type) == get_storage_dtype(target_type):
            return stored
        return lax.bitcast_convert_type(stored, get_storage_dtype(target_type))
    *leading, rows, columns = stored.shape
    words = to_unsigned(stored, source_type).astype(np.uint32)
    if source_type.bits < target_type.bits:
        packing = target_type.bits // source_type.bits
        words = words.reshape(*leading, rows // packing, packing, columns)
        packed = sum(
            lax.index_in_dim(words, row, words.ndim - 2, False) << row * source_type.bits for row in range(packing)
        )
        return wrap_to_storage(packed, target_type)
    shifts = np.arange(0, source_type.bits, target_type.bits, dtype=np.uint32)[:, None]
    return wrap_to_storage((words[..., None, :] >> shifts).reshape(*leading, rows * len(shifts), columns), target_type)
