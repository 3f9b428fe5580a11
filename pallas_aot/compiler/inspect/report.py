"""The facts that `inspect` reports about artifacts, which `text_format.py` and `json_format.py` both print."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pallas_aot.compiler.inspect.client import analyze_payloads
from pallas_aot.compiler.inspect.messages import AnalysisFailure, AnalysisRequest, CallAnalysis, list_buffer_labels
from pallas_aot.compiler.inspect.roofline import Roofline
from pallas_aot.compiler.toolchain.releases import JAX_RELEASES
from pallas_aot.compiler.verify.memory_check import MemoryUsage, compute_memory_usage
from pallas_aot.payloads.artifacts import Artifact, Program, ProgramKind
from pallas_aot.payloads.errors import BuildError
from pallas_aot.payloads.formatting import escape_control_characters, quote_name
from pallas_aot.payloads.mosaic_calls import BufferInfo, MosaicCall
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CHIPS, CPU, Chip
from pallas_aot.registry.revisions import Revision, read_artifact, read_payloads
from pallas_aot.registry.traversal import SignatureRow

_SPARSECORE_FAILURE = AnalysisFailure("the kernel runs on a SparseCore")
_TRANSLATED_REASON = "the TPU's payloads are translated to XLA operations for the cpu target"
_NO_PAYLOAD_REASONS = {
    "interpreter": "pallas-aot 0.1.0 built this artifact with the Pallas interpreter",
    "reference": "this artifact is built from the kernel's reference",
    "plain": "the function reaches no Pallas call",
    "mosaic": "this pass reaches no Pallas call",
}


class BufferReport(NamedTuple):
    """A memory argument of a call, with its `label`, such as "operand 2", and its index map if that is known."""

    label: str
    info: BufferInfo
    index_map: str | None


class CallReport(NamedTuple):
    """A Mosaic call on `chip`, with its `analysis`, which is None if none was requested."""

    call: MosaicCall
    chip: Chip
    analysis: CallAnalysis | AnalysisFailure | None

    @property
    def buffers(self) -> list[BufferReport]:
        """The call's operands, outputs and scratch buffers."""
        index_maps = self.analysis.index_maps if isinstance(self.analysis, CallAnalysis) else {}
        pairs = zip(list_buffer_labels(self.call), self.call.buffers)
        return [BufferReport(label, buffer, index_maps.get(label)) for label, buffer in pairs]

    @property
    def memory_usages(self) -> list[MemoryUsage]:
        """The VMEM and SMEM usage. The memory of a SparseCore is not accounted for."""
        return [] if self.call.sparsecore else compute_memory_usage(self.call, self.chip)

    @property
    def roofline(self) -> Roofline | AnalysisFailure | None:
        """The roofline, the reason why there is none, or None if none was requested."""
        if not isinstance(self.analysis, CallAnalysis):
            return self.analysis
        work = self.analysis.work
        return work if isinstance(work, AnalysisFailure) else Roofline(work, self.call, self.chip)


class ArtifactReport(NamedTuple):
    """The artifact of `row`, with the `calls` of its program of `program_kind`."""

    row: SignatureRow
    artifact: Artifact
    program_kind: ProgramKind
    calls: Sequence[CallReport] = ()

    @property
    def program(self) -> Program | None:
        """The reported program, or None if it was not built."""
        return self.artifact.get_programs().get(self.program_kind)

    @property
    def signature(self) -> Signature:
        """The signature that the artifact was built for."""
        return Signature.from_key(self.row.key)

    @property
    def gradient_inputs(self) -> list[str]:
        """The names of the inputs that get a gradient."""
        input_names = list(self.signature.get_tensor_specs())
        return [input_names[index] for index in self.artifact.gradient.inputs] if self.artifact.gradient else []

    @property
    def no_payload_reason(self) -> str | None:
        """The reason why the program has no Mosaic call, or None if it has one or was not built."""
        if self.program is None or self.program.calls:
            return None
        is_translated = self.row.target == CPU and self.artifact.origin == "mosaic"
        return _TRANSLATED_REASON if is_translated else _NO_PAYLOAD_REASONS[self.artifact.origin]


def make_reports(
    revision: Revision,
    rows: Sequence[SignatureRow],
    program_kind: ProgramKind,
    python: str | None,
    roofline: bool | None,
) -> list[ArtifactReport]:
    """Return the report of each of `rows`.

    `roofline` says whether to analyze the payloads. None does so if that needs no installation.
    """
    reports = [ArtifactReport(row, read_artifact(revision.store, row.entry.artifact), program_kind) for row in rows]
    analyses = {} if roofline is False else _analyze_programs(revision, reports, python, may_install=bool(roofline))
    for index, report in enumerate(reports):
        if program := report.program:
            calls = [
                CallReport(call, CHIPS[report.row.target.chip], analyses.get((program, call_index)))
                for call_index, call in enumerate(program.calls)
            ]
            reports[index] = report._replace(calls=calls)
    return reports


def check_rooflines(reports: Sequence[ArtifactReport]) -> None:
    """Raise BuildError if a TensorCore call in `reports` has no roofline."""
    for call_report in (call_report for report in reports for call_report in report.calls):
        if isinstance(call_report.roofline, AnalysisFailure) and not call_report.call.sparsecore:
            reason = escape_control_characters(call_report.roofline.reason)
            raise BuildError(f"--roofline cannot count the call {quote_name(call_report.call.name)}: {reason}.")


def _analyze_programs(
    revision: Revision, reports: Sequence[ArtifactReport], python: str | None, *, may_install: bool
) -> Mapping[tuple[Program, int], CallAnalysis | AnalysisFailure]:
    """Return the analysis of each call, by its program and its index. A program of several targets is analyzed once."""
    requests = {
        (program, index): AnalysisRequest(call, config)
        for program in dict.fromkeys(report.program for report in reports)
        if program and program.calls
        for index, (call, config) in enumerate(zip(program.calls, read_payloads(revision.store, program)))
    }
    tensorcore_requests = {key: request for key, request in requests.items() if not request.call.sparsecore}
    versions = {revision.read_table(report.row.target, report.row.kernel).header.jax for report in reports}
    newest_version = next((version for version in reversed(JAX_RELEASES) if version in versions), "")
    results = analyze_payloads(list(tensorcore_requests.values()), newest_version, python, may_install=may_install)
    return {**dict.fromkeys(requests, _SPARSECORE_FAILURE), **dict(zip(tensorcore_requests, results))}
