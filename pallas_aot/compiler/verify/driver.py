"""The verify driver: runs every check on every payload of a manifest's registry."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.model import Manifest
from pallas_aot.compiler.protocol import (
    FAILED,
    UNDECIDED,
    CheckResult,
    Job,
    KernelTarget,
)
from pallas_aot.compiler.scheduling.failures import raise_failures
from pallas_aot.compiler.scheduling.inspection import inspect_manifest
from pallas_aot.compiler.scheduling.scheduler import ProgressListener, Scheduler, SchedulerOptions
from pallas_aot.compiler.verify.jaxlib_checks import JaxlibChecker, StoredPayload
from pallas_aot.compiler.verify.memory_check import check_memory
from pallas_aot.compiler.verify.old_builds import find_program_defects, format_defects
from pallas_aot.compiler.verify.results import (
    PayloadId,
    PayloadReport,
    StaticCheckResults,
    VerificationReport,
    get_worst_status,
)
from pallas_aot.compiler.verify.runs import RunBatch, run_entries
from pallas_aot.payloads.errors import PallasAotError
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import CHIPS, CPU
from pallas_aot.registry.revisions import open_revision, read_artifact
from pallas_aot.registry.selection import select_signatures
from pallas_aot.registry.stores import DirectoryStore, Store
from pallas_aot.registry.traversal import iter_signature_rows


def verify_manifest(
    path: Path,
    options: SchedulerOptions,
    listener: ProgressListener,
    *,
    vmem_limit: int | None = None,
    run: bool = False,
    only: Sequence[str] = (),
    signature: str | None = None,
    failure_directory: Path | None = None,
) -> VerificationReport:
    """Check the current revision of the manifest's registry.

    Args:
        path: The manifest file.
        options: The worker settings.
        listener: The receiver of progress events and messages.
        vmem_limit: The scoped VMEM limit in bytes, if it overrides libtpu's default.
        run: Also run each entry on the CPU, and compare it with the reference.
        only: The kernels to check, or empty for all.
        signature: The number or text of the signatures to check, or None for all.
        failure_directory: The directory for the arrays of each failed run, or None to save none.
    """
    manifest = read_manifest(path)
    manifest.raise_diagnostics()
    store = DirectoryStore(manifest.registry)
    revision = open_revision(store)
    listener.on_message(f"Checking revision {revision.ref.digest[:12]} in {store.name}, as it was last built.")
    verifier = StaticVerifier(JaxlibChecker(options, listener.on_message), vmem_limit)
    kernels: Sequence[str | None] = only or [None]
    rows = [row for kernel in kernels for row in iter_signature_rows(revision, kernel=kernel)]
    entries = {Job(row.kernel, row.target, row.key): row.entry for row in select_signatures(rows, signature)}
    tpu_entries = {job: entry for job, entry in entries.items() if job.target != CPU}
    jax_versions = {
        kernel_target: revision.read_table(kernel_target.target, kernel_target.kernel).header.jax
        for kernel_target in {job.kernel_target for job in tpu_entries}
    }
    payload_reports = verifier.check_entries(store, tpu_entries, jax_versions)
    failed_reports = [
        report
        for report in payload_reports.values()
        if get_worst_status(report.check_results) == FAILED and report.payload_id.job.kernel in manifest.kernels
    ]
    if failed_reports:
        # Finding source lines needs JAX and the kernel sources. Without them, report the failed checks without lines.
        with contextlib.suppress(PallasAotError):
            for report in _add_source_locations(failed_reports, manifest, options, verifier):
                payload_reports[report.payload_id] = report
    runs = RunBatch({}, is_complete=True)
    if run:
        entries_to_run = {
            job: entry for job, entry in entries.items() if not _repeats_tpu_entry(job, tpu_entries, manifest)
        }
        runs = run_entries(manifest, store, entries_to_run, options, listener, failure_directory=failure_directory)
    is_complete = verifier.jaxlib_checker.is_complete and runs.is_complete
    return VerificationReport(tuple(payload_reports.values()), runs.results, is_complete)


def _repeats_tpu_entry(job: Job, tpu_jobs: Collection[Job], manifest: Manifest) -> bool:
    """Return whether `job` is for the cpu target and has the same payloads as a job in `tpu_jobs`."""
    has_cpu_choices = (CPU, job.kernel) in manifest.tuned
    return job.target == CPU and job._replace(target=manifest.cpu_model) in tpu_jobs and not has_cpu_choices


class StaticVerifier(NamedTuple):
    """The read, compile and memory checks, which need no kernel sources and execute no payload.

    Attributes:
        jaxlib_checker: The runner of the read and compile checks.
        vmem_limit: The scoped VMEM limit in bytes, if it overrides libtpu's default.
    """

    jaxlib_checker: JaxlibChecker
    vmem_limit: int | None = None

    def check_entries(
        self, store: Store, entries: Mapping[Job, Entry], jax_versions: Mapping[KernelTarget, str]
    ) -> dict[PayloadId, PayloadReport]:
        """Return a report for each payload of `entries`. `jax_versions` has the JAX release that built each table."""
        payloads = dict(_iterate_payloads(store, entries, jax_versions))
        all_jaxlib_results = self.jaxlib_checker.check_payloads(list(payloads.values()))
        payload_reports = {}
        for (payload_id, payload), jaxlib_results in zip(payloads.items(), all_jaxlib_results):
            memory_result = check_memory(payload.call, CHIPS[payload.target.chip], self.vmem_limit)
            read_result = _check_stablehlo_payload(payload) or _add_known_defects(jaxlib_results.read, payload)
            payload_reports[payload_id] = PayloadReport(
                payload_id, payload.call.name, StaticCheckResults(read_result, jaxlib_results.compile, memory_result)
            )
        return payload_reports


def _add_known_defects(read_result: CheckResult, payload: StoredPayload) -> CheckResult:
    """Return `read_result`, extended with any known miscompilation of `payload` by an earlier pallas-aot release."""
    defects = find_program_defects(payload.store, payload.program, payload.target, payload.jax)
    if not defects:
        return read_result
    is_failed = read_result.status == FAILED or any(defect.is_certain for defect in defects)
    detail = "\n".join([read_result.detail, format_defects(defects)]).strip()
    return CheckResult(FAILED if is_failed else UNDECIDED, detail, read_result.frame)


def _check_stablehlo_payload(payload: StoredPayload) -> CheckResult | None:
    """Return a failure if the StableHLO module does not contain the same payload as the HLO module.

    The other checks read the payload from the HLO, so they apply to torch_tpu only if the bytes are identical.
    """
    program = payload.program
    if program.stablehlo is None:
        return None
    payload_bytes = payload.store.read_blob(program.hlo)[payload.call.start : payload.call.end]
    if payload_bytes in payload.store.read_blob(program.stablehlo):
        return None
    return CheckResult(
        FAILED, "The StableHLO module for torch_tpu does not contain the HLO module's payload. Run `pallas-aot build`."
    )


def _iterate_payloads(
    store: Store, entries: Mapping[Job, Entry], jax_versions: Mapping[KernelTarget, str]
) -> Iterator[tuple[PayloadId, StoredPayload]]:
    for job, entry in entries.items():
        for program_kind, program in read_artifact(store, entry.artifact).get_programs().items():
            payloads = StoredPayload.list_from_program(store, program, job.target, jax_versions[job.kernel_target])
            for call_index, payload in enumerate(payloads):
                yield PayloadId(job, program_kind, call_index), payload


def _add_source_locations(
    failed_reports: list[PayloadReport], manifest: Manifest, options: SchedulerOptions, verifier: StaticVerifier
) -> Iterator[PayloadReport]:
    """Yield each report with a source line for its failed checks.

    Stored payloads have no source locations, so this traces again with locations and repeats the checks.
    """
    jobs = list(dict.fromkeys(report.payload_id.job for report in failed_reports))
    with Scheduler(manifest, options._replace(purpose="locate")) as scheduler:
        inspection = inspect_manifest(scheduler, sorted({job.kernel_target for job in jobs}))
        configured_jobs = inspection.tuning_table.apply_configs(jobs)
        batch = scheduler.trace_jobs(configured_jobs.values())
    raise_failures(inspection.failures, batch.failures)
    entries = {job: batch.entries[configured_job].entry for job, configured_job in configured_jobs.items()}
    jax_versions = {kernel_target: kernel_info.jax for kernel_target, kernel_info in inspection.kernel_infos.items()}
    retraced_reports = verifier.check_entries(scheduler.store, entries, jax_versions)
    for report in failed_reports:
        definition_frame = inspection.kernel_infos[report.payload_id.job.kernel_target].frame
        retraced_report = retraced_reports.get(report.payload_id, report)
        check_results = []
        for check_result, retraced_result in zip(report.check_results, retraced_report.check_results):
            if check_result.status == FAILED:
                check_result = check_result._replace(frame=retraced_result.frame or definition_frame)
            check_results.append(check_result)
        yield report._replace(check_results=StaticCheckResults(*check_results))
