"""Kernels that use old operations with element types, ranks or operands that an old libtpu does not support."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu
from lowering import TILE, make_mosaic_text_case, make_random_floats, make_random_integers, make_value_case

BF16, F32, I32 = jnp.bfloat16, np.float32, np.int32


def make_scalar_reductions():
    x = make_random_floats()
    halves = make_random_floats(16, 128, dtype=BF16)
    rows = {
        "max": (lambda x, halves: x - jnp.max(x), x - x.max()),
        "any": (lambda x, halves: jnp.where(jnp.any(x > 3), x, 1), np.where((x > 3).any(), x, F32(1))),
        "sum": (lambda x, halves: x * 0 + jnp.sum(jnp.round(x)), np.full_like(x, x.round().sum())),
        "bf16": (lambda x, halves: jnp.full_like(halves, jnp.min(halves)), np.full_like(halves, halves.min())),
    }
    return make_value_case([x, halves], rows)


def make_narrow_float_functions():
    x = (abs(make_random_floats(16, 128)) + 0.5).astype(BF16)
    wide = x.astype(F32)
    references = {
        "sin": (jnp.sin, np.sin(wide)),
        "rsqrt": (lax.rsqrt, wide**-0.5),
        "floor": (jnp.floor, np.floor(wide)),
        "log1p": (jnp.log1p, np.log1p(wide)),
        "reciprocal": (pltpu.reciprocal, 1 / wide),
        "compare": (lambda x: jnp.where(x > 1, x, 0), np.where(wide > 1, wide, 0)),
    }
    rows = {name: (function, expected.astype(BF16)) for name, (function, expected) in references.items()}
    return make_value_case([x], rows, tolerance=2**-6)


def make_narrow_negation():
    """Return a bf16 `arith.negf`, which JAX emits for `logistic` when it lowers for an older libtpu."""
    x = make_random_floats(16, 128, dtype=BF16)
    return make_mosaic_text_case({"x": x}, {"arith.negf %x : !x": -x})


def make_narrow_integer_functions():
    x = make_random_integers(32, 128, dtype=np.int8)
    y = make_random_integers(32, 128, dtype=np.int8, seed=1)
    x[0, :2] = -128
    y[0, :2] = -128, 127
    unsigned = x.view(np.uint8)
    shifts = y.view(np.uint8) % 8
    rows = {
        "add": (lambda x, y, unsigned, shifts: x + y * y, x + y * y),
        "abs": (lambda x, y, unsigned, shifts: abs(x), abs(x)),
        "max": (lambda x, y, unsigned, shifts: jnp.maximum(x, y), np.maximum(x, y)),
        "unsigned min": (lambda x, y, unsigned, shifts: jnp.minimum(unsigned, shifts), np.minimum(unsigned, shifts)),
        "shift left": (lambda x, y, unsigned, shifts: unsigned << shifts, unsigned << shifts),
        "logical shift": (lambda x, y, unsigned, shifts: unsigned >> shifts, unsigned >> shifts),
        "arithmetic shift": (lambda x, y, unsigned, shifts: x >> 3, x >> 3),
        "select": (lambda x, y, unsigned, shifts: jnp.where(x != y, x, 7), np.where(x != y, x, np.int8(7))),
        "mask": (lambda x, y, unsigned, shifts: (x > y).astype(np.int8), (x > y).astype(np.int8)),
        "iota": (lambda *_: lax.broadcasted_iota(np.int8, x.shape, 1), np.tile(np.arange(128, dtype=np.int8), (32, 1))),
    }
    return make_value_case([x, y, unsigned, shifts], rows)


def make_narrow_permutations():
    x = make_random_floats(128, 128, dtype=BF16)
    indices = make_random_integers(128, 128) % 128
    gather = functools.partial(jnp.take_along_axis, axis=1, mode="promise_in_bounds")
    rows = {
        "roll": (lambda x, indices: pltpu.roll(x, 3, 1), np.roll(x, 3, 1)),
        "gather": (gather, np.take_along_axis(x, indices, 1)),
        "mask": (lambda x, indices: (indices > 64).T, (indices > 64).T),
        "argmax": (lambda x, indices: jnp.argmax(x, 1, keepdims=True), x.argmax(1, keepdims=True).astype(I32)),
    }
    return make_value_case([x, indices], rows)


def make_narrow_scalars():
    x = make_random_floats()
    words = make_random_integers(dtype=np.uint32)
    words[0, :2] = 2**32 - 1, 5
    rounded = x[0, 0].astype(BF16)
    rows = {
        "extend": (lambda x, words: x * x[0, 0].astype(BF16).astype(F32), x * rounded.astype(F32)),
        "broadcast": (
            lambda x, words: jnp.full((16, 128), words[0, 0].astype(np.int16)),
            np.full((16, 128), -1, np.int16),
        ),
        "max": (lambda x, words: jnp.full(TILE, jnp.maximum(words[0, 0], words[0, 1])), np.full(TILE, words[0, 0])),
        "min": (lambda x, words: jnp.full(TILE, jnp.minimum(words[0, 0], words[0, 1])), np.full(TILE, words[0, 1])),
    }
    return make_value_case([x, words], rows)


def make_integer_reductions():
    x = make_random_integers(8, 1024)
    x[0] = -1
    x[1, :2] = np.iinfo(I32).max, np.iinfo(I32).min
    x[2] &= 0xFFFF  # In this row the upper 16 bits are all 0, so the lower 16 bits decide the minimum and maximum.
    rows = {
        "sum": (lambda x: x.sum(1, keepdims=True), x.sum(1, keepdims=True, dtype=I32)),
        "max": (lambda x: x.max(1, keepdims=True), x.max(1, keepdims=True)),
        "min": (lambda x: x.min(1, keepdims=True), x.min(1, keepdims=True)),
        "total": (lambda x: x - x.sum(), x - x.sum(dtype=I32)),
    }
    return make_value_case([x], rows)


def make_rank_1_operands():
    matrix = make_random_floats(128, 128).round()
    vector = make_random_floats(128).round()
    indices = make_random_integers(128) % 128
    gather = functools.partial(jnp.take_along_axis, axis=0, mode="promise_in_bounds")
    rows = {
        "concatenate": (
            lambda matrix, vector, indices: jnp.concatenate([vector, -vector]),
            np.hstack([vector, -vector]),
        ),
        "gather": (lambda matrix, vector, indices: gather(vector, indices), vector[indices]),
        "matrix-vector": (lambda matrix, vector, indices: matrix @ vector, matrix @ vector),
        "vector-matrix": (lambda matrix, vector, indices: vector @ matrix, vector @ matrix),
    }
    return make_value_case([matrix, vector, indices], rows)


CASES = [
    make_scalar_reductions,
    make_narrow_float_functions,
    make_narrow_negation,
    make_narrow_integer_functions,
    make_narrow_permutations,
    make_narrow_scalars,
    make_integer_reductions,
    make_rank_1_operands,
]
