"""Matches the outputs of a kernel's `reference` to the kernel's, so that they can be compared or substituted."""

import jax
import jax.numpy as jnp

from pallas_aot.compiler.worker.frontend.tracing import Arrays, Traceable
from pallas_aot.compiler.worker.lowering.pipeline import to_shape_dtype_struct
from pallas_aot.payloads.artifacts import Artifact, ResultContainer, ResultTree, ReturnValue


def match_outputs(reference: Traceable, kernel: Artifact) -> Traceable:
    """Wrap `reference` so that its dicts have the key order of `kernel`, and its wider floats the dtypes of `kernel`.

    Any other difference remains, and the caller reports it.
    """

    def match_value(value: "ReturnValue[jax.Array]", expected: ResultTree) -> "ReturnValue[jax.Array]":
        if isinstance(expected, int) and hasattr(value, "dtype"):
            return _narrow_float(value, to_shape_dtype_struct(kernel.outputs[expected]).dtype)
        if not isinstance(expected, ResultContainer):
            return value
        if isinstance(value, dict) and expected.kind == "dict" and value.keys() == set(expected.keys):
            return {key: match_value(value[key], item) for key, item in zip(expected.keys, expected.items)}
        if isinstance(value, tuple | list) and len(value) == len(expected.items):
            items = [match_value(*pair) for pair in zip(value, expected.items)]
            return items if isinstance(value, list) else tuple(items)
        return value

    def call_reference(arrays: Arrays) -> "ReturnValue[jax.Array]":
        return match_value(reference(arrays), kernel.result)

    return call_reference


def _narrow_float(array: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Round `array` to `dtype` if both are floating-point and `dtype` is narrower. Integers would wrap around."""
    are_floats = jnp.issubdtype(array.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.floating)
    return jnp.asarray(array).astype(dtype) if are_floats and array.dtype.itemsize > dtype.itemsize else array
