"""The run check: has workers execute stored entries on the CPU, and caches the results."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.diagnostics import format_paths
from pallas_aot.compiler.manifest.model import Manifest
from pallas_aot.compiler.protocol import (
    FAILED,
    NOT_RUN,
    UNDECIDED,
    CheckResult,
    Failure,
    Job,
    MissingFunctions,
    RunRequest,
    RunResult,
    TraceResult,
)
from pallas_aot.compiler.scheduling.host_memory import AvailableMemory, get_available_memory
from pallas_aot.compiler.scheduling.inspection import inspect_manifest
from pallas_aot.compiler.scheduling.job_paths import get_job_path
from pallas_aot.compiler.scheduling.pool import get_default_worker_count
from pallas_aot.compiler.scheduling.scheduler import ProgressListener, Scheduler, SchedulerOptions
from pallas_aot.compiler.scheduling.tuned_configs import may_have_tuned_parameters
from pallas_aot.compiler.verify.run_memory import estimate_run_memory, make_refusal
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import CHIPS, CPU
from pallas_aot.registry.stores import DirectoryStore


class RunBatch(NamedTuple):
    """The result of `run_entries`.

    Attributes:
        results: The result of each entry. A run that crashed, timed out or would exceed the available memory has the
            status "not run".
        is_complete: Whether every run finished.
    """

    results: dict[Job, RunResult]
    is_complete: bool


def run_entries(
    manifest: Manifest,
    store: DirectoryStore,
    entries: Mapping[Job, Entry],
    options: SchedulerOptions,
    listener: ProgressListener,
    *,
    has_configured_keys: bool = False,
    failure_directory: Path | None = None,
) -> RunBatch:
    """Run `entries` on the CPU, and compare the outputs of each with its kernel's reference.

    `has_configured_keys` says that the job keys already set the tuned parameters, as those of tuning candidates do.
    The arrays of each failed run are saved under `failure_directory`, if it is set.
    """
    jobs = [job for job in entries if job.kernel in manifest.kernels]
    available_memory = get_available_memory()  # Read it before any worker starts, since each estimate includes one.
    worker_count = options.jobs or get_default_worker_count()
    with Scheduler(manifest, options._replace(purpose="run", jobs=worker_count), listener) as scheduler:
        configured_jobs = {job: job for job in jobs} if has_configured_keys else _apply_configs(scheduler, jobs)
        requests = {job: _make_request(manifest, store, configured_jobs[job], entries[job]) for job in jobs}
        if failure_directory:
            for job in jobs:
                requests[job] = requests[job]._replace(failure_path=f"{get_job_path(failure_directory, job)}.npz")
        replies = _run_requests(scheduler, requests, listener, available_memory, worker_count)
    results = {}
    is_complete = True
    for job in entries:
        reply = replies.get(job, Failure("The manifest no longer has this kernel. Run `pallas-aot build`."))
        if isinstance(reply, Failure):
            is_complete = False
            reply = RunResult(CheckResult(NOT_RUN, reply.message, reply.frame))
        elif reply.check_result.status == FAILED and (path := requests[job].failure_path):
            detail = f"{reply.check_result.detail}\nThe arrays are saved in {format_paths([path])}."
            reply = reply._replace(check_result=reply.check_result._replace(detail=detail))
        results[job] = reply
    return RunBatch(results, is_complete)


def _apply_configs(scheduler: Scheduler, jobs: Collection[Job]) -> dict[Job, Job]:
    """Map each job to one whose key sets the tuned parameters. Only the kernels that may have any are imported."""
    tunable = {job.kernel_target for job in jobs if may_have_tuned_parameters(scheduler.manifest, job.kernel_target)}
    # Import failures are ignored here, because the run of each affected job reports the same failure.
    return inspect_manifest(scheduler, sorted(tunable)).tuning_table.apply_configs(jobs)


def _make_request(manifest: Manifest, store: DirectoryStore, job: Job, entry: Entry) -> RunRequest:
    cpu_model = manifest.cpu_model if job.target == CPU else None
    geometry = CHIPS[(cpu_model or job.target).chip].geometry
    return RunRequest(job.key, str(store.path), entry, geometry, cpu_model)


def _run_requests(
    scheduler: Scheduler,
    requests: Mapping[Job, RunRequest],
    listener: ProgressListener,
    available_memory: AvailableMemory,
    worker_count: int,
) -> dict[Job, RunResult | Failure]:
    """Return the result of each request. A result stays cached until a file that the worker read for it changes."""
    results: dict[Job, RunResult | Failure] = {}
    for job, request in requests.items():
        cached_result = scheduler.build_cache.get_kernel_cache(job.kernel).get_run_result(request)
        # The cache has no arrays, so a failure whose arrays are requested must run again.
        if cached_result and not (request.failure_path and cached_result.check_result.status == FAILED):
            results[job] = cached_result
    uncached_requests = {job: request for job, request in requests.items() if job not in results}
    listener.on_start(len(uncached_requests))
    for job, result in _send_within_memory(scheduler, uncached_requests, available_memory, worker_count):
        if isinstance(result, MissingFunctions):
            result = result.to_failure()
        assert isinstance(result, RunResult | Failure)
        results[job] = result
        # An undecided result may be due to this machine's memory limit, so it is not cached.
        if isinstance(result, RunResult) and result.check_result.status != UNDECIDED:
            scheduler.build_cache.get_kernel_cache(job.kernel).put_run_result(requests[job], result)
        listener.on_job_done(job, isinstance(result, Failure) or result.check_result.status == FAILED)
    return results


def _send_within_memory(
    scheduler: Scheduler, requests: Mapping[Job, RunRequest], available_memory: AvailableMemory, worker_count: int
) -> Iterator[tuple[Job, TraceResult]]:
    """Yield a refusal for each request that would exceed `available_memory`, and then the result of each other one.

    A run shares the machine with N - 1 others only if each needs at most 1 / N of the memory. A worker may keep the
    memory of its last run, so the groups run in descending order of N, and each closes the workers that it cannot use.
    """
    requests_by_concurrency: dict[int, dict[Job, RunRequest]] = {}
    for job, request in requests.items():
        estimate = estimate_run_memory(DirectoryStore(Path(request.registry)), job.key, request.entry)
        if concurrency := min(available_memory.byte_count // estimate.total_bytes, worker_count):
            requests_by_concurrency.setdefault(concurrency, {})[job] = request
        else:
            yield job, make_refusal(estimate, available_memory)
    for concurrency in sorted(requests_by_concurrency, reverse=True):
        scheduler.limit_workers(concurrency)
        yield from scheduler.send_requests(requests_by_concurrency[concurrency])
