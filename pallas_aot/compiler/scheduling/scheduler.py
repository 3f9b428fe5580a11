"""The job scheduler, which gets each result from the build cache or else requests it from a worker."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pallas_aot.compiler import DEFAULT_TIMEOUT
from pallas_aot.compiler.cache.build_cache import BuildCache
from pallas_aot.compiler.cache.storage import compute_cache_key
from pallas_aot.compiler.environment.discovery import fetch_torch_xla, get_torch_xla_origin, resolve_builder
from pallas_aot.compiler.manifest.model import Manifest
from pallas_aot.compiler.protocol import (
    Failure,
    InspectRequest,
    Job,
    KernelInfo,
    KernelTarget,
    MissingFunctions,
    TraceConfig,
    TracedEntry,
    TracePurpose,
    TraceReply,
    TraceRequest,
    TraceResult,
    TraceSessionRequest,
    TranslateRequest,
)
from pallas_aot.compiler.scheduling.failures import check_unmodified
from pallas_aot.compiler.scheduling.job_paths import get_job_path
from pallas_aot.compiler.scheduling.pool import Task, WorkerPool
from pallas_aot.compiler.scheduling.worker_client import get_absolute_pythonpath
from pallas_aot.compiler.toolchain.selection import (
    STABLEHLO_VERSION,
    check_jax,
    list_lowering_options,
)
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.stores import CacheStore

# The type of the keys in `send_requests`, which pair each request with its result.
_Requester = TypeVar("_Requester", Job, KernelTarget)


class SchedulerOptions(NamedTuple):
    """The settings of a `Scheduler`.

    Attributes:
        python: The builder's interpreter. None lets `resolve_builder` select it.
        jobs: The maximum number of workers. None selects one per core.
        timeout: The time limit of one request, in seconds.
        fresh: Whether to ignore cached results.
        purpose: What the traces are for. Each purpose has a separate cache.
        is_long_lived: Whether requests arrive one at a time for the lifetime of a program, as in the build server.
        dump_directory: The root directory for the IR dumps of each traced job, or None to write none.
    """

    python: str | None = None
    jobs: int | None = None
    timeout: int = DEFAULT_TIMEOUT
    fresh: bool = False
    purpose: TracePurpose = "build"
    is_long_lived: bool = False
    dump_directory: Path | None = None


class ProgressListener:
    """Callbacks for the progress of a build. The default implementations do nothing."""

    def on_start(self, job_count: int) -> None:
        """Handle the start of a batch of `job_count` jobs that are not cached."""

    def on_job_done(self, job: Job, has_failed: bool) -> None:
        """Handle the completion of one job."""

    def on_message(self, text: str) -> None:
        """Handle a log message, or output from a worker."""


class TraceBatch(NamedTuple):
    """The result of `Scheduler.trace_jobs`. Each job is a key of either `entries` or `failures`.

    Attributes:
        entries: The entry of each job that was cached or was traced successfully.
        failures: The error of each job that could not be traced or translated.
        cache_misses: The jobs that were not cached.
    """

    entries: dict[Job, TracedEntry]
    failures: dict[Job, Failure]
    cache_misses: list[Job]


class _TaskContext(NamedTuple):
    """The request of a pool task, and the `Job`s or `KernelTarget`s that share its reply."""

    request: TraceSessionRequest
    requesters: list[Any]


class Scheduler(contextlib.AbstractContextManager["Scheduler"]):
    """A context manager that runs the jobs of one manifest. On exit, it kills its workers and saves the cache.

    A job that fails gives a `Failure` value, which is never cached.

    Attributes:
        manifest: The manifest that defines the kernels.
        store: The store that contains the blobs of every entry that the scheduler returns.
        build_cache: The cached results, and the files that they depend on.
    """

    def __init__(self, manifest: Manifest, options: SchedulerOptions, listener: ProgressListener | None = None) -> None:
        self.manifest = manifest
        self.store = CacheStore()
        self.build_cache = BuildCache(self.store, manifest, self._compute_cache_key, fresh=options.fresh)
        self._options = options
        self._listener = listener or ProgressListener()
        self._python = resolve_builder(manifest, options.python, self._listener.on_message).python
        self._get_config = functools.cache(self._make_config)
        self._logged_warnings: set[str] = set()
        self._prepared_targets: set[KernelTarget] = set()
        self._pool: WorkerPool[_TaskContext, TraceReply] = WorkerPool(
            self._python,
            "trace_session",
            env=manifest.env,
            jobs=options.jobs,
            timeout=options.timeout,
            keeps_sessions=options.is_long_lived,
        )

    def inspect_kernels(
        self, kernel_targets: Collection[KernelTarget]
    ) -> dict[KernelTarget, KernelInfo | MissingFunctions | Failure]:
        """Return the metadata of each kernel on its target, or the reason why the kernel cannot be imported."""
        results: dict[KernelTarget, KernelInfo | MissingFunctions | Failure] = {}
        for kernel_target in kernel_targets:
            if kernel_info := self.build_cache.get_kernel_info(kernel_target):
                results[kernel_target] = kernel_info
        requests = {kernel_target: InspectRequest() for kernel_target in kernel_targets if kernel_target not in results}
        # A kernel without cached metadata will also need tracing. Start those workers now, to import JAX in parallel.
        uncached_kernels = {kernel_target.kernel for kernel_target in requests}
        expected_job_count = sum(
            len(group.signatures)
            for kernel_target in kernel_targets
            if kernel_target.kernel in uncached_kernels
            for group in self.manifest.kernels[kernel_target.kernel].signature_groups
        )
        self._pool.start_workers(expected_job_count)
        for kernel_target, result in self.send_requests(requests):
            assert isinstance(result, KernelInfo | MissingFunctions | Failure)
            results[kernel_target] = result
            if isinstance(result, KernelInfo):
                self.build_cache.put_kernel_info(kernel_target, result)
        return {kernel_target: results[kernel_target] for kernel_target in kernel_targets}

    def trace_jobs(self, jobs: Iterable[Job]) -> TraceBatch:
        """Return the entry or the failure of each job, and trace only the jobs that are not cached.

        Each key must already set its kernel's tuned parameters: see `TuningTable.apply_configs`.

        Raises:
            SourceModifiedError: A file was modified after a worker read it.
        """
        unique_jobs = list(dict.fromkeys(jobs))
        entries = self.build_cache.get_intact_entries(unique_jobs)
        cache_misses = [job for job in unique_jobs if job not in entries]
        failures = {}
        self._listener.on_start(len(cache_misses))
        for job, result in self._trace_cache_misses(cache_misses):
            if isinstance(result, Failure):
                failures[job] = self._add_definition_frame(job, result)
            else:
                entries[job] = result
            self._listener.on_job_done(job, job in failures)
        self.check_sources()
        return TraceBatch(entries, failures, cache_misses)

    def limit_workers(self, worker_count: int) -> None:
        """Use at most `worker_count` workers from now on, and release the memory of any others."""
        self._pool.limit_workers(worker_count)

    def check_sources(self) -> None:
        """Raise SourceModifiedError if a file was modified after a worker read it."""
        check_unmodified(self.build_cache.find_modified_paths())

    def send_requests(
        self, requests: Mapping[_Requester, TraceSessionRequest]
    ) -> Iterator[tuple[_Requester, TraceResult]]:
        """Send `requests` to the workers, and yield each key with its result, in completion order.

        The files that a worker read become dependencies of the kernel in `build_cache`. Results are not cached.
        """
        self._submit_requests(requests)
        for task_result in self._pool.iter_results():
            request, requesters = task_result.context
            reply = task_result.reply
            if isinstance(reply, Failure):
                reply = TraceReply(reply, fingerprints={}, depends_on_chip=False, warnings=())
            if isinstance(reply.result, RegistryError):
                raise reply.result
            self.build_cache.get_kernel_cache(requesters[0].kernel).dependencies.merge(reply.fingerprints)
            self._log_output(task_result.output, reply.warnings)
            session_chip = self._get_tpu_target(requesters[0].target).chip
            for requester in requesters:
                if reply.depends_on_chip and self._get_tpu_target(requester.target).chip != session_chip:
                    self._submit_requests({requester: request})
                else:
                    yield requester, reply.result

    def _compute_cache_key(self, kernel: str) -> str:
        common_config = self._get_config(kernel, CPU)._replace(chip="", lowering_options=())
        return compute_cache_key("builds", kernel, common_config, self._python, get_absolute_pythonpath())

    def _get_tpu_target(self, target: Target) -> Target:
        return self.manifest.cpu_model if target == CPU else target

    def _make_config(self, kernel: str, target: Target) -> TraceConfig:
        settings = self.manifest.kernels[kernel].settings
        assert settings
        return TraceConfig(
            settings=settings,
            manifest_directory=str(self.manifest.path.parent.resolve()),
            env=tuple(sorted(self.manifest.env.items())),
            cache_directory=str(self.store.path),
            torch_xla=get_torch_xla_origin(),
            purpose=self._options.purpose,
            stablehlo=STABLEHLO_VERSION if self.manifest.stablehlo else None,
            chip=self._get_tpu_target(target).chip,
            lowering_options=list_lowering_options(self._get_tpu_target(target)),
        )

    def _trace_cache_misses(self, jobs: list[Job]) -> Iterator[tuple[Job, TracedEntry | Failure]]:
        """Trace and cache `jobs`, and yield each with its result.

        A cpu job translates the entry of the manifest's `cpu_model` target, so that both come from the same trace.
        """
        requested_jobs = set(jobs)
        cpu_jobs = {job._replace(target=self.manifest.cpu_model): job for job in jobs if job.target == CPU}
        cached_sources = self.build_cache.get_intact_entries(cpu_jobs)
        requests: dict[Job, TraceSessionRequest] = {
            job: TraceRequest(job.key, job.scope, self._get_dump_directory(job))
            for job in [*jobs, *cpu_jobs]
            if job.target != CPU and job not in cached_sources
        }
        for tpu_job, source in cached_sources.items():
            requests[cpu_jobs[tpu_job]] = self._make_translate_request(cpu_jobs[tpu_job], source)
        for job, result in self.send_requests(requests):
            # A function that the manifest names was removed from its module after `inspect_kernels` found it.
            if isinstance(result, MissingFunctions):
                result = result.to_failure()
            assert isinstance(result, TracedEntry | Failure)
            if isinstance(result, TracedEntry):
                self.build_cache.put_traced_entry(job, result)
            if job in requested_jobs:
                yield job, result
            if job not in cpu_jobs:
                continue
            if isinstance(result, Failure):
                yield cpu_jobs[job], result
            else:
                self._submit_requests({cpu_jobs[job]: self._make_translate_request(cpu_jobs[job], result)})

    def _make_translate_request(self, job: Job, source: TracedEntry) -> TranslateRequest:
        use_reference = self.manifest.kernels[job.kernel].cpu == "reference"
        return TranslateRequest(job.key, source, use_reference, self._get_dump_directory(job))

    def _get_dump_directory(self, job: Job) -> str | None:
        root = self._options.dump_directory
        return None if root is None else str(get_job_path(root, job))

    def _add_definition_frame(self, job: Job, failure: Failure) -> Failure:
        """Return `failure` with the location of the kernel's definition, unless it already has a location."""
        kernel_info = self.build_cache.get_kernel_info(job.kernel_target)
        if failure.frame or kernel_info is None:
            return failure
        return failure._replace(frame=kernel_info.frame)

    def _submit_requests(self, requests: Mapping[_Requester, TraceSessionRequest]) -> None:
        """Enqueue a task for each request. Equal requests for targets with equal lowering options share one task.

        If the shared reply turns out to depend on the chip, `send_requests` submits the other chips' requests again.
        """
        self._prepare_targets(
            {KernelTarget(requester.kernel, self._get_tpu_target(requester.target)) for requester in requests}
        )
        groups: dict[tuple[str, TraceSessionRequest, TraceConfig], list[_Requester]] = {}
        for requester, request in requests.items():
            common_config = self._get_config(requester.kernel, requester.target)._replace(chip="")
            groups.setdefault((requester.kernel, request, common_config), []).append(requester)
        for (kernel, request, _), requesters in groups.items():
            config = self._get_config(kernel, requesters[0].target)
            self._pool.add_tasks([Task(config, request, _TaskContext(request, requesters))])

    def _prepare_targets(self, kernel_targets: set[KernelTarget]) -> None:
        """Check the workers' JAX, and record it as a dependency, before a kernel's first task for a target."""
        if kernel_targets:
            self.build_cache.mark_dirty()
        for kernel, target in sorted(kernel_targets - self._prepared_targets):
            handshake = self._pool.get_handshake()
            check_jax(target, handshake.jax, handshake.jaxlib)
            fetch_torch_xla(handshake.jax, self.manifest.kernels[kernel].stock, self._listener.on_message)
            self.build_cache.record_dependencies(kernel, handshake.dependencies)
        self._prepared_targets |= kernel_targets

    def _log_output(self, output: str, warnings: Iterable[str]) -> None:
        """Log a worker's output and its new warnings. Each forked session would otherwise repeat the same warnings."""
        new_warnings = [text for text in dict.fromkeys(warnings) if text not in self._logged_warnings]
        self._logged_warnings.update(new_warnings)
        if output or new_warnings:
            self._listener.on_message("".join([output, *new_warnings]))

    def __exit__(self, *error: object) -> None:
        self._pool.__exit__()
        self.build_cache.save()
