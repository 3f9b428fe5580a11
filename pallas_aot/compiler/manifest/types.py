"""The manifest types that the build's worker processes import too. This module imports no third-party package."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from pallas_aot.payloads.signatures import StaticValue

FunctionRole = Literal["function", "reference", "sample"]  # The manifest keys that name a function.
CpuMode = Literal["payload", "reference", "skip"]  # The values of the manifest key `cpu`.
DEFAULT_CPU_MODE: CpuMode = "payload"
DEFAULT_REGISTRY = "payloads"
IGNORED_KEY_PREFIX = "x-"  # A top-level key with this prefix is ignored, so it can define YAML anchors.


class KernelSettings(NamedTuple):
    """A kernel's manifest entry, without its signatures.

    Attributes:
        function: The kernel function, as `module:name` or `file.py:name`.
        reference: A JAX function with the same parameters that computes the expected result.
        sample: A function that returns valid inputs for a signature.
        grad: The arguments to differentiate. None selects the default of a stock kernel.
        precision: JAX's default matmul precision.
        tolerance: The relative error that numeric checks allow. None selects the default.
        tuned: The parameter names under `tune`.
        partial_outputs: Whether the kernel leaves part of an output unwritten on purpose.
    """

    function: str
    reference: str | None = None
    sample: str | None = None
    grad: tuple[str, ...] | None = None
    precision: str | None = None
    tolerance: float | None = None
    tuned: tuple[str, ...] = ()
    partial_outputs: bool = False


TuningConfig = Mapping[str, StaticValue]  # A value for each tuned parameter.
