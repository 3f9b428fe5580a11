"""Evaluation of an artifact's programs on seeded random inputs, using any `ProgramRunner`."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from pallas_aot.payloads.artifacts import Artifact, Check, Gradient, Program
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.signatures import Signature, TensorSpec

Array = TypeVar("Array")
TRAINING_SUFFIX = " in training"  # In a display name, it marks an output of the forward program.
_INPUT_SEED = 0
_COTANGENT_SEED = 1
_INTEGER_RANGES = {"i8": (-128, 128), "i16": (-128, 128), "u8": (0, 128), "u16": (0, 128)}


class ProgramRunner(Protocol[Array]):
    """An interface for running programs, implemented by a framework's device and by the Mosaic executor."""

    def to_device(self, values: np.ndarray, dtype: str) -> Array:
        """Round `values` to `dtype`, and return them as an array that `run_program` accepts."""

    def run_program(self, program: Program, inputs: Sequence[Array], results: Sequence[TensorSpec]) -> list[Array]:
        """Run `program` and return its outputs. `results` has their specs, and may be empty if all are floats."""

    def to_host(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """Return `arrays` as float64 or complex128, which represent every value of the supported dtypes exactly."""


class TypedArray(NamedTuple):
    """One output or gradient of a kernel, copied to the host.

    Attributes:
        array: The values, as float64 or complex128.
        dtype: The name of the dtype that the array had on the device.
        is_gradient: Whether the backward program computed the array.
    """

    array: np.ndarray
    dtype: str
    is_gradient: bool = False


NamedArrays = dict[str, TypedArray]  # A kernel's outputs and gradients by display name, such as "output 0".


def format_output_name(index: int) -> str:
    """Return the display name of the call program's output at `index`."""
    return f"output {index}"


def format_gradient_name(input_name: str) -> str:
    """Return the display name of the gradient of the tensor argument `input_name`."""
    return f"the gradient of {input_name}"


def make_inputs(runner: ProgramRunner[Array], signature: Signature, check: Check) -> list[np.ndarray]:
    """Return seeded random inputs for `signature`, except for those that the kernel's `sample` generates."""
    specs = list(signature.get_tensor_specs().values())
    inputs = _make_random_arrays(specs, _INPUT_SEED)
    if check.sample:
        sampled = runner.run_program(check.sample, [], [specs[index] for index in check.sampled])
        for index, values in zip(check.sampled, runner.to_host(sampled)):
            inputs[index] = values
    return inputs


def make_cotangents(outputs: Sequence[TensorSpec], gradient: Gradient) -> list[np.ndarray]:
    """Return a seeded random cotangent for each differentiable output."""
    return _make_random_arrays([outputs[index] for index in gradient.outputs], _COTANGENT_SEED)


def _make_random_arrays(specs: Sequence[TensorSpec], seed: int) -> list[np.ndarray]:
    # Unlike `np.random.Generator`, RandomState yields the same stream in every NumPy version.
    generator = np.random.RandomState(seed)

    def draw_normal(spec: TensorSpec) -> np.ndarray:
        return np.asarray(generator.standard_normal(spec.shape) / 2, np.float32)

    def draw_array(spec: TensorSpec) -> np.ndarray:
        if DTYPES[spec.dtype].is_inexact:
            return np.asarray(draw_normal(spec) + 1j * draw_normal(spec)) if spec.dtype == "c64" else draw_normal(spec)
        # 32-bit integers are usually indices or lengths, so small values are safest. Narrower integers are usually
        # quantized data.
        return np.asarray(generator.randint(*_INTEGER_RANGES.get(spec.dtype, (0, 2)), size=spec.shape, dtype=np.int32))

    return [draw_array(spec) for spec in specs]


def evaluate_artifact(
    runner: ProgramRunner[Array], artifact: Artifact, signature: Signature, host_inputs: Sequence[np.ndarray]
) -> NamedArrays:
    """Run all programs of `artifact` on `host_inputs`, and return the outputs and gradients by display name."""
    arrays = run_programs(runner, artifact, *transfer_inputs(runner, artifact, signature, host_inputs))
    return fetch_named_outputs(runner, artifact, signature, arrays)


def transfer_inputs(
    runner: ProgramRunner[Array], artifact: Artifact, signature: Signature, host_inputs: Sequence[np.ndarray]
) -> tuple[list[Array], list[Array]]:
    """Transfer `host_inputs` and seeded random cotangents to the device, and return both lists."""
    inputs = [
        runner.to_device(values, spec.dtype) for values, spec in zip(host_inputs, signature.get_tensor_specs().values())
    ]
    gradient = artifact.gradient
    if gradient is None:
        return inputs, []
    cotangents = zip(make_cotangents(artifact.outputs, gradient), gradient.outputs)
    return inputs, [runner.to_device(values, artifact.outputs[index].dtype) for values, index in cotangents]


def run_programs(
    runner: ProgramRunner[Array], artifact: Artifact, inputs: list[Array], cotangents: list[Array]
) -> list[Array]:
    """Return the call program's outputs, followed by the forward outputs and gradients if `artifact` has them."""
    outputs = runner.run_program(artifact.call, inputs, artifact.outputs)
    gradient = artifact.gradient
    if gradient is None:
        return outputs
    forward_results = runner.run_program(gradient.forward, inputs, artifact.outputs + gradient.saved)
    residuals = [[*inputs, *forward_results][index] for index in gradient.residuals]
    return [
        *outputs,
        *forward_results[: len(outputs)],
        *runner.run_program(gradient.backward, residuals + cotangents, ()),
    ]


def fetch_named_outputs(
    runner: ProgramRunner[Array], artifact: Artifact, signature: Signature, arrays: Sequence[Array]
) -> NamedArrays:
    """Transfer `arrays` to the host, and return them by display name.

    `arrays` has the outputs of the call program, optionally followed by the forward outputs and the gradients.
    """
    dtypes = {format_output_name(index): spec.dtype for index, spec in enumerate(artifact.outputs)}
    gradient_dtypes = {}
    if artifact.gradient:
        dtypes |= {name + TRAINING_SUFFIX: dtype for name, dtype in dtypes.items()}
        input_specs = list(signature.get_tensor_specs().items())
        for index in artifact.gradient.inputs:
            input_name, spec = input_specs[index]
            gradient_dtypes[format_gradient_name(input_name)] = spec.dtype
    return {
        name: TypedArray(array, dtype, is_gradient=name in gradient_dtypes)
        for (name, dtype), array in zip((dtypes | gradient_dtypes).items(), runner.to_host(arrays))
    }
