"""Traces the call, forward, backward and sample programs of a signature."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp

from pallas_aot.compiler.worker.errors import LoweringError
from pallas_aot.compiler.worker.lowering.pipeline import Lowerer, to_shape_dtype_struct, to_tensor_spec
from pallas_aot.payloads.artifacts import Artifact, Check, Gradient, Origin, ResultContainer, ResultTree, ReturnValue
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.signatures import Signature, TensorSpec, iter_leaves

Arrays = Sequence[jax.Array]
# A `Traceable` maps the signature's tensors to the function's result.
Traceable = Callable[[Arrays], "ReturnValue[jax.Array]"]


class _FlatFunction:
    """A wrapper that returns a function's outputs as a list, and records their tree structure and specs."""

    result: ResultTree
    output_specs: tuple[TensorSpec, ...]

    def __init__(self, function: Traceable) -> None:
        self._function = function

    def __call__(self, arrays: Arrays) -> list[jax.Array]:
        outputs: list[jax.Array] = []
        self.result = _flatten_result(self._function(arrays), outputs)
        if not outputs:
            raise LoweringError("The function returns no tensor. Return at least one array.")
        self.output_specs = tuple(to_tensor_spec(output, f"Output {index}") for index, output in enumerate(outputs))
        return outputs


def trace_call(lowerer: Lowerer, function: Traceable, signature: Signature) -> Artifact:
    """Trace and lower `function` for `signature`, and return an artifact without a gradient."""
    flat_function = _FlatFunction(function)
    program = lowerer.lower_function(
        lambda *arrays: flat_function(arrays),
        [to_shape_dtype_struct(spec) for spec in signature.get_tensor_specs().values()],
    )
    return Artifact("mosaic" if program.calls else "plain", program, flat_function.output_specs, flat_function.result)


def trace_gradient(
    lowerer: Lowerer, function: Traceable, signature: Signature, names: Sequence[str]
) -> Artifact | None:
    """Trace the forward and backward programs for the gradients of the arguments in `names`.

    The forward program also serves as the artifact's call program. Returns None if none of those arguments, or no
    output, has a floating-point or complex dtype.
    """
    specs = list(signature.get_tensor_specs().values())
    argument_names = signature.get_tensor_argument_names()
    grad_indices = tuple(index for index in get_inexact_indices(specs) if argument_names[index] in names)
    if not grad_indices:
        return None
    flat_function = _FlatFunction(function)
    splitter = _PullbackSplitter()

    def run_forward(*arrays: jax.Array) -> list[jax.Array]:
        outputs, vjp_function = compute_vjp(flat_function, arrays, grad_indices)
        return outputs + splitter.extract_residuals(vjp_function, [*arrays, *outputs])

    def run_backward(*arrays: jax.Array) -> list[jax.Array]:
        residual_count = len(splitter.residual_indices)
        pullback = splitter.rebuild_pullback(arrays[:residual_count])
        cotangents = [conjugate_if_complex(array) for array in arrays[residual_count:]]
        return [conjugate_if_complex(gradient) for gradient in pullback(cotangents)]

    forward_program = lowerer.lower_function(run_forward, list(map(to_shape_dtype_struct, specs)), "forward")
    inexact_indices = get_inexact_indices(flat_function.output_specs)
    if not inexact_indices:
        return None
    available_specs = [*specs, *flat_function.output_specs, *splitter.saved_specs]
    backward_specs = [available_specs[index] for index in splitter.residual_indices]
    backward_specs += [flat_function.output_specs[index] for index in inexact_indices]
    backward_program = lowerer.lower_function(
        run_backward, list(map(to_shape_dtype_struct, backward_specs)), "backward"
    )
    saved = tuple(splitter.saved_specs)
    residuals = tuple(splitter.residual_indices)
    gradient = Gradient(forward_program, backward_program, grad_indices, inexact_indices, saved, residuals)
    origin: Origin = "mosaic" if forward_program.calls or backward_program.calls else "plain"
    return Artifact(origin, forward_program, flat_function.output_specs, flat_function.result, gradient)


def get_inexact_indices(specs: Sequence[TensorSpec]) -> tuple[int, ...]:
    """Return the indices of the specs that have a floating-point or complex dtype."""
    return tuple(index for index, spec in enumerate(specs) if DTYPES[spec.dtype].is_inexact)


def compute_vjp(
    function: Traceable, arrays: Arrays, grad_indices: Sequence[int]
) -> tuple[list[jax.Array], Callable[[Arrays], Arrays]]:
    """Return all outputs of `function`, and its pullback.

    The pullback maps the cotangents of the inexact outputs to the gradients of the inputs at `grad_indices`.
    """
    is_inexact: list[bool] = []

    def split_outputs(*grad_arrays: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        replaced = dict(zip(grad_indices, grad_arrays))
        outputs = flatten_outputs(function([replaced.get(index, array) for index, array in enumerate(arrays)]))
        is_inexact[:] = [jnp.issubdtype(output.dtype, jnp.inexact) for output in outputs]
        return list(compress(outputs, is_inexact)), list(compress(outputs, map(operator.not_, is_inexact)))

    primals, vjp_function, auxiliary_outputs = jax.vjp(
        split_outputs, *[arrays[index] for index in grad_indices], has_aux=True
    )
    outputs = [primals.pop(0) if is_primal else auxiliary_outputs.pop(0) for is_primal in is_inexact]
    return outputs, vjp_function


def format_output_mismatch(kernel: Sequence[TensorSpec], reference: Sequence[TensorSpec]) -> str:
    """Return the error message for a reference whose output specs differ from the kernel's."""
    kernel_text, reference_text = (", ".join(map(str, outputs)) for outputs in (kernel, reference))
    return (
        f"The kernel returns {kernel_text}, but its `reference` returns {reference_text}. "
        "Make the `reference` return the kernel's shapes and dtypes."
    )


def flatten_outputs(value: "ReturnValue[jax.Array]") -> list[jax.Array]:
    """Return the arrays of a function's result as a list, in the order of a program's outputs."""
    outputs: list[jax.Array] = []
    _flatten_result(value, outputs)
    return outputs


class _PullbackSplitter:
    """The state that transfers a pullback, whose pytree leaves are the residuals, to the backward trace."""

    def __init__(self) -> None:
        # For each residual of the backward program, its index in the forward program's inputs + outputs + saved values.
        self.residual_indices: list[int] = []
        self.saved_specs: list[TensorSpec] = []
        # Each getter computes one leaf of the pullback from the backward program's residuals.
        self._leaf_getters: list[Callable[[Arrays], jax.Array]] = []

    def extract_residuals(self, pullback: Callable[[Arrays], Arrays], inputs_and_outputs: Arrays) -> list[jax.Array]:
        """Return the residuals that the forward program must save: all but inputs, outputs and constants."""
        residuals, self._treedef = jax.tree.flatten(pullback)
        index_by_id = {id(array): index for index, array in enumerate(inputs_and_outputs)}
        saved: list[jax.Array] = []
        for leaf in residuals:
            if not isinstance(leaf, jax.core.Tracer):
                self._leaf_getters.append(_make_constant_getter(leaf))
                continue
            # torch has no dtype for a PRNG key, so a key is saved as its raw data.
            key_impl = jax.random.key_impl(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else None
            if id(leaf) not in index_by_id:
                index_by_id[id(leaf)] = len(inputs_and_outputs) + len(saved)
                saved.append(leaf if key_impl is None else jax.random.key_data(leaf))
                self.saved_specs.append(to_tensor_spec(saved[-1], "A value that the backward pass needs"))
            if index_by_id[id(leaf)] not in self.residual_indices:
                self.residual_indices.append(index_by_id[id(leaf)])
            self._leaf_getters.append(
                _make_residual_getter(self.residual_indices.index(index_by_id[id(leaf)]), key_impl)
            )
        return saved

    def rebuild_pullback(self, residuals: Arrays) -> Callable[[Arrays], Arrays]:
        """Return the pullback with `residuals`, the backward program's inputs, as its leaves."""
        return jax.tree.unflatten(self._treedef, [get_leaf(residuals) for get_leaf in self._leaf_getters])


def _make_constant_getter(leaf: jax.Array) -> Callable[[Arrays], jax.Array]:
    return lambda residuals: leaf


def _make_residual_getter(index: int, key_impl: str | None) -> Callable[[Arrays], jax.Array]:
    if key_impl is None:
        return lambda residuals: residuals[index]
    return lambda residuals: jax.random.wrap_key_data(residuals[index], impl=key_impl)


def conjugate_if_complex(array: jax.Array) -> jax.Array:
    """Convert a gradient between the conventions of torch and JAX, whose complex gradients are conjugates."""
    return jnp.conj(array) if jnp.iscomplexobj(array) else array


def _flatten_result(value: "ReturnValue[jax.Array]", outputs: list[jax.Array]) -> ResultTree:
    """Append the arrays of `value` to `outputs`, and return its tree. The inverse of `unflatten_result`."""
    if value is None:
        return None
    if isinstance(value, tuple | list):
        items = tuple(_flatten_result(item, outputs) for item in value)
        return ResultContainer("list" if isinstance(value, list) else "tuple", items)
    if isinstance(value, dict) and all(type(key) in (str, int) for key in value):
        return ResultContainer("dict", tuple(_flatten_result(item, outputs) for item in value.values()), tuple(value))
    if not hasattr(value, "dtype") and not isinstance(value, int | float | complex):
        raise LoweringError(
            f"The function returns a value of the unsupported type {type(value).__name__}. "
            "Return arrays, None, or tuples, lists and dicts of those. The keys of a dict must be strings or integers."
        )
    outputs.append(jnp.asarray(value))
    return len(outputs) - 1


def trace_sample(lowerer: Lowerer, sample: Traceable, signature: Signature) -> Check:
    """Trace and lower the `sample` function, and return a check without a reference."""
    specs = signature.get_tensor_specs()
    structs = [to_shape_dtype_struct(spec) for spec in specs.values()]
    sampled_indices: list[int] = []

    def make_samples() -> list[jax.Array]:
        arrays = []
        for path, leaf in _iter_sample_leaves(sample(structs), signature):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                continue  # An input that `sample` returns unchanged keeps its random values.
            index = list(specs).index(path)
            array = jnp.asarray(leaf, structs[index].dtype)
            if array.shape != specs[path].shape:
                raise LoweringError(
                    f"`sample` returns the shape {array.shape} for {path}, expected the shape of {specs[path]}."
                )
            sampled_indices.append(index)
            arrays.append(array)
        # If `sample` generates no input, return a dummy scalar, because a program needs at least one output.
        return arrays or [jnp.zeros(())]

    program = lowerer.lower_function(make_samples, [], "sample")
    return Check(sample=program if sampled_indices else None, sampled=tuple(sampled_indices))


def _iter_sample_leaves(result: Any, signature: Signature) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each tensor in the `result` of `sample`, which has arguments by name or position."""
    if isinstance(result, dict):
        values_by_name = result
    elif isinstance(result, tuple | list):
        values_by_name = dict(zip(signature.args, result))
    else:
        values_by_name = dict(zip(signature.args, [result]))
    for name, value in values_by_name.items():
        if value is None or name in signature.static:
            continue
        declared_value = signature.args.get(name)
        paths = [path for path, _ in iter_leaves(declared_value, name)]
        leaves = [value] if isinstance(declared_value, str) else jax.tree.leaves(value)
        if len(leaves) != len(paths):
            raise LoweringError(f"`sample` returns {len(leaves)} arrays for {name}, expected {len(paths)}.")
        yield from zip(paths, leaves)
