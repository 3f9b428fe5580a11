"""The result of `verify --run` for a run that had faults, or that used an operation that the executor lacks."""

from dataclasses import replace

from pallas_aot.compiler.diagnostics import find_user_frame
from pallas_aot.compiler.mosaic.executor import Fault, FaultKind
from pallas_aot.compiler.protocol import FAILED, NOT_RUN, CheckResult
from pallas_aot.compiler.worker.run.execution import ArtifactRunResult
from pallas_aot.payloads.artifacts import ProgramKind
from pallas_aot.payloads.formatting import quote_name


def report_execution_errors(
    stored_result: ArtifactRunResult, located_result: ArtifactRunResult, sample_hint: str
) -> CheckResult | None:
    """Return the result for an operation that the executor lacks or for faults, or None if there are neither."""
    if stored_result.unsupported_error:
        located_error = located_result.unsupported_error or stored_result.unsupported_error
        return CheckResult(NOT_RUN, str(stored_result.unsupported_error), find_user_frame(located_error.frames))
    faults = _merge_faults(stored_result, located_result)
    if not faults:
        return None
    detail = "\n".join(_format_fault(program_kind, fault) for program_kind, fault in faults) + sample_hint
    _, first_fault = faults[0]
    return CheckResult(FAILED, detail, find_user_frame(first_fault.frames))


def _merge_faults(
    stored_result: ArtifactRunResult, located_result: ArtifactRunResult
) -> list[tuple[ProgramKind, Fault]]:
    """Return the faults of the stored programs, with the source locations from the run of a new trace.

    If the stored programs have no fault, return the failed debug checks, which only the new trace contains.
    """
    if not stored_result.faults:
        return [(kind, fault) for kind, fault in located_result.faults if fault.kind is FaultKind.FAILED_CHECK]
    frames = {(program_kind, fault.kind): fault.frames for program_kind, fault in located_result.faults}
    return [
        (program_kind, replace(fault, frames=frames.get((program_kind, fault.kind), ())))
        for program_kind, fault in stored_result.faults
    ]


def _format_fault(program_kind: ProgramKind, fault: Fault) -> str:
    step = f", at grid step ({', '.join(map(str, fault.step))})" if fault.step else ""
    return f"{quote_name(fault.kernel)} ({program_kind}) has {fault.kind.value}{step}. {fault.detail}".strip()
