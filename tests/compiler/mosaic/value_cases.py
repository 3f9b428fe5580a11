"""Test kernels for vector computations, with expected outputs from NumPy."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from lowering import (
    IN_SMEM,
    IS_NEWEST_JAX,
    IS_OLD_JAX,
    TILE,
    Case,
    make_int32_array,
    make_mosaic_text_case,
    make_random_floats,
    make_random_integers,
    make_value_case,
    to_shape_struct,
)

BF16 = jnp.bfloat16
F8 = jnp.float8_e4m3fn
F32 = np.float32
I32 = np.int32
U32 = np.uint32


def make_float_function_case():
    x = make_random_floats() * 3
    y = abs(make_random_floats(seed=1)) + 0.5
    names = ["abs", "ceil", "cos", "exp", "exp2", "floor", "negative", "sin", "tan", "tanh"]
    checks = {name: (lambda x, y, name=name: getattr(jnp, name)(x), getattr(np, name)(x)) for name in names}
    for name in "log", "log1p", "sqrt":
        checks[name] = lambda x, y, name=name: getattr(jnp, name)(y), getattr(np, name)(y)
    for name in "add", "subtract", "multiply", "divide", "maximum", "minimum":
        checks[name] = getattr(jnp, name), getattr(np, name)(x, y)
    checks["rem"] = lax.rem, np.fmod(x, y)
    checks["pow"] = lambda x, y: y**x, y**x
    checks["rsqrt"] = lambda x, y: lax.rsqrt(y), 1 / np.sqrt(y)
    checks["reciprocal"] = lambda x, y: pl.reciprocal(y, approx=True), 1 / y
    return make_value_case([x, y], checks, tolerance=1e-5)


def make_special_float_case():
    values = np.array([np.nan, np.inf, -np.inf, 0, 0.5, 1.5, -2.5, 1 + 2**-8, 1 + 3 * 2**-8, 3e9, -3e9], F32)
    x, y = (np.random.default_rng(seed).choice(values, TILE) for seed in (0, 1))
    names = "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "maximum"
    checks = {name: (getattr(jnp, name), getattr(np, name)(x, y)) for name in names}
    with np.errstate(invalid="ignore"):
        checks["bf16 sum"] = lambda x, y: x.astype(BF16) + y.astype(BF16), x.astype(BF16) + y.astype(BF16)
    away_from_zero = np.copysign(np.floor(abs(x).astype(np.float64) + 0.5), x).astype(F32)
    saturated = np.clip(np.nan_to_num(x.astype(np.float64)), -(2**31), 2**31 - 1).astype(I32)
    checks |= {
        "max of columns": (lambda x, y: x.max(0, keepdims=True), x.max(0, keepdims=True)),
        "min of rows": (lambda x, y: x.min(1, keepdims=True), x.min(1, keepdims=True)),
        "isnan": (lambda x, y: jnp.isnan(x), np.isnan(x)),
        "isfinite": (lambda x, y: jnp.isfinite(x), np.isfinite(x)),
        "round": (lambda x, y: lax.round(x), away_from_zero),
        "round to even": (lambda x, y: jnp.round(x), np.rint(x)),
        "select": (lambda x, y: jnp.where(x > 0, x, y), np.where(x > 0, x, y)),
        "to int32": (lambda x, y: x.astype(I32), saturated),
        "rounding to bf16 is kept": (lambda x, y: x.astype(BF16).astype(F32), x.astype(BF16).astype(F32)),
    }
    return make_value_case([x, y], checks)


def make_signed_zero_case():
    x, y = (np.random.default_rng(seed).choice(np.array([0.0, -0.0], F32), TILE) for seed in (0, 1))
    # The reciprocal of a zero is an infinity of the same sign.
    checks = {
        "maximum": (lambda x, y: 1 / jnp.maximum(x, y), np.where(np.signbit(x) & np.signbit(y), F32("-inf"), np.inf)),
        "minimum": (lambda x, y: 1 / jnp.minimum(x, y), np.where(np.signbit(x) | np.signbit(y), F32("-inf"), np.inf)),
    }
    return make_value_case([x, y], checks)


def make_integer_function_case():
    a = make_random_integers()
    b = make_random_integers(seed=1) >> 20 | 1
    n = make_random_integers(seed=2) & 31
    u = a.view(U32)
    v = b.view(U32)
    names = ["add", "subtract", "multiply", "maximum", "minimum", "bitwise_and", "bitwise_or", "bitwise_xor"]
    names += ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
    checks = {name: (lambda a, b, n, name=name: getattr(jnp, name)(a, b), getattr(np, name)(a, b)) for name in names}
    for name in "maximum", "minimum", "less", "less_equal", "greater", "greater_equal":
        checks[f"unsigned {name}"] = (
            lambda a, b, n, name=name: getattr(jnp, name)(a.astype(U32), b.astype(U32)),
            getattr(np, name)(u, v),
        )
    bit_lengths = np.vectorize(int.bit_length)((u >> n.view(U32)).astype(object))
    checks |= {
        "div": (lambda a, b, n: lax.div(a, b), (a - np.fmod(a, b)) // b),
        "rem": (lambda a, b, n: lax.rem(a, b), np.fmod(a, b)),
        "unsigned div": (lambda a, b, n: lax.div(a.astype(U32), b.astype(U32)), u // v),
        "unsigned rem": (lambda a, b, n: lax.rem(a.astype(U32), b.astype(U32)), u % v),
        "abs": (lambda a, b, n: abs(a), abs(a)),
        "left": (lambda a, b, n: lax.shift_left(a, n), a << n),
        "right": (lambda a, b, n: lax.shift_right_arithmetic(a, n), a >> n),
        "logical right": (lambda a, b, n: lax.shift_right_logical(a, n), (u >> n.view(U32)).view(I32)),
        "popcount": (lambda a, b, n: lax.population_count(a), np.bitwise_count(u).astype(I32)),
        "clz": (lambda a, b, n: lax.clz(lax.shift_right_logical(a, n)), (32 - bit_lengths).astype(I32)),
        "masks": (lambda a, b, n: ~(a > 0) & (b > 0) | (n == 3), ~(a > 0) & (b > 0) | (n == 3)),
        "to f32": (lambda a, b, n: a.astype(F32), a.astype(F32)),
    }
    return make_value_case([a, b, n], checks)


def make_narrow_type_case():
    words = make_random_integers()
    x = make_random_floats(32, 128) * 20
    nibbles = make_random_integers(64, 128, dtype=jnp.int4)
    halves = make_random_floats(16, 128, dtype=BF16)
    bytes_by_row = words.view(np.int8).reshape(8, 128, 4).swapaxes(1, 2).reshape(32, 128)
    pairs = halves.view(np.uint16).astype(U32)
    fields = (nibbles.astype(I32).view(U32) & 15).reshape(8, 8, 128) << np.arange(0, 32, 4, dtype=U32)[:, None]
    checks = {
        "int8": (lambda w, x, n, h: w.astype(np.int8), words.astype(np.int8)),
        "int4": (lambda w, x, n, h: w.astype(jnp.int4), (words << 28 >> 28).astype(jnp.int4)),
        "from int4": (lambda w, x, n, h: n.astype(I32), nibbles.astype(I32)),
        "from uint8": (lambda w, x, n, h: w.astype(np.uint8).astype(I32), words & 255),
        "fp8": (lambda w, x, n, h: x.astype(F8), x.astype(F8)),
        "from fp8": (lambda w, x, n, h: x.astype(jnp.float8_e5m2).astype(F32), x.astype(jnp.float8_e5m2).astype(F32)),
        "bits of f32": (lambda w, x, n, h: pltpu.bitcast(x, I32), x.view(I32)),
        "split words": (lambda w, x, n, h: pltpu.bitcast(w, np.int8), bytes_by_row),
        "join bf16": (lambda w, x, n, h: pltpu.bitcast(h, U32), pairs[::2] | pairs[1::2] << 16),
        "join int4": (lambda w, x, n, h: pltpu.bitcast(n, U32), fields.sum(1, dtype=U32)),
        "moving bf16 keeps its bits": (lambda w, x, n, h: pltpu.bitcast(pltpu.bitcast(w, BF16)[:8], I32), words[:4]),
    }
    return make_value_case([words, x, nibbles, halves], checks)


def make_shape_operation_case():
    x = make_random_floats()
    indices = make_random_integers() & 127
    strided = np.stack([np.roll(row, 3 + 2 * index) for index, row in enumerate(x)])
    checks = {
        "broadcast": (lambda x, i: jnp.broadcast_to(x[2:3], TILE), np.tile(x[2], (8, 1))),
        "scalar": (lambda x, i: jnp.full(TILE, x[3, 5]), np.full(TILE, x[3, 5])),
        "reshape": (lambda x, i: x.reshape(2, 4, 128), x.reshape(2, 4, 128)),
        "transpose": (lambda x, i: x.T, x.T),
        "concatenate": (lambda x, i: jnp.concatenate([x, x[:, :5]], 1), np.hstack([x, x[:, :5]])),
        "repeat": (lambda x, i: pltpu.repeat(x, 2, 0) if IS_OLD_JAX else jnp.tile(x, (2, 1)), np.tile(x, (2, 1))),
        "iota": (lambda x, i: lax.broadcasted_iota(I32, TILE, 0), np.indices(TILE, I32)[0]),
        "roll": (lambda x, i: pltpu.roll(x, i[0, 0], 1), np.roll(x, indices[0, 0], 1)),
        "strided roll": (lambda x, i: pltpu.roll(x, 3, 1, stride=2, stride_axis=0), strided),
        "gather lanes": (lambda x, i: jnp.take_along_axis(x, i, 1), np.take_along_axis(x, indices, 1)),
        "gather rows": (lambda x, i: jnp.take_along_axis(x, i & 7, 0), np.take_along_axis(x, indices & 7, 0)),
    }
    return make_value_case([x, indices], checks)


def make_reduction_case():
    x = make_random_floats()
    y = make_random_floats(16, 128, seed=1)
    int8_values = make_random_integers(32, 128, dtype=np.int8)
    int32_values = int8_values.astype(I32)
    rounded = x.astype(BF16).astype(F32)

    def multiply_transposed(left, right, dtype=F32):
        return lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=dtype)

    def multiply_batched(x, y, b):
        return jnp.einsum("bmk,bnk->bmn", x.reshape(2, 4, 128), y.reshape(2, 8, 128))

    checks = {
        "sum": (lambda x, y, b: x.sum(1, keepdims=True), x.sum(1, keepdims=True)),
        "max": (lambda x, y, b: x.max(0, keepdims=True), x.max(0, keepdims=True)),
        "min": (lambda x, y, b: x.min(1, keepdims=True), x.min(1, keepdims=True)),
        "integer max": (lambda x, y, b: b.astype(I32).max(0, keepdims=True), int32_values.max(0, keepdims=True)),
        "argmax": (lambda x, y, b: jnp.argmax(x, 1, keepdims=True), x.argmax(1, keepdims=True).astype(I32)),
        "argmin": (lambda x, y, b: jnp.argmin(x, 1, keepdims=True), x.argmin(1, keepdims=True).astype(I32)),
        "matmul": (lambda x, y, b: x[:, :16] @ y, x[:, :16] @ y),
        "transposed": (lambda x, y, b: multiply_transposed(x, y), x @ y.T),
        "bf16": (lambda x, y, b: multiply_transposed(x.astype(BF16), x.astype(BF16)), rounded @ rounded.T),
        "int8": (lambda x, y, b: multiply_transposed(b, b, I32) & 1023, int32_values @ int32_values.T & 1023),
        "batched": (multiply_batched, x.reshape(2, 4, 128) @ y.reshape(2, 8, 128).swapaxes(1, 2)),
    }
    return make_value_case([x, y, int8_values], checks, tolerance=2e-5)


def make_mosaic_only_case():
    """Cover operations and attributes that Pallas may never emit, using Mosaic text."""
    x = make_random_floats()
    y = make_random_floats(seed=1)
    w = make_random_integers()
    n = make_random_integers(dtype=jnp.int4)
    x[0, :3] = np.nan, 300, -300
    y[0, 3] = np.nan
    square = make_random_floats(8, 8)
    integer_values = np.arange(-512, 512, dtype=F32).reshape(TILE) // 5
    rounded = square.astype(BF16).astype(F32)
    finite = np.nan_to_num(x)
    unordered = np.isnan(x) | np.isnan(y)
    comparisons = {"eq": x == y, "gt": x > y, "ge": x >= y, "lt": x < y, "le": x <= y, "ne": x != y}
    comparisons = {"false": x < x, "true": ~(x < x), "ord": ~unordered, "uno": unordered} | {
        f"u{name}": expected | unordered for name, expected in comparisons.items()
    }
    checks = {
        f"%t = arith.cmpf {name}, %x, %y : !x\narith.extui %t : vector<8x128xi1> to !out": expected.astype(I32)
        for name, expected in comparisons.items()
    }
    switch = """%t = arith.constant {} : index
        scf.index_switch %t -> !x case 1 {{ scf.yield %integers : !x }} case 5 {{ scf.yield %y : !x }} \
            default {{ scf.yield %x : !x }}"""
    matmul = '"tpu.matmul"(%s, %s, %s) {{{}, transpose_lhs_hint = false}} : (!s, !s, !s) -> !out'
    if IS_OLD_JAX:
        matmul = matmul.replace(", transpose_lhs_hint = false", "")
    checks |= {
        "arith.negf %x : !x": -x,
        switch.format(5): y,
        switch.format(2): x,
        "math.atan2 %x, %y : !x": np.arctan2(x, y),
        "math.erf %x : !x": np.vectorize(math.erf)(x).astype(F32),
        "%t = math.exp2 %integers : !x\narith.bitcast %t : !x to !out": np.exp2(integer_values).view(I32),
        "arith.uitofp %w : !w to !out": w.view(U32).astype(F32),
        "arith.fptoui %x : !x to !out": np.clip(finite, 0, 255).astype(np.uint8),
        "arith.fptosi %x : !x to !out": np.clip(finite, -8, 7).astype(I32).astype(jnp.int4),
        "arith.muli %n, %n : !n": (n.astype(I32) ** 2 << 28 >> 28).astype(jnp.int4),
        "arith.extui %n : !n to !out": n.astype(I32) & 15,
        "%t = arith.bitcast %n : !n to vector<8x128xf4E2M1FN>\narith.extf %t : vector<8x128xf4E2M1FN> to !out": (
            (n.astype(np.int8) & 15).view(jnp.float4_e2m1fn).astype(F32)
        ),
        "arith.constant dense<[[1, -2], [3, 4]]> : !out": np.array([[1, -2], [3, 4]], I32),
        "vector.transpose %w, [1, 0] : !w to !out": w.T,
        '"tpu.reshape"(%w) : (!w) -> !out': w.reshape(4, 256),
        '"tpu.iota"() {dimensions = array<i32: 1, 0>} : () -> !out': np.arange(12, dtype=I32).reshape(3, 4).T,
        '"tpu.dynamic_gather"(%x, %w) {dimensions = array<i32: 0, 1>} : (!x, !w) -> !out': x.ravel()[w % 1024],
        "%t = arith.constant dense<-1> : !out\nvector.multi_reduction <minui>, %w, %t [0] : !w to !out": (
            w.view(U32).min(0)
        ),
        matmul.format("transpose_rhs = true"): square @ square.T + square,
        matmul.format("precision = #tpu.contract_precision<bf16>"): rounded @ rounded + square,
    }
    return make_mosaic_text_case(
        {"x": x, "y": y, "w": w, "n": n, "s": square, "integers": integer_values}, checks, tolerance=1e-6
    )


def make_packing_case():
    x = make_random_floats()
    y = make_random_floats(seed=1)
    w = make_random_integers()
    low, high = (array.astype(BF16).view(np.uint16).astype(U32) for array in (x, y))
    toward_zero = (x.view(U32) & 0xFFFF0000).view(F32)
    away_from_zero = ((x.view(U32) & 0xFFFF0000) + 0x10000).view(F32)

    def round_with(bits):
        return f'%t = arith.constant dense<{bits}> : !w\n"tpu.stochastic_convert"(%x, %t) : (!x, !w) -> !out'

    checks = {
        '"tpu.pack_elementwise"(%x, %y) {target_type = bf16} : (!x, !x) -> !out': low | high << 16,
        '"tpu.pack_elementwise"(%w, %w) {target_type = i16} : (!w, !w) -> !out': w & 0xFFFF | w << 16,
        '"tpu.unpack_elementwise"(%w) {source_type = i8, index = 2 : i32} : (!w) -> !out': w << 8 >> 24,
        '"tpu.unpack_elementwise"(%p) {source_type = bf16, index = 1 : i32} : (!p) -> !out': (high << 16).view(F32),
        round_with(0): np.where(x == toward_zero, x, away_from_zero).astype(BF16),
        round_with(-1): toward_zero.astype(BF16),
        '%t = arith.constant 1 : i32\n"tpu.trace_value"(%t) {label = "a"} : (i32) -> ()\narith.negf %x : !x': -x,
    }
    return make_mosaic_text_case({"x": x, "y": y, "w": w, "p": low | high << 16}, checks)


def make_newest_operation_case():
    """Cover operations that only the newest jaxlib registers."""
    x = make_random_floats()
    w = make_random_integers()
    v = make_random_integers(seed=1)
    signed, unsigned = (a.astype(dtype).astype(object) * b.astype(dtype) for a, b, dtype in [(w, v, I32), (w, v, U32)])
    checks = {
        "%t = math.absf %x : !x\nmath.log2 %t : !x": np.log2(abs(x)),
        '"tpu.logistic"(%x) : (!x) -> !x': 1 / (1 + np.exp(-x)),
        '"tpu.reduce_precision"(%x) {exponent_bits = 8 : i32, mantissa_bits = 7 : i32} : (!x) -> !x': (
            x.astype(BF16).astype(F32)
        ),
        "%t1, %t2 = arith.mulsi_extended %w, %v : !w\narith.xori %t1, %t2 : !w": (signed >> 32).astype(I32) ^ w * v,
        "%t1, %t2 = arith.mului_extended %w, %v : !w\narith.ori %t2, %t2 : !w": (unsigned >> 32).astype(U32),
        """%t = "tpu.annotate"(%x_ref) {no_store = true} : (!x_ref) -> !x_ref
           "tpu.request_p_state"() {p_state = 1 : i32} : () -> ()
           vector.load %t[%c0, %c0] : !x_ref, !x""": x,
    }
    return make_mosaic_text_case({"x": x, "w": w, "v": v}, checks, tolerance=1e-6)


def make_random_bits_case():
    def kernel(seeds, out):
        for output_index, pair in enumerate([(0, 1), (0, 1), (1, 0)]):
            pltpu.prng_seed(*(seeds[index] for index in pair))
            out[output_index] = pltpu.prng_random_bits(TILE)
        out[3] = pltpu.prng_random_bits(TILE)

    def check_bits(bits):
        np.testing.assert_array_equal(bits[0], bits[1])
        assert len(np.unique(bits[1:])) == bits[1:].size
        bit_frequencies = np.unpackbits(bits[1:].reshape(-1, 1).view(np.uint8), axis=1).mean(0)
        assert abs(bit_frequencies - 0.5).max() < 0.04

    call = pl.pallas_call(kernel, to_shape_struct(np.zeros((4, *TILE), I32)), in_specs=[IN_SMEM])
    return Case(call, [make_int32_array(0, 7)], {"bits": check_bits})


CASES = [
    make_float_function_case,
    make_special_float_case,
    make_signed_zero_case,
    make_integer_function_case,
    make_narrow_type_case,
    make_shape_operation_case,
    make_reduction_case,
    make_mosaic_only_case,
    make_random_bits_case,
]
if not IS_OLD_JAX:
    CASES.append(make_packing_case)
if IS_NEWEST_JAX:
    CASES.append(make_newest_operation_case)
