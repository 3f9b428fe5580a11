"""The last step of `verify --run` for one signature: the comparison of the kernel's values with its `reference`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pallas_aot.compiler.protocol import FAILED, PASSED, UNDECIDED, CheckResult, Failure, RunRequest
from pallas_aot.compiler.worker.entry_builder import EntryBuilder
from pallas_aot.compiler.worker.errors import StepError
from pallas_aot.compiler.worker.frontend.tracing import format_output_mismatch
from pallas_aot.compiler.worker.run.execution import round_to_dtype
from pallas_aot.compiler.worker.steps import Steps, TraceSpec
from pallas_aot.numerics.comparison import Comparison, compare_outputs
from pallas_aot.numerics.evaluation import NamedArrays
from pallas_aot.numerics.finite_differences import GradientChecker
from pallas_aot.numerics.unwritten import clear_elements
from pallas_aot.payloads.artifacts import Artifact, Check
from pallas_aot.payloads.signatures import Signature


@dataclass(frozen=True)
class ReferenceChecker:
    """The comparison of one stored `artifact` with the kernel's `reference` as it is in the current sources."""

    entry_builder: EntryBuilder
    request: RunRequest
    trace_spec: TraceSpec
    artifact: Artifact
    check: Check

    def compare_values(
        self, inputs: list[np.ndarray], actual: NamedArrays, ignored_masks: Mapping[str, np.ndarray]
    ) -> tuple[CheckResult, NamedArrays]:
        """Return the result of comparing `actual` with the reference on `inputs`, and the reference's values.

        `ignored_masks` selects, by array name, the elements that are not compared.
        """
        actual = clear_elements(actual, ignored_masks)
        try:
            expected = self._run_reference(inputs, with_gradients=True)
            if not expected:
                detail = "The kernel's payloads ran, but the executor cannot run the payloads of its `reference`."
                return CheckResult(UNDECIDED, detail), {}
            signature = Signature.from_key(self.request.key)
            comparison = compare_outputs(
                actual, clear_elements(expected, ignored_masks), "its reference", signature, self.check
            )
            if comparison.is_match and actual.keys() - expected.keys():
                comparison = self._check_gradients(inputs, actual) or comparison
        except StepError as error:
            return _to_check_result(error.failure), {}
        detail = "\n".join([comparison.detail, *comparison.mismatch_lines])
        return CheckResult(PASSED if comparison.is_match else FAILED, detail), expected

    def _check_gradients(self, inputs: list[np.ndarray], actual: NamedArrays) -> Comparison | None:
        """Compare the gradients in `actual` with finite differences. Return None if those are inconclusive."""
        signature = Signature.from_key(self.request.key)
        run_reference = functools.partial(self._run_reference, with_gradients=False)
        checker = GradientChecker(self.artifact, signature, run_reference, round_to_dtype)
        try:
            return checker.check_gradients(inputs, actual, self.check.tolerance or 0)
        except StepError as error:  # The reference may reject inputs that differ from those of the `sample`.
            if error.failure.is_out_of_memory:
                raise
            return None

    @functools.cached_property
    def _mosaic_reference(self) -> Artifact | None:
        """The traced reference if it has Pallas calls, and otherwise None."""
        try:
            reference = self.entry_builder.trace_reference(self.trace_spec, self.artifact)
        except StepError as error:  # The reference may use NumPy. If it has an error, the eager run reports that.
            if error.failure.is_out_of_memory:
                raise
            return None
        if reference.origin != "mosaic":
            return None
        if reference.outputs != self.artifact.outputs:
            raise StepError(Failure(format_output_mismatch(self.artifact.outputs, reference.outputs)))
        return reference

    def _run_reference(self, inputs: list[np.ndarray], *, with_gradients: bool) -> NamedArrays:
        """Run the reference: on the executor if it has Pallas calls, and otherwise eagerly."""
        run_step = self.entry_builder.run_step
        if reference := self._mosaic_reference:
            directory = self.entry_builder.cache.path
            key = self.request.key
            return run_step(Steps.execute_artifact, directory, reference, key, inputs, self.request.geometry).values
        artifact = self.artifact if with_gradients else self.artifact._replace(gradient=None)
        return run_step(Steps.run_reference, self.trace_spec.to_reference_spec(self.artifact), artifact, inputs)


def _to_check_result(failure: Failure) -> CheckResult:
    """Return the result for a reference that raised an error or ran out of memory."""
    if failure.is_out_of_memory:
        cause = "The payloads ran, but the kernel's `reference` ran out of memory. Try a lower --jobs."
        return CheckResult(UNDECIDED, f"{cause}\n{failure.message}", failure.frame)
    cause = "The payloads ran, but the kernel's `reference` failed."
    return CheckResult(FAILED, f"{cause}\n{failure.message}", failure.frame)
