"""The baseline of the `verify --run` benchmark: the same check in JAX's TPU interpreter, with race detection.

It runs the kernel, and its forward and backward passes if it has gradients, and compares them with the reference.

Usage: interpreter_check.py KERNEL {full,smoke} TIMEOUT_SECONDS
"""

import functools
import pkgutil
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import kernel as jax_ragged

_TOLERANCE = 2e-2  # It is relative to the largest expected magnitude.


class _LoadedRef:
    """The contents of a Ref, with the methods of a Ref that the interpreter lacks."""

    def __init__(self, values: Any) -> None:
        self._values = values
        self.dtype = values.dtype

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def reshape(self, *shape: int) -> "_LoadedRef":
        """Return the contents with another shape."""
        return _LoadedRef(self._values.reshape(*shape))

    def bitcast(self, dtype: Any) -> "_LoadedRef":
        """Return the contents as another dtype."""
        return _LoadedRef(pltpu.bitcast(self._values, dtype))


def _store_with_mask(ref: Any, values: Any, *, mask: Any) -> None:
    ref[...] = jnp.where(mask, values, ref[...])


def _patch_ragged_kernel() -> None:
    """Replace the operations of ragged attention that the interpreter cannot run.

    It cannot reshape or bitcast a Ref. It also checks the rows of a masked store against the size of every axis.
    """
    pltpu.store = _store_with_mask
    descriptor_class = jax_ragged.MultiPageAsyncCopyDescriptor
    wait = descriptor_class.wait
    descriptor_class.wait = lambda descriptor: _LoadedRef(wait(descriptor)[...])


def _draw_array(shape: Sequence[int], dtype: Any, seed: int) -> np.ndarray:
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) / 2).astype(jnp.dtype(dtype))


def _compute_with_gradients(
    function: Callable[..., Any], inputs: Mapping[str, Any], grad_names: Sequence[str]
) -> list[Any]:
    """Return the output of `function`, followed by the gradient of each of `grad_names`."""
    if not grad_names:
        return [function(**inputs)]
    output, pullback = jax.vjp(
        lambda *arrays: function(**{**inputs, **dict(zip(grad_names, arrays))}), *(inputs[name] for name in grad_names)
    )
    return [output, *pullback(_draw_array(output.shape, output.dtype, seed=len(inputs)))]


def _run_interpreted(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Return `function(*arguments)` from the interpreter, which raises an error if it detects a race."""
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True, on_race="raise")):
        return jax.block_until_ready(jax.jit(function)(*arguments))


def check_kernel(workload: workloads.VerifyWorkload) -> None:
    """Run `workload` on one set of inputs, and exit with an error if it has a race or differs from its reference."""
    tensors, static = workload.call
    if "mesh" in static:
        axes = static["mesh"]["mesh"]
        jax.config.update("jax_num_cpu_devices", int(np.prod(list(axes.values()))))
        static = static | {"mesh": jax.sharding.Mesh(np.reshape(jax.devices(), list(axes.values())), tuple(axes))}
    function = pkgutil.resolve_name(workload.function)
    inputs = {name: _draw_array(spec.shape, spec.dtype, seed) for seed, (name, spec) in enumerate(tensors.items())}
    grad_names = []
    if workload.reference:
        reference = pkgutil.resolve_name(workload.reference)
    else:
        stock_defaults = function.pallas_aot_defaults
        reference = stock_defaults.reference
        grad_names = [name for name in stock_defaults.grad if name in inputs]
        structs = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in inputs.items()}
        sample = stock_defaults.sample(**structs, **static)
        inputs |= {name: np.asarray(sample[name], inputs[name].dtype) for name in sample.keys() & inputs.keys()}
    kernel = functools.partial(function, **static)
    inputs = jax.tree.map(jnp.asarray, inputs)
    expected = _compute_with_gradients(functools.partial(reference, **static), inputs, grad_names)
    pairs = list(zip(_run_interpreted(lambda inputs: [kernel(**inputs)], inputs), expected))
    if grad_names:
        pairs += zip(
            _run_interpreted(lambda inputs: _compute_with_gradients(kernel, inputs, grad_names), inputs), expected
        )
    for pair in pairs:
        actual_values, expected_values = (np.asarray(array, np.float32) for array in pair)
        if not np.abs(actual_values - expected_values).max() <= _TOLERANCE * np.abs(expected_values).max():
            sys.exit("The interpreter's result differs from the reference.")


if __name__ == "__main__":
    signal.alarm(int(sys.argv[3]))
    if sys.argv[1] == "ragged":
        _patch_ragged_kernel()
    check_kernel(workloads.make_verify_workload(sys.argv[1], is_smoke=sys.argv[2] == "smoke"))
