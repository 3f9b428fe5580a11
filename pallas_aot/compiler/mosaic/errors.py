"""The error for a payload that the CPU executor cannot run."""

from collections.abc import Sequence

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.compiler.mosaic.ir.nodes import Operation
from pallas_aot.payloads.errors import PallasAotError
from pallas_aot.payloads.formatting import escape_control_characters

REMOTE_DEVICE_REASON = (
    "the operation involves another device (a remote DMA or signal), and the executor models one device"
)
SPARSECORE_REASON = "the kernel runs on a SparseCore, and the executor models TensorCores only"


class UnsupportedError(PallasAotError):
    """A payload uses a feature that the CPU executor does not implement. The payload may still be valid on a TPU.

    Attributes:
        operation: The name of the operation that uses the feature.
        reason: The clause that follows "cannot run on a CPU:" in the message.
        frames: The Python stack that emitted the operation, innermost first.
    """

    def __init__(self, operation: str, reason: str, frames: Sequence[SourceLocation] = ()) -> None:
        super().__init__(operation, reason, frames)
        self.operation = operation
        self.reason = reason
        self.frames = tuple(frames)

    def __str__(self) -> str:
        return escape_control_characters(f"{self.operation} cannot run on a CPU: {self.reason}.")


def make_unsupported_error(operation: Operation, reason: str) -> UnsupportedError:
    """Return an `UnsupportedError` with the name and the source frames of `operation`."""
    return UnsupportedError(operation.name, reason, operation.frames)
