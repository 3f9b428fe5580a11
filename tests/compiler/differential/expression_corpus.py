"""Kernels made of expressions: each expression alone at every dtype and rank, and seeded random chains of them."""

import dataclasses
import functools
import math
import operator
import random
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

FLOATS = ("float32", "bfloat16", "float8_e4m3fn")
INTEGERS = ("int32", "uint32", "int16", "uint16", "int8", "uint8")
NUMBERS = (*FLOATS, *INTEGERS)
DTYPES = (*NUMBERS, "bool")
SHAPES = ((), (512,), (32, 128), (2, 32, 128))
RANDOM_SHAPES = (*SHAPES[1:], (8, 128), (5, 100), (8, 256), (3, 5, 128), (2, 2, 8, 128))
RANDOM_KERNEL_COUNT = 150


@dataclasses.dataclass(frozen=True)
class Expression:
    """A function of two arrays of one type and an i32 scalar, with the dtypes and the minimum rank that it takes."""

    name: str
    function: Callable
    dtypes: tuple = DTYPES
    minimum_rank: int = 0


def wrap_with_scratch(function):
    """Return an expression that calls `function` with a VMEM copy of each array."""

    def evaluate(x, y, n):
        def body(x_ref, y_ref):
            x_ref[...], y_ref[...] = x, y
            result = function(x_ref, y_ref, n)
            return x_ref[...] if result is None else result

        return pl.run_scoped(body, *[pltpu.VMEM(x.shape, x.dtype)] * 2)

    return evaluate


def store_rows(x_ref, y_ref, n):
    x_ref[pl.ds(n, 1)] = y_ref[:1]


def store_strided(x_ref, y_ref, n):
    x_ref[..., ::2, :] = y_ref[..., 1::2, :]


def load_sliced_reshaped(x_ref, y_ref, n):
    view = x_ref.at[x_ref.shape[0] // 2 :]
    return view.reshape(1, math.prod(view.shape[:-1]), view.shape[-1])[0]


def list_elementwise_expressions():
    float_functions = [
        "ceil",
        "floor",
        "round",
        "exp",
        "exp2",
        "log",
        "log2",
        "log1p",
        "sqrt",
        "tanh",
        "sin",
        "cos",
        "tan",
        "isnan",
        "isfinite",
    ]
    unary = {name: (getattr(jnp, name), FLOATS) for name in float_functions}
    unary |= {name: (getattr(lax, name), FLOATS) for name in ("rsqrt", "logistic", "erf")}
    unary |= {name: (getattr(jnp, name), NUMBERS) for name in ("negative", "abs", "sign", "square")}
    unary |= {name: (getattr(lax, name), INTEGERS) for name in ("clz", "population_count")}
    unary |= {"silu": (jax.nn.silu, FLOATS), "gelu": (jax.nn.gelu, FLOATS), "reciprocal": (pl.reciprocal, FLOATS)}
    unary |= {"round_away_from_zero": (lax.round, FLOATS)}
    unary |= {"invert": (jnp.invert, (*INTEGERS, "bool"))}
    unary |= {f"to_{dtype}": (operator.methodcaller("astype", dtype), DTYPES) for dtype in DTYPES}
    for name, (function, dtypes) in unary.items():
        yield Expression(name, lambda x, y, n, function=function: function(x), dtypes)

    binary = dict.fromkeys(["add", "sub", "mul", "div", "rem", "max", "min"], NUMBERS)
    binary |= dict.fromkeys(["eq", "ne", "lt", "ge"], DTYPES) | dict.fromkeys(["pow", "atan2", "nextafter"], FLOATS)
    binary |= dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], (*INTEGERS, "bool"))
    binary |= dict.fromkeys(["shift_left", "shift_right_logical", "shift_right_arithmetic"], INTEGERS)
    for name, dtypes in binary.items():
        yield Expression(name, lambda x, y, n, name=name: getattr(lax, name)(x, y), dtypes)

    yield Expression("select", lambda x, y, n: jnp.where(x == y, x, y))
    yield Expression("select_by_scalar", lambda x, y, n: jnp.where(n > 0, x, y))
    yield Expression("same_width_bitcast", lambda x, y, n: lax.bitcast_convert_type(x, f"int{8 * x.itemsize}"), NUMBERS)
    for integer, floating in ("int32", jnp.float32), ("int16", jnp.bfloat16), ("int8", jnp.float8_e4m3fn):
        yield Expression(
            "bitcast_to_float", lambda x, y, n, dtype=floating: lax.bitcast_convert_type(x, dtype), (integer,)
        )
    yield Expression("loop", lambda x, y, n: lax.fori_loop(0, n, lambda _, value: jnp.where(value == y, x, y), x))
    yield Expression("while", lambda x, y, n: lax.while_loop(lambda _: n > 0, lambda _: y, x))
    yield Expression("switch", lambda x, y, n: lax.switch(n, [lambda: x, lambda: y, lambda: x]))
    yield Expression("broadcast", lambda x, y, n: jnp.broadcast_to(x, (8, *x.shape) if x.ndim else (8, 128)))


def list_vector_expressions():
    for name, dtypes in ("sum", NUMBERS), ("max", NUMBERS), ("min", FLOATS[:1]), ("any", ("bool",)):
        for label, axis in ("all", None), ("first", 0), ("last", -1):
            reduce = functools.partial(getattr(jnp, name), axis=axis, keepdims=axis is not None)
            yield Expression(f"{name}_{label}", lambda x, y, n, reduce=reduce: reduce(x), dtypes, 1)
    vector_functions = {
        "sum_stacked": lambda x, y, n: jnp.stack([x, y]).sum(-1, keepdims=True),
        "argmax_first": lambda x, y, n: jnp.argmax(x, 0, keepdims=True),
        "argmax_last": lambda x, y, n: jnp.argmax(x, -1, keepdims=True),
        "argmin_dropped_axis": lambda x, y, n: jnp.argmin(x, -1),
        "iota": lambda x, y, n: lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1),
        "slice": lambda x, y, n: x[..., :64],
        "index": lambda x, y, n: x[1],
        "concatenate": lambda x, y, n: jnp.concatenate([x, y], -1),
        "stack": lambda x, y, n: jnp.stack([x, y]),
        "tile": lambda x, y, n: jnp.tile(x, 2),
        "pad": lambda x, y, n: jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 128)]),
        "reshape": lambda x, y, n: x.reshape(-1, x.shape[-1]),
        "roll": lambda x, y, n: pltpu.roll(x, 3, x.ndim - 1),
        "dynamic_roll": lambda x, y, n: pltpu.roll(x, n, 0),
        "gather": lambda x, y, n: jnp.take_along_axis(x, jnp.full(x.shape, n), -1, mode="promise_in_bounds"),
        "store_rows": wrap_with_scratch(store_rows),
        "dma": wrap_with_scratch(lambda x_ref, y_ref, n: pltpu.sync_copy(y_ref, x_ref)),
    }
    matrix_functions = {
        "transpose": lambda x, y, n: x.swapaxes(-1, -2),
        "reverse_axes": lambda x, y, n: x.T,
        "swap_leading_axes": lambda x, y, n: x.swapaxes(0, 1),
        "bitcast": lambda x, y, n: pltpu.bitcast(x, jnp.int32),
        "strided_load": wrap_with_scratch(lambda x_ref, y_ref, n: x_ref[..., ::2, :]),
        "strided_store": wrap_with_scratch(store_strided),
        "masked_store": wrap_with_scratch(lambda x_ref, y_ref, n: pltpu.store(x_ref, y_ref[...], mask=x_ref[...] != 0)),
        "sliced_reshaped_ref": wrap_with_scratch(load_sliced_reshaped),
        "sliced_bitcast_ref": wrap_with_scratch(lambda x_ref, y_ref, n: x_ref.at[..., :16, :].bitcast(jnp.int32)[...]),
    }
    yield from (Expression(name, function, DTYPES, 1) for name, function in vector_functions.items())
    yield from (Expression(name, function, DTYPES, 2) for name, function in matrix_functions.items())


def list_matmul_expressions():
    def multiply(x, y, n, formula, precision=None):
        result_dtype = jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32
        return jnp.einsum(formula, x, y, preferred_element_type=result_dtype, precision=precision)

    dtypes = (*FLOATS, "int8")
    for formula in "...mk,...nk->...mn", "...km,...kn->...mn":
        yield Expression(formula, functools.partial(multiply, formula=formula), dtypes, 2)
    highest = functools.partial(multiply, formula="...mk,...nk->...mn", precision="highest")
    yield Expression("highest_precision", highest, FLOATS, 2)
    yield Expression("vector_matrix", lambda x, y, n: multiply(x[0], y, n, "...k,...nk->...n"), FLOATS[:1], 2)
    yield Expression("matrix_vector", lambda x, y, n: multiply(x, y[0], n, "...mk,...k->...m"), FLOATS[:1], 2)


EXPRESSIONS = (*list_elementwise_expressions(), *list_vector_expressions(), *list_matmul_expressions())


def make_kernel(evaluate, dtype, shape):
    """Return a function that applies `evaluate` in a kernel, and its inputs. Scalars are in SMEM, as arrays of one."""
    in_smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    in_vmem = pl.BlockSpec(memory_space=pltpu.VMEM)

    def function(x, y, n):
        outputs = []

        def body(x_ref, y_ref, n_ref, *output_refs):
            index = ... if shape else 0
            result = evaluate(x_ref[index], y_ref[index], n_ref[0])
            outputs[:] = [result]
            for output_ref in output_refs:
                output_ref[... if result.shape else 0] = result

        in_specs = [in_vmem if shape else in_smem] * 2 + [in_smem]
        # Trace `body` once, to get the shape and dtype of its result from `outputs`.
        jax.eval_shape(pl.pallas_call(body, [], in_specs=in_specs), x, y, n)
        output = jax.ShapeDtypeStruct(outputs[0].shape or (1,), outputs[0].dtype)
        out_spec = in_vmem if outputs[0].shape else in_smem
        return [pl.pallas_call(body, output, in_specs=in_specs, out_specs=out_spec)(x, y, n)]

    operand = jax.ShapeDtypeStruct(shape or (1,), np.dtype(getattr(jnp, dtype)))
    return function, [operand, operand, jax.ShapeDtypeStruct((1,), np.int32)]


def evaluate_random_chain(seed, x, y, n):
    """Apply a seeded sequence of expressions, each to the result of the previous one."""
    generator = random.Random(seed)
    for _ in range(generator.randint(2, 4)):
        applicable = [item for item in EXPRESSIONS if x.dtype.name in item.dtypes and x.ndim >= item.minimum_rank]
        result = generator.choice(applicable).function(x, y, n)
        y = x if (result.shape, result.dtype) == (x.shape, x.dtype) else result
        x = result
    return x


def list_kernels():
    """Yield the name of each kernel, and a function that returns the kernel and its inputs."""
    for expression in EXPRESSIONS:
        for dtype in expression.dtypes:
            for shape in SHAPES[expression.minimum_rank :]:
                name = f"{expression.name} {dtype}{list(shape)}"
                yield name, functools.partial(make_kernel, expression.function, dtype, shape)
    for seed in range(RANDOM_KERNEL_COUNT):
        generator = random.Random(seed)
        dtype = generator.choice([*DTYPES, *["float32", "bfloat16"] * 3])
        shape = generator.choice(RANDOM_SHAPES)
        yield (
            f"random {seed}",
            functools.partial(make_kernel, functools.partial(evaluate_random_chain, seed), dtype, shape),
        )
