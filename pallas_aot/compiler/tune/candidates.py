"""Builds the tuning candidates of one signature, and prunes the invalid and duplicate ones before benchmarking."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pallas_aot.compiler.manifest.types import TuningConfig
from pallas_aot.compiler.protocol import FAILED, PASSED, Job, KernelInfo, RunResult
from pallas_aot.compiler.scheduling.scheduler import ProgressListener, Scheduler, SchedulerOptions
from pallas_aot.compiler.scheduling.tuned_configs import KernelTuning
from pallas_aot.compiler.verify.driver import StaticVerifier
from pallas_aot.compiler.verify.runs import run_entries
from pallas_aot.ipc.messages import Rejection
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.revisions import read_artifact
from pallas_aot.registry.traversal import read_check

_MAX_MESSAGE_LENGTH = 200


class CandidateSet(NamedTuple):
    """The built candidates of one signature. Each index of `configs` is a key of `entries` or of `rejections`.

    Attributes:
        configs: The values of the tuned parameters for each candidate.
        entries: The entry of each candidate to benchmark.
        rejections: The reason why each other candidate was pruned.
        reference_entry: An entry that contains the kernel's built reference, if any does.
        has_untraceable_reference: Whether the kernel has a reference that JAX cannot trace. The candidates in
            `entries` have then been compared with that reference on the CPU.
    """

    configs: list[TuningConfig]
    entries: Mapping[int, Entry]
    rejections: Mapping[int, Rejection]
    reference_entry: Entry | None = None
    has_untraceable_reference: bool = False


@dataclass(frozen=True)
class CandidateBuilder:
    """The builder of `CandidateSet`s, which traces with `scheduler` and checks payloads with `verifier`."""

    scheduler: Scheduler
    options: SchedulerOptions
    verifier: StaticVerifier

    def build_candidates(self, job: Job, tuning: KernelTuning, kernel_info: KernelInfo) -> CandidateSet:
        """Trace `job` with each candidate config in `tuning`, and prune those that must not be benchmarked."""
        configs = tuning.get_candidates(job.key)
        jobs = [job._replace(key=tuning.apply_config(job.key, config)) for config in configs]
        built_entries, rejections = self._trace_candidates(jobs)
        rejections |= self._verify_candidates(jobs, built_entries, kernel_info)
        rejections |= find_duplicates(
            {index: entry for index, entry in built_entries.items() if index not in rejections}
        )
        entries = {index: entry for index, entry in built_entries.items() if index not in rejections}
        reference_entry = next(filter(self._has_reference, entries.values()), None)
        has_untraceable_reference = (
            "reference" in kernel_info.roles
            and bool(built_entries)
            and not any(map(self._has_reference, built_entries.values()))
        )
        return CandidateSet(configs, entries, rejections, reference_entry, has_untraceable_reference)

    def _trace_candidates(self, jobs: list[Job]) -> tuple[dict[int, Entry], dict[int, Rejection]]:
        """Return the entry of each single-device candidate that builds, and a rejection for each other candidate."""
        batch = self.scheduler.trace_jobs(jobs)
        self.scheduler.build_cache.save()
        entries = {}
        rejections = {}
        for index, job in enumerate(jobs):
            if job in batch.failures:
                rejections[index] = _make_rejection("does not build", batch.failures[job].message)
                continue
            entry = batch.entries[job].entry
            device_count = read_artifact(self.scheduler.store, entry.artifact).call.devices or 1
            if device_count > 1:
                rejections[index] = Rejection(f"spans {device_count} devices, and `tune` uses one")
            else:
                entries[index] = entry
        return entries, rejections

    def _verify_candidates(
        self, jobs: list[Job], built_entries: Mapping[int, Entry], kernel_info: KernelInfo
    ) -> dict[int, Rejection]:
        """Return a rejection for each candidate that fails `verify` or cannot be compared with the reference.

        For the cpu target, the checks apply to the TPU payloads that each entry was translated from.
        """
        indices = {}
        for index in built_entries:
            job = jobs[index]
            indices[job._replace(target=self.scheduler.manifest.cpu_model) if job.target == CPU else job] = index
        entries = {job: traced.entry for job, traced in self.scheduler.trace_jobs(indices).entries.items()}
        payload_reports = self.verifier.check_entries(
            self.scheduler.store,
            {job: entry for job, entry in entries.items() if job.target.libtpu},
            {job.kernel_target: kernel_info.jax for job in entries},
        )
        check_results = [
            (payload_id.job, check_result)
            for payload_id, report in payload_reports.items()
            for check_result in report.check_results
        ]
        runs: dict[Job, RunResult] = {}
        # A reference that JAX cannot trace cannot run on the device, so compare the candidates with it on the CPU.
        if "reference" in kernel_info.roles:
            runs = self._run_on_cpu(
                {job: entry for job, entry in entries.items() if not self._has_reference(built_entries[indices[job]])}
            )
        check_results += [(job, run.check_result) for job, run in runs.items()]
        rejections: dict[int, Rejection] = {}
        for job, check_result in check_results:
            if check_result.status == FAILED:
                rejections.setdefault(indices[job], _make_rejection("fails verify", check_result.detail))
        for job, run in runs.items():
            if run.check_result.status != PASSED:
                rejection = _make_rejection("could not be compared with the reference", run.check_result.detail)
                rejections.setdefault(indices[job], rejection)
        return rejections

    def _run_on_cpu(self, entries: Mapping[Job, Entry]) -> dict[Job, RunResult]:
        if not entries:
            return {}
        manifest = self.scheduler.manifest
        store = self.scheduler.store
        return run_entries(manifest, store, entries, self.options, ProgressListener(), has_configured_keys=True).results

    def _has_reference(self, entry: Entry) -> bool:
        return read_check(self.scheduler.store, entry.check).reference is not None


def find_duplicates(entries: Mapping[int, Entry]) -> dict[int, Rejection]:
    """Return a rejection for each candidate that has the same artifact as an earlier candidate."""
    first_indices: dict[BlobRef, int] = {}
    rejections = {}
    for index, entry in entries.items():
        first_index = first_indices.setdefault(entry.artifact, index)
        if first_index != index:
            rejections[index] = Rejection(f"the same program as candidate {first_index + 1}")
    return rejections


def _make_rejection(cause: str, message: str) -> Rejection:
    """Return a rejection with `cause` and the start of `message`, on one line so that it fits in a table row."""
    single_line = " ".join(message.split())
    return Rejection(f"{cause}: {escape_control_characters(single_line[:_MAX_MESSAGE_LENGTH])}")
