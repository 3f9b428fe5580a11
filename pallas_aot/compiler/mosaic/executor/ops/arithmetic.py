"""Handlers for constants and elementwise operations. Narrow float types are computed in f32 and rounded once."""

import functools
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_aot.compiler.mosaic.errors import make_unsupported_error
from pallas_aot.compiler.mosaic.executor.interpreter import Interpreter, OpRegistry
from pallas_aot.compiler.mosaic.executor.storage_types import (
    Array,
    encode_constant,
    from_f32,
    to_f32,
    to_signed,
    to_unsigned,
    wrap_to_storage,
)
from pallas_aot.compiler.mosaic.ir.nodes import ElementType, Operation

HANDLERS = OpRegistry()
# These attributes only permit optimizations. The exact result is always valid, so the handlers ignore them.
_OPTIMIZATION_FLAGS = "fastmath overflowFlags isExact"


def _compute_exp2(x: Array) -> Array:
    """Return `2**x`, exactly for integer `x`. XLA computes `exp2` through `exp`, which is inexact for those."""
    exponent = jnp.round(jnp.clip(jnp.nan_to_num(x), -250, 250))
    half_exponent = jnp.floor(exponent / 2)
    first_scale, second_scale = (
        lax.bitcast_convert_type((part.astype(np.int32) + 127) << 23, np.float32)
        for part in (half_exponent, exponent - half_exponent)
    )
    return lax.exp2(x - exponent) * first_scale * second_scale


def _is_less(a: Array, b: Array) -> Array:
    """Return whether `a` is less than `b`, where -0.0 is less than 0.0, as in IEEE 754's maximum and minimum."""
    return lax.lt(a, b) | (lax.eq(a, b) & jnp.signbit(a) & ~jnp.signbit(b))


# torch_xla's CPU device compiles with fast min/max, so `lax.max` and `lax.min` may drop a NaN. These selects do not.
def _compute_maximum(a: Array, b: Array) -> Array:
    return lax.select(_is_less(b, a) | lax.ne(a, a), a, b)


def _compute_minimum(a: Array, b: Array) -> Array:
    return lax.select(_is_less(a, b) | lax.ne(a, a), a, b)


_FLOAT_OPS: Mapping[str, Callable[..., Array]] = {
    "arith.addf": lax.add,
    "arith.subf": lax.sub,
    "arith.mulf": lax.mul,
    "arith.divf": lax.div,
    "arith.remf": lax.rem,
    "arith.negf": lax.neg,
    "arith.maximumf": _compute_maximum,
    "arith.minimumf": _compute_minimum,
    "math.absf": lax.abs,
    "math.atan2": lax.atan2,
    "math.ceil": lax.ceil,
    "math.cos": lax.cos,
    "math.erf": lax.erf,
    "math.exp": lax.exp,
    "math.exp2": _compute_exp2,
    "math.floor": lax.floor,
    "math.log": lax.log,
    "math.log2": lambda x: lax.log(x) / np.float32(np.log(2)),
    "math.log1p": lax.log1p,
    "math.powf": lax.pow,
    "math.round": lambda x: lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO),
    "math.roundeven": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "math.rsqrt": lax.rsqrt,
    "math.sin": lax.sin,
    "math.sqrt": lax.sqrt,
    "math.tan": lax.tan,
    "math.tanh": lax.tanh,
    "tpu.logistic": lax.logistic,
}
_SIGNED_OPS: Mapping[str, Callable[..., Array]] = {
    "arith.addi": lax.add,
    "arith.subi": lax.sub,
    "arith.muli": lax.mul,
    "arith.divsi": lax.div,
    "arith.remsi": lax.rem,
    "arith.maxsi": lax.max,
    "arith.minsi": lax.min,
    "arith.shli": lax.shift_left,
    "arith.shrsi": lax.shift_right_arithmetic,
    "math.absi": lax.abs,
}
_UNSIGNED_OPS: Mapping[str, Callable[..., Array]] = {
    "arith.divui": lax.div,
    "arith.remui": lax.rem,
    "arith.maxui": lax.max,
    "arith.minui": lax.min,
    "arith.shrui": lax.shift_right_logical,
    "math.ctpop": lax.population_count,
}
_BITWISE_OPS: Mapping[str, Callable[..., Array]] = {
    "arith.andi": lax.bitwise_and,
    "arith.ori": lax.bitwise_or,
    "arith.xori": lax.bitwise_xor,
}


def _apply_elementwise(
    function: Callable[..., Array],
    decode: Callable[[Array, ElementType], Array],
    encode: Callable[[Array, ElementType], Array],
    operation: Operation,
    *operands: Array,
) -> Array:
    """Apply `function` to operands that `decode` converts from storage, and convert the result back with `encode`."""
    element = operation.type.element
    return encode(function(*(decode(operand, element) for operand in operands)), element)


for _functions, _decode, _encode in (
    (_FLOAT_OPS, to_f32, from_f32),
    (_SIGNED_OPS, to_signed, wrap_to_storage),
    (_UNSIGNED_OPS, to_unsigned, wrap_to_storage),
    (_BITWISE_OPS, lambda stored, _: stored, wrap_to_storage),
):
    for _name, _function in _functions.items():
        HANDLERS.register_pure(_name, attributes=_OPTIMIZATION_FLAGS)(
            functools.partial(_apply_elementwise, _function, _decode, _encode)
        )


@HANDLERS.register_pure("arith.constant", attributes="value")
def _emit_constant(operation: Operation) -> Array:
    stored = encode_constant(operation.attributes["value"], operation.type.element)
    shape = operation.type.static_shape
    if stored.ndim:
        return jnp.asarray(stored.reshape(shape))
    return lax.broadcast(stored, shape) if shape else stored[()]


@HANDLERS.register_pure("arith.select")
def _select(_: Operation, condition: Array, if_true: Array, if_false: Array) -> Array:
    return lax.select(condition, if_true, if_false)


@HANDLERS.register_pure("math.ctlz")
def _count_leading_zeros(operation: Operation, x: Array) -> Array:
    element = operation.type.element
    return wrap_to_storage(lax.clz(to_unsigned(x, element)) - max(8 - element.bits, 0), element)


@HANDLERS.register("arith.mulsi_extended", "arith.mului_extended")
def _multiply_extended(_: Interpreter, operation: Operation, *factors: Array) -> list[Array]:
    """Return the low and high 32 bits of the product.

    JAX has 64-bit types disabled, so each factor is split into 16-bit halves.
    """
    element = operation.type.element
    if element.bits != 32:
        raise make_unsupported_error(operation, f"the executor supports only 32-bit factors, not {element.name}")
    x, y = (to_unsigned(factor, element) for factor in factors)
    (x_high, x_low), (y_high, y_low) = ((factor >> 16, factor & 0xFFFF) for factor in (x, y))
    middle = x_high * y_low + (x_low * y_low >> 16)
    high = x_high * y_high + (middle >> 16) + (x_low * y_high + (middle & 0xFFFF) >> 16)
    if operation.name == "arith.mulsi_extended":  # As an unsigned number, a negative factor is 2**32 too large.
        high -= (x >> 31) * y + (y >> 31) * x
    return [wrap_to_storage(x * y, element), wrap_to_storage(high, element)]


@HANDLERS.register_pure("tpu.reduce_precision", attributes="exponent_bits mantissa_bits")
def _reduce_precision(operation: Operation, x: Array) -> Array:
    bits = (operation.get_attribute(name, int) for name in ("exponent_bits", "mantissa_bits"))
    return from_f32(lax.reduce_precision(to_f32(x, operation.type.element), *bits), operation.type.element)


@HANDLERS.register_pure("tpu.reciprocal", attributes="approx full_range")
def _compute_reciprocal(operation: Operation, x: Array) -> Array:
    """Return the exact reciprocal, even if the attribute `approx` allows a TPU to approximate it."""
    return from_f32(1 / to_f32(x, operation.type.element), operation.type.element)


@HANDLERS.register_pure("tpu.weird")
def _is_not_finite(operation: Operation, x: Array) -> Array:
    return ~lax.is_finite(to_f32(x, operation.operands[0].type.element))


@HANDLERS.register_pure("tpu.assume_multiple", attributes="multiple")
def _assume_multiple(_: Operation, x: Array) -> Array:
    return x


# Indexed by the predicate of `arith.cmpi`: eq, ne, slt, sle, sgt, sge, ult, ule, ugt, uge.
_INTEGER_PREDICATES = (
    *((compare, to_signed) for compare in (lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge)),
    *((compare, to_unsigned) for compare in (lax.lt, lax.le, lax.gt, lax.ge)),
)


@HANDLERS.register_pure("arith.cmpi", attributes="predicate")
def _compare_integers(operation: Operation, left: Array, right: Array) -> Array:
    compare, decode = _INTEGER_PREDICATES[operation.get_attribute("predicate", int)]
    element = operation.operands[0].type.element
    return compare(decode(left, element), decode(right, element))


# Indexed by the predicate of `arith.cmpf`. For a NaN, an ordered comparison is false and an unordered one is true.
_FLOAT_PREDICATES: tuple[Callable[[Array, Array], Array], ...] = (
    lambda a, b: jnp.zeros(a.shape, bool),  # false
    lax.eq,  # oeq
    lax.gt,  # ogt
    lax.ge,  # oge
    lax.lt,  # olt
    lax.le,  # ole
    lax.ne,  # one: Pallas emits this predicate for `!=` and `isnan`, and a TPU evaluates it as une.
    lambda a, b: lax.eq(a, a) & lax.eq(b, b),  # ord
    lambda a, b: ~(lax.lt(a, b) | lax.gt(a, b)),  # ueq
    lambda a, b: ~lax.le(a, b),  # ugt
    lambda a, b: ~lax.lt(a, b),  # uge
    lambda a, b: ~lax.ge(a, b),  # ult
    lambda a, b: ~lax.gt(a, b),  # ule
    lax.ne,  # une
    lambda a, b: lax.ne(a, a) | lax.ne(b, b),  # uno
    lambda a, b: jnp.ones(a.shape, bool),  # true
)


@HANDLERS.register_pure("arith.cmpf", attributes="predicate fastmath")
def _compare_floats(operation: Operation, left: Array, right: Array) -> Array:
    element = operation.operands[0].type.element
    return _FLOAT_PREDICATES[operation.get_attribute("predicate", int)](to_f32(left, element), to_f32(right, element))
