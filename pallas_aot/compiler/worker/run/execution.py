"""The JAX side of `verify --run`: runs stored programs on the Mosaic executor, and the reference eagerly."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from pallas_aot.compiler.mosaic import executor
from pallas_aot.compiler.worker.errors import LoweringError, is_out_of_memory
from pallas_aot.compiler.worker.frontend.tracing import (
    Traceable,
    compute_vjp,
    conjugate_if_complex,
    flatten_outputs,
    format_output_mismatch,
)
from pallas_aot.compiler.worker.lowering.pipeline import to_tensor_spec
from pallas_aot.numerics.evaluation import NamedArrays, evaluate_artifact, fetch_named_outputs, make_cotangents
from pallas_aot.payloads.artifacts import Artifact, Program, ProgramKind
from pallas_aot.payloads.dtypes import DTYPES
from pallas_aot.payloads.signatures import Signature, TensorSpec
from pallas_aot.payloads.targets import DEFAULT_GEOMETRY, DeviceGeometry
from pallas_aot.registry.stores import Store


def round_to_dtype(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return `values` as a NumPy array of `dtype`, which is a name such as "bf16"."""
    return values.astype(jnp.dtype(DTYPES[dtype].library_name))


class ExecutorRunner:
    """A `ProgramRunner` that interprets TPU programs with all fault checks, and records each run in `runs`."""

    def __init__(self, store: Store, geometry: DeviceGeometry = DEFAULT_GEOMETRY) -> None:
        self._store = store
        self._geometry = geometry
        self.runs: list[executor.ExecutionResult] = []

    def to_device(self, values: np.ndarray, dtype: str) -> np.ndarray:
        """Cast `values` to `dtype`. The executor takes host arrays, so nothing is transferred."""
        return round_to_dtype(values, dtype)

    def run_program(
        self, program: Program, inputs: Sequence[np.ndarray], results: Sequence[TensorSpec]
    ) -> list[np.ndarray]:
        """Interpret `program` and return its outputs. Raises `UnsupportedError` for a multi-device program."""
        if (program.devices or 1) > 1:
            raise executor.UnsupportedError(
                "shard_map", f"the program needs {program.devices} devices, but `verify --run` has one"
            )
        dummy_inputs = [np.zeros((), np.int32)]  # A module without inputs takes one dummy input.
        self.runs.append(
            executor.execute_module(self._store.read_blob(program.hlo), inputs or dummy_inputs, geometry=self._geometry)
        )
        return list(self.runs[-1].outputs)

    def to_host(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Convert `arrays` to float64 or complex128 NumPy arrays."""
        return [np.asarray(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64) for array in arrays]


@dataclass(frozen=True)
class ArtifactRunResult:
    """The result of running all the programs of one artifact on the Mosaic executor.

    Attributes:
        values: The outputs and gradients, by display name.
        faults: The faults of the first program that has any, each with that program's kind.
        printed_lines: The output of `pl.debug_print`.
        unsupported_error: The error for an operation that the executor cannot run. The other fields are then empty.
    """

    values: NamedArrays = field(default_factory=dict)
    faults: Sequence[tuple[ProgramKind, executor.Fault]] = ()
    printed_lines: Sequence[str] = ()
    unsupported_error: executor.UnsupportedError | None = None


def execute_artifact(
    runner: ExecutorRunner, artifact: Artifact, signature: Signature, inputs: Sequence[np.ndarray]
) -> ArtifactRunResult:
    """Run the programs of `artifact` on `inputs`, and report the faults of the first program that has any."""
    try:
        values = evaluate_artifact(runner, artifact, signature, inputs)
    except executor.UnsupportedError as error:
        return ArtifactRunResult(unsupported_error=error)
    printed_lines: list[str] = []
    for program_kind, run in zip(artifact.get_programs(), runner.runs):
        # Omit the `pl.debug_print` output of a program, such as the forward one, that only repeats the earlier output.
        if list(run.printed) != printed_lines:
            printed_lines += run.printed
        # Report only the first faulting program. Later ones would mostly repeat its faults, or use invalid values.
        if run.faults:
            return ArtifactRunResult(values, [(program_kind, fault) for fault in run.faults], printed_lines)
    return ArtifactRunResult(values, (), printed_lines)


def run_reference_eagerly(
    reference: Traceable,
    runner: ExecutorRunner,
    artifact: Artifact,
    signature: Signature,
    input_values: Sequence[np.ndarray],
) -> NamedArrays:
    """Return the reference's value for each output and gradient of `artifact`.

    The reference is not traced, so it may use NumPy or branch on values.
    """
    specs = signature.get_tensor_specs().values()
    inputs = [jnp.asarray(runner.to_device(values, spec.dtype)) for values, spec in zip(input_values, specs)]
    arrays_with_gradients = _compute_with_gradients(reference, runner, artifact, inputs) if artifact.gradient else None
    arrays = arrays_with_gradients or _check_outputs(flatten_outputs(reference(inputs)), artifact)
    return fetch_named_outputs(runner, artifact, signature, arrays)


def _compute_with_gradients(
    reference: Traceable, runner: ExecutorRunner, artifact: Artifact, inputs: Sequence[jax.Array]
) -> list[jax.Array] | None:
    """Return the call outputs, forward outputs and gradients, or None if JAX cannot differentiate `reference`."""
    gradient = artifact.gradient
    assert gradient
    cotangent_pairs = zip(make_cotangents(artifact.outputs, gradient), gradient.outputs)
    cotangents = [
        conjugate_if_complex(runner.to_device(values, artifact.outputs[index].dtype))
        for values, index in cotangent_pairs
    ]
    try:
        outputs, pullback = compute_vjp(reference, inputs, gradient.inputs)
        return [*_check_outputs(outputs, artifact), *outputs, *map(conjugate_if_complex, pullback(cotangents))]
    except (ValueError, TypeError, IndexError, NotImplementedError) as error:
        if is_out_of_memory(error):
            raise
        # If the error is unrelated to differentiation, running the reference without gradients raises it again.
        return None


def _check_outputs(outputs: list[jax.Array], artifact: Artifact) -> list[jax.Array]:
    """Return `outputs`, or raise `LoweringError` if their shapes or dtypes differ from those of `artifact`."""
    specs = tuple(to_tensor_spec(output, f"Output {index}") for index, output in enumerate(outputs))
    if specs != artifact.outputs:
        raise LoweringError(format_output_mismatch(artifact.outputs, specs))
    return outputs
