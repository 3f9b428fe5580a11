"""The estimate of the memory that the run check needs for one entry, from its stored artifact."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from pallas_aot.compiler.protocol import Failure
from pallas_aot.compiler.scheduling.host_memory import MEMORY_VARIABLE, AvailableMemory
from pallas_aot.compiler.verify.hlo_memory import compute_peak_bytes, count_instructions
from pallas_aot.payloads.artifacts import Artifact, Program
from pallas_aot.payloads.signatures import Signature, TensorSpec
from pallas_aot.payloads.tables import Entry
from pallas_aot.registry.revisions import read_artifact
from pallas_aot.registry.stores import Store
from pallas_aot.registry.traversal import read_check

# These coefficients are fitted to the peak proportional set size of all processes of `verify --run --jobs 1`.
_WORKER_BYTES = 256 * 2**20
_BYTES_PER_INPUT_ELEMENT = 12  # The generated values, and their copies in the worker's processes.
_BYTES_PER_OUTPUT_ELEMENT = 56  # The actual and the expected values as float64, and the comparison's temporaries.
_BYTES_PER_PAYLOAD_BYTE = 5 * 2**10  # The translation of the payloads, and XLA's compilation of it.
_BYTES_PER_INSTRUCTION = 70 * 2**10  # The same for the cpu target, which stores the translation.


class MemoryEstimate(NamedTuple):
    """The parts of a run's peak memory, in bytes.

    Attributes:
        array_bytes: The inputs, the outputs, the gradients and the intermediate arrays of the kernel's programs.
        reference_bytes: The intermediate arrays of the reference. It is 0 for a reference that JAX cannot trace.
        compiler_bytes: The worker, and the compilation of the payloads.
    """

    array_bytes: int
    reference_bytes: int
    compiler_bytes: int

    @property
    def total_bytes(self) -> int:
        """The estimated peak."""
        return sum(self)


def estimate_run_memory(store: Store, key: str, entry: Entry) -> MemoryEstimate:
    """Return the estimated peak memory of running `entry`, whose signature has the key `key`."""
    artifact = read_artifact(store, entry.artifact)
    inputs = list(Signature.from_key(key).get_tensor_specs().values())
    outputs = list(artifact.outputs)
    if gradient := artifact.gradient:
        outputs += [*artifact.outputs, *(inputs[index] for index in gradient.inputs)]
        inputs += [artifact.outputs[index] for index in gradient.outputs]  # These are the cotangents.
    host_bytes = (
        _count_elements(inputs) * _BYTES_PER_INPUT_ELEMENT + _count_elements(outputs) * _BYTES_PER_OUTPUT_ELEMENT
    )
    reference = read_check(store, entry.check).reference
    compilation_bytes = max(_estimate_compilation(store, program) for program in artifact.get_programs().values())
    return MemoryEstimate(
        array_bytes=host_bytes + _compute_artifact_peak(store, artifact),
        reference_bytes=_compute_artifact_peak(store, reference) if reference else 0,
        compiler_bytes=_WORKER_BYTES + compilation_bytes,
    )


def make_refusal(estimate: MemoryEstimate, available: AvailableMemory) -> Failure:
    """Return the failure of a run that is not started, because `estimate` exceeds the `available` memory."""
    array_size, reference_size, compiler_size = map(_format_gibibytes, estimate)
    message = (
        f"The run needs about {_format_gibibytes(estimate.total_bytes)} of memory, but "
        f"{_format_gibibytes(available.byte_count)} is available {available.source}. The estimate is {array_size} for "
        f"the kernel's arrays, {reference_size} for its reference, and {compiler_size} for JAX and compilation.\n"
        "Check a smaller signature with --signature, or use a machine with more memory. "
        f"To try it anyway, set {MEMORY_VARIABLE}={math.ceil(estimate.total_bytes / 2**30)}."
    )
    return Failure(message, is_out_of_memory=True)


def _estimate_compilation(store: Store, program: Program) -> int:
    if program.calls:
        return sum(call.end - call.start for call in program.calls) * _BYTES_PER_PAYLOAD_BYTE
    return count_instructions(store.read_blob(program.hlo)) * _BYTES_PER_INSTRUCTION


def _count_elements(specs: Iterable[TensorSpec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs)


def _compute_artifact_peak(store: Store, artifact: Artifact) -> int:
    return max(compute_peak_bytes(store.read_blob(program.hlo)) for program in artifact.get_programs().values())


def _format_gibibytes(byte_count: int) -> str:
    return f"{byte_count / 2**30:,.2f} GiB"
