"""The steps of `verify --run` for one signature: execute the stored programs, explain any fault, and compare."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pallas_aot.compiler.protocol import (
    FAILED,
    PASSED,
    UNDECIDED,
    CheckResult,
    RunRequest,
    RunResult,
)
from pallas_aot.compiler.worker.entry_builder import EntryBuilder
from pallas_aot.compiler.worker.errors import StepError
from pallas_aot.compiler.worker.isolation.dependency_tracker import DependencyTracker
from pallas_aot.compiler.worker.run.execution import ArtifactRunResult
from pallas_aot.compiler.worker.run.failure_archive import save_failure
from pallas_aot.compiler.worker.run.fault_report import report_execution_errors
from pallas_aot.compiler.worker.run.reference_check import ReferenceChecker
from pallas_aot.compiler.worker.steps import Steps, TraceSpec
from pallas_aot.numerics.comparison import format_sample_hint
from pallas_aot.numerics.evaluation import NamedArrays
from pallas_aot.numerics.mismatch_report import format_mismatches
from pallas_aot.numerics.unwritten import find_unwritten_elements
from pallas_aot.payloads.artifacts import Artifact
from pallas_aot.payloads.mosaic_calls import extract_mosaic_bytecode
from pallas_aot.payloads.signatures import Signature
from pallas_aot.registry.revisions import read_artifact, read_payloads
from pallas_aot.registry.stores import DirectoryStore

_MAX_PRINTED_LINES = 1000


@dataclass(frozen=True)
class ExecutionChecker:
    """The `verify --run` check of one entry in `registry`."""

    entry_builder: EntryBuilder
    registry: DirectoryStore
    request: RunRequest
    trace_spec: TraceSpec
    tracker: DependencyTracker
    allows_partial_outputs: bool

    def run_check(self) -> RunResult:
        """Execute the entry, and report an unsupported operation, its faults, or the comparison with the reference."""
        artifact = read_artifact(self.registry, self.request.entry.artifact)
        # Use the kernel's current `sample` and `tolerance`, which may have changed since the entry was built.
        check = self.entry_builder.trace_check(self.trace_spec)
        inputs = self.entry_builder.run_step(Steps.make_inputs, self.entry_builder.cache.path, self.request.key, check)
        if self.request.cpu_model:
            stored_result, located_result = self._execute_cpu_entry(artifact, inputs)
        else:
            stored_result = self._execute_artifact(self.registry, artifact, inputs)
            located_result = self._execute_with_locations(
                inputs, is_required=bool(stored_result.faults or stored_result.unsupported_error)
            )
        kernel_info = self.entry_builder.kernel_info
        has_reference = "reference" in kernel_info.roles
        sample_hint = format_sample_hint(Signature.from_key(self.request.key), check)
        check_result = report_execution_errors(stored_result, located_result, sample_hint)
        unwritten_masks = {}
        # The comparison with a reference already fails on unwritten elements, unless they are allowed.
        if check_result is None and artifact.origin != "plain" and (self.allows_partial_outputs or not has_reference):
            unwritten_masks = self._find_unwritten_elements(artifact, inputs, stored_result, located_result)
            check_result = self._report_unwritten_elements(unwritten_masks, sample_hint)
        is_reference_missing = check_result is None and not has_reference
        expected: NamedArrays = {}
        if check_result is None and has_reference:
            reference_checker = ReferenceChecker(self.entry_builder, self.request, self.trace_spec, artifact, check)
            check_result, expected = reference_checker.compare_values(inputs, stored_result.values, unwritten_masks)
        if check_result is None:
            check_result = CheckResult(
                PASSED, "with no fault. The kernel has no reference, so its outputs were not compared"
            )
        if check_result.status != PASSED and check_result.frame is None:
            check_result = check_result._replace(frame=kernel_info.frame)
        if check_result.status == FAILED and self.request.failure_path:
            signature = Signature.from_key(self.request.key)
            with self.tracker.pause_tracking():
                save_failure(
                    Path(self.request.failure_path), artifact, signature, inputs, stored_result.values, expected
                )
        return RunResult(check_result, _truncate_lines(stored_result.printed_lines), is_reference_missing)

    def _execute_artifact(
        self, store: DirectoryStore, artifact: Artifact, inputs: list[np.ndarray]
    ) -> ArtifactRunResult:
        return self.entry_builder.run_step(
            Steps.execute_artifact, store.path, artifact, self.request.key, inputs, self.request.geometry
        )

    def _execute_cpu_entry(
        self, artifact: Artifact, inputs: list[np.ndarray]
    ) -> tuple[ArtifactRunResult, ArtifactRunResult]:
        """Run the stored `artifact` to get the values, and the payloads of a new trace to detect faults.

        The cpu target stores translated payloads, which report no fault. With `cpu: reference` it stores the
        reference, so the values then come from the new trace too.
        """
        if artifact.origin == "plain":
            return self._execute_artifact(self.registry, artifact, inputs), ArtifactRunResult()
        traced_result = self._execute_artifact(self.entry_builder.cache, self._located_artifact, inputs)
        if traced_result.faults or traced_result.unsupported_error or artifact.origin == "reference":
            return traced_result, traced_result
        stored_result = self._execute_artifact(self.registry, artifact, inputs)
        return replace(stored_result, printed_lines=traced_result.printed_lines), traced_result

    @functools.cached_property
    def _located_artifact(self) -> Artifact:
        """A new trace of the kernel, with source locations and debug checks."""
        return self.entry_builder.trace_kernel(self.trace_spec._replace(keep_locations=True, enable_debug_checks=True))

    def _find_unwritten_elements(
        self,
        artifact: Artifact,
        inputs: list[np.ndarray],
        stored_result: ArtifactRunResult,
        located_result: ArtifactRunResult,
    ) -> dict[str, np.ndarray]:
        """Run the payloads again with other contents of uninitialized memory, and return masks of what changed."""
        store = self.registry
        first_result = stored_result
        if self.request.cpu_model:  # A stored translation has the contents of uninitialized memory built in.
            store = self.entry_builder.cache
            artifact = self._located_artifact
            first_result = located_result
        second_values = self.entry_builder.run_step(
            Steps.execute_with_alternate_fill, store.path, artifact, self.request.key, inputs, self.request.geometry
        )
        return find_unwritten_elements(first_result.values, second_values)

    def _report_unwritten_elements(self, masks: Mapping[str, np.ndarray], sample_hint: str) -> CheckResult | None:
        """Return the result for the unwritten elements in `masks`, or None if there are none or they are allowed."""
        for name, mask in masks.items():
            if not self.allows_partial_outputs:
                lines = [
                    f"{name} has elements that are unwritten or derive from unwritten memory. "
                    f"If that is intended, set `partial_outputs: true`.{sample_hint}",
                    *format_mismatches(mask),
                ]
                # Random indices or lengths may have left the elements unwritten.
                return CheckResult(UNDECIDED if sample_hint else FAILED, "\n".join(lines))
            if mask.all():
                return CheckResult(
                    UNDECIDED, f"Every element of {name} is unwritten or derives from unwritten memory.{sample_hint}"
                )
        return None

    def _execute_with_locations(self, inputs: list[np.ndarray], *, is_required: bool) -> ArtifactRunResult:
        """Execute a new trace that has source locations and `pl.debug_check`, which stored payloads usually lack.

        Unless `is_required` is set, the trace is executed only if it contains a debug check.
        """
        try:
            artifact = self._located_artifact
            payloads = [
                payload
                for program in artifact.get_programs().values()
                for payload in read_payloads(self.entry_builder.cache, program)
            ]
            if is_required or any(b"cf.assert" in extract_mosaic_bytecode(payload) for payload in payloads):
                return self._execute_artifact(self.entry_builder.cache, artifact, inputs)
        except StepError as error:
            # Ignore a failure to trace or run the current sources, since the result of the stored programs is still
            # valid.
            # Ignoring an out-of-memory error would pass the entry without its debug checks, and cache that result.
            if error.failure.is_out_of_memory and not is_required:
                raise
        return ArtifactRunResult()


def _truncate_lines(lines: Sequence[str]) -> tuple[str, ...]:
    if len(lines) <= _MAX_PRINTED_LINES:
        return tuple(lines)
    return (*lines[:_MAX_PRINTED_LINES], f"... and {len(lines) - _MAX_PRINTED_LINES:,} more lines")
