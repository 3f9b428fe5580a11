"""Builds the table entry of one signature, by tracing it for a TPU or translating a TPU entry for the cpu target."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pallas_aot.compiler.protocol import Failure, KernelInfo, TracedEntry, TranslateRequest
from pallas_aot.compiler.worker.errors import StepError
from pallas_aot.compiler.worker.frontend.tracing import format_output_mismatch, get_inexact_indices
from pallas_aot.compiler.worker.steps import StepRunner, Steps, TraceSpec
from pallas_aot.payloads.artifacts import Artifact, Check
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import DeviceGeometry
from pallas_aot.registry.revisions import read_artifact
from pallas_aot.registry.stores import DirectoryStore
from pallas_aot.registry.traversal import read_check

_CPU_FALLBACK_HINT = (
    "Set `cpu: reference` to run the kernel's `reference` on the cpu target, "
    "or `cpu: skip` to omit the kernel from that target."
)


@dataclass(frozen=True)
class EntryBuilder:
    """The builder of one kernel's entries, which runs each step in a fork and stores the results in `cache`."""

    run_step: StepRunner
    cache: DirectoryStore
    kernel_info: KernelInfo

    def trace_entry(self, trace_spec: TraceSpec) -> TracedEntry:
        """Trace the kernel, its `sample` and its `reference`, and store them as an entry."""
        # Payloads have no source locations, so a failed trace is repeated with them, to find the source line.
        if not trace_spec.keep_locations:
            with contextlib.suppress(StepError):
                return self._trace_entry_once(trace_spec)
            self._trace_entry_once(trace_spec._replace(keep_locations=True))
        return self._trace_entry_once(trace_spec)

    def _trace_entry_once(self, trace_spec: TraceSpec) -> TracedEntry:
        artifact = self.trace_kernel(trace_spec)
        check = self.trace_check(trace_spec)
        failure = None
        if "reference" in self.kernel_info.roles:
            try:
                reference = self.trace_reference(trace_spec, artifact)
            except StepError as error:
                # Build the entry without a reference that JAX cannot trace. `verify --run` can still run it eagerly.
                failure = _get_reference_failure(error)
            else:
                if reference.outputs != artifact.outputs:
                    raise StepError(Failure(format_output_mismatch(artifact.outputs, reference.outputs)))
                check = check._replace(reference=reference)
        return self._store_entry(trace_spec, artifact, check, failure)

    def trace_check(self, trace_spec: TraceSpec) -> Check:
        """Trace the kernel's `sample`, and return a `Check` that has it and the `tolerance`, but no reference yet."""
        check = Check()
        if "sample" in self.kernel_info.roles:
            with _add_error_context("The kernel's `sample` failed."):
                check = self.run_step(Steps.trace_sample, trace_spec._replace(role="sample", matmul_precision=None))
        return check._replace(tolerance=self.kernel_info.tolerance)

    def trace_gradient(self, trace_spec: TraceSpec) -> TracedEntry:
        """Trace and store only the forward and backward programs.

        Falls back to a complete entry if that fails or gives no gradient, since the call program shows the cause.
        """
        with contextlib.suppress(StepError):
            if gradient_artifact := self.run_step(Steps.trace_gradient, trace_spec):
                return self._store_entry(trace_spec, gradient_artifact, Check(), None)
        return self.trace_entry(trace_spec)

    def trace_kernel(self, trace_spec: TraceSpec) -> Artifact:
        """Trace the kernel's call program and, if `grad` is set, its forward and backward programs."""
        artifact = self.run_step(Steps.trace_call, trace_spec)
        with _add_error_context("The backward pass cannot be built."):
            return self._add_gradient(artifact, Steps.trace_gradient, trace_spec)

    def trace_reference(self, trace_spec: TraceSpec, kernel: Artifact) -> Artifact:
        """Trace the `reference` with outputs that match `kernel`, and its gradient if JAX can differentiate it."""
        reference_spec = trace_spec.to_reference_spec(kernel)
        return self._add_gradient(
            self.run_step(Steps.trace_call, reference_spec), Steps.trace_gradient_if_differentiable, reference_spec
        )

    def _add_gradient(
        self, artifact: Artifact, step: Callable[[Steps, TraceSpec], Artifact | None], trace_spec: TraceSpec
    ) -> Artifact:
        if not self.kernel_info.grad or not get_inexact_indices(artifact.outputs):
            return artifact
        gradient_artifact = self.run_step(step, trace_spec)
        if gradient_artifact is None:
            return artifact
        if gradient_artifact.outputs != artifact.outputs:
            call_outputs = ", ".join(map(str, artifact.outputs))
            forward_outputs = ", ".join(map(str, gradient_artifact.outputs))
            raise StepError(
                Failure(
                    f"The function returns {call_outputs}, but its forward rule returns {forward_outputs}. "
                    "Make the forward rule of its `custom_vjp` return the same shapes and dtypes."
                )
            )
        # If the call program has no Mosaic call, take `origin` from the gradient, whose programs may have one.
        origin = "mosaic" if artifact.call.calls else gradient_artifact.origin
        return artifact._replace(gradient=gradient_artifact.gradient, origin=origin)

    def translate_entry(
        self, request: TranslateRequest, trace_spec: TraceSpec, geometry: DeviceGeometry
    ) -> TracedEntry:
        """Translate the TPU entry `request.source` into an entry for the cpu target, and store it."""
        artifact = read_artifact(self.cache, request.source.entry.artifact)
        check = read_check(self.cache, request.source.entry.check)
        failure = request.source.reference_failure
        reference = None
        if check.reference:
            dump_directory = _get_dump_subdirectory(trace_spec, "reference")
            try:
                reference = self.run_step(Steps.translate_artifact, check.reference, geometry, dump_directory)
            except StepError as error:
                failure = _get_reference_failure(error)
        if request.use_reference:
            artifact = _substitute_reference(artifact, reference, failure)
            # The reference now replaces the kernel, so omit it from the check, which would compare it with itself.
            reference = None
        else:
            artifact = self._translate_kernel(artifact, trace_spec, geometry)
        sample = None
        if check.sample:
            with _add_error_context("The kernel's `sample` failed."):
                sample = self.run_step(Steps.translate_program, check.sample, geometry, trace_spec.dump_directory)
        return self._store_entry(trace_spec, artifact, check._replace(reference=reference, sample=sample), failure)

    def _translate_kernel(self, artifact: Artifact, trace_spec: TraceSpec, geometry: DeviceGeometry) -> Artifact:
        try:
            return self.run_step(Steps.translate_artifact, artifact, geometry, trace_spec.dump_directory)
        except StepError as error:
            failure = error.failure
        # Stored payloads have no source locations, so trace again to find the user's line.
        located_spec = trace_spec._replace(keep_locations=True, dump_directory=None)
        try:
            self.run_step(Steps.translate_artifact, self.trace_kernel(located_spec), geometry)
        except StepError as error:
            failure = failure._replace(frame=error.failure.frame)
        raise StepError(failure._replace(message=f"{failure.message}\n{_CPU_FALLBACK_HINT}"))

    def _store_entry(
        self, trace_spec: TraceSpec, artifact: Artifact, check: Check, reference_failure: Failure | None
    ) -> TracedEntry:
        if version := self.kernel_info.stablehlo:
            dump_directory = _get_dump_subdirectory(trace_spec, "stablehlo")
            artifact, check = self.run_step(Steps.add_stablehlo, artifact, check, version, dump_directory)
        artifact_ref = self.cache.write_blob(encode_json(artifact))
        check_ref = None if check == Check() else self.cache.write_blob(encode_json(check))
        return TracedEntry(Entry(artifact_ref, check_ref), artifact.origin, reference_failure)


def _get_dump_subdirectory(trace_spec: TraceSpec, name: str) -> str | None:
    return trace_spec.dump_directory and os.path.join(trace_spec.dump_directory, name)


def _get_reference_failure(error: StepError) -> Failure:
    """Return why the entry has no reference. Raise on out-of-memory, so that no entry depends on the machine."""
    if error.failure.is_out_of_memory:
        raise error.prepend_context("The kernel's `reference` ran out of memory while it was traced.")
    return error.failure


def _substitute_reference(kernel: Artifact, reference: Artifact | None, failure: Failure | None) -> Artifact:
    """Return `reference` as the kernel's artifact, for `cpu: reference`."""
    if failure:
        raise StepError(failure).prepend_context("`cpu: reference` needs a `reference` that JAX can trace.")
    if reference is None:
        raise StepError(Failure("`cpu: reference` needs a `reference`: a JAX function that computes the same outputs."))
    if kernel.gradient and not reference.gradient:
        raise StepError(Failure("With `grad`, `cpu: reference` needs a `reference` that JAX can differentiate."))
    return reference._replace(origin="reference", result=kernel.result)


@contextlib.contextmanager
def _add_error_context(context_message: str) -> Iterator[None]:
    """Prepend `context_message` to the message of a `StepError` that the block raises."""
    try:
        yield
    except StepError as error:
        raise error.prepend_context(context_message) from None
