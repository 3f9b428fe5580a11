"""The build server for `load(..., on_miss="build")`. It keeps its workers running between misses.

It writes results to the cache, because the registry may be read-only and must keep matching its lockfile.
"""

import contextlib
import dataclasses
import functools
import os
import select
import threading
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.cache.dependencies import DependencySet, compute_fingerprint
from pallas_aot.compiler.diagnostics import format_paths
from pallas_aot.compiler.environment.discovery import log_to_stderr, resolve_builder
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.model import KernelSpec, Manifest, list_manifest_files
from pallas_aot.compiler.protocol import Job, KernelInfo, KernelTarget, TraceScope
from pallas_aot.compiler.record.driver import disable_import_tracking
from pallas_aot.compiler.scheduling.failures import SourceModifiedError, check_unmodified, raise_failures
from pallas_aot.compiler.scheduling.inspection import inspect_manifest, make_table_header
from pallas_aot.compiler.scheduling.scheduler import Scheduler, SchedulerOptions
from pallas_aot.compiler.scheduling.tuned_configs import TuningTable
from pallas_aot.compiler.toolchain.selection import make_target
from pallas_aot.ipc.channel import Channel
from pallas_aot.ipc.messages import BuildRequest, BuildResponse, InitRequest, ManifestSummary, Sources, SourceSnapshot
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import BuildError, PallasAotError, RegistryError, TargetError, UnknownKernelError
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.tables import Entry, Table, TableHeader
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.filesystem import lock_cache_key
from pallas_aot.stock import KERNELS


def main() -> None:
    """Serve the parent process's requests until it sends None or closes the channel."""
    disable_import_tracking()
    channel = Channel[
        ManifestSummary | BuildResponse | PallasAotError, InitRequest | BuildRequest | None
    ].connect_to_parent()
    threading.Thread(target=_exit_with_parent, args=[channel.incoming.fileno()], daemon=True).start()
    with contextlib.suppress(EOFError):
        init_request = channel.receive()
        assert isinstance(init_request, InitRequest)
        with contextlib.closing(_BuildServer(init_request.sources, init_request.snapshot)) as server:
            request: InitRequest | BuildRequest | None = init_request
            while request:
                with contextlib.ExitStack() as after_reply:
                    try:
                        channel.send(server.handle_request(request, after_reply))
                    except OSError as error:
                        channel.send(RegistryError(f"Cannot build the missing signature: {error}."))
                    except PallasAotError as error:
                        channel.send(error)
                request = channel.receive()


def _exit_with_parent(request_descriptor: int) -> None:
    """Exit as soon as the parent closes the request pipe, even during a trace. The workers then exit too."""
    poller = select.poll()
    poller.register(request_descriptor, select.POLLHUP)
    poller.poll()
    os._exit(0)


class _PreparedKernel(NamedTuple):
    """The metadata of a kernel on one target, which is valid until the manifest changes.

    Attributes:
        kernel_info: The result of importing the kernel.
        header: The header of the kernel's table.
        tuning_table: The tuning configs that complete the kernel's signature keys.
        definition_digest: A digest of the kernel's settings and choices, for `SourceSnapshot.kernel_digests`.
    """

    kernel_info: KernelInfo
    header: TableHeader
    tuning_table: TuningTable
    definition_digest: str


class _BuildServer:
    """The state of one `load` call: its manifest, its scheduler and the snapshot of the sources built so far."""

    def __init__(self, sources: Sources, snapshot: SourceSnapshot) -> None:
        self._sources = sources
        self._snapshot = snapshot
        self._manifest_dependencies = DependencySet()  # The files that the manifest was read from.
        self._manifest: Manifest | None = None
        self._scheduler: Scheduler | None = None
        # A digest of the builder's interpreter, `env` and `cpu_model`, which must not change during one `load`.
        self._builder_digest: str | None = None
        self._prepared_kernels: dict[KernelTarget, _PreparedKernel] = {}

    def handle_request(
        self, request: InitRequest | BuildRequest, after_reply: contextlib.ExitStack
    ) -> ManifestSummary | BuildResponse:
        """Return the response to `request`. Cleanup that can wait until it is sent is pushed onto `after_reply`."""
        try:
            if isinstance(request, InitRequest):
                return self._summarize_manifest()
            return self._build_signatures(request, after_reply)
        except Exception as error:
            # Discard the workers and the manifest, which keep their imported modules and diagnostics, so that the next
            # request sees the user's fix.
            self.close()
            if isinstance(error, SourceModifiedError):
                raise BuildError(
                    f"{format_paths(error.paths)} changed since this load first built a kernel, "
                    "and one load cannot mix old and new sources. Call `pallas_aot.load` again."
                ) from None
            raise

    def _summarize_manifest(self) -> ManifestSummary:
        manifest = self._get_manifest()
        kernels = {name: kernel.stock for name, kernel in manifest.kernels.items()}
        cpu_skipped_names = tuple(name for name, kernel in manifest.kernels.items() if not kernel.is_built_for(CPU))
        return ManifestSummary(kernels, cpu_skipped_names, tuple(KERNELS), manifest.targets)

    def _build_signatures(self, request: BuildRequest, after_reply: contextlib.ExitStack) -> BuildResponse:
        """Trace the requested signatures, and return their table with the additions to the source snapshot."""
        name = request.kernel
        target = _validate_target(request.target)
        manifest = self._get_manifest()
        kernel = self._get_kernel_spec(manifest, name)
        # `pallas-aot record` may need only output shapes, which the TPU trace gives without a translation for the cpu
        # target. `cpu: reference` is the exception, because the reference saves other residuals than the kernel.
        needs_only_shapes = self._sources.journal and not request.translate and kernel.cpu != "reference"
        if not kernel.is_built_for(target) and not needs_only_shapes:
            raise UnknownKernelError(
                f"{quote_name(name)} is not built for {target}, because its manifest entry has `cpu: skip`."
            )
        # If several processes request the same kernel, one traces it while the others wait and then read the cache.
        after_reply.enter_context(lock_cache_key(self._sources.manifest, name))
        if self._scheduler is None:
            self._scheduler = self._start_scheduler(manifest)
        scheduler = self._scheduler
        kernel_target = KernelTarget(name, target)
        if kernel_target not in self._prepared_kernels:
            self._prepared_kernels[kernel_target] = self._prepare_kernel(scheduler, kernel, target)
        prepared = self._prepared_kernels[kernel_target]
        after_reply.callback(scheduler.build_cache.save)
        scheduler.build_cache.refresh(name)
        scope = self._select_trace_scope(kernel, prepared.kernel_info, request)
        jobs = prepared.tuning_table.apply_configs(Job(name, target, key, scope) for key in request.keys)
        if needs_only_shapes and target == CPU:
            jobs = {job: configured._replace(target=manifest.cpu_model) for job, configured in jobs.items()}
        batch = scheduler.trace_jobs(jobs.values())
        raise_failures(trace_failures=batch.failures)
        entries = {job.key: batch.entries[configured].entry for job, configured in jobs.items()}
        declared_keys = [] if request.keys else kernel.get_signature_keys(ParameterList(prepared.header.parameters))
        # `pallas-aot record` learns of a call only from a lookup miss, so it gets no cached entries in advance.
        if declared_keys and not self._sources.journal:
            declared_jobs = [Job(name, target, key, scope) for key in declared_keys]
            entries |= _get_cached_entries(scheduler, prepared.tuning_table, declared_jobs)
        snapshot_delta = self._extend_snapshot(
            SourceSnapshot(
                scheduler.build_cache.get_kernel_cache(name).dependencies.fingerprints,
                {name: prepared.definition_digest},
                self._builder_digest,
            )
        )
        for job in batch.cache_misses:
            log_to_stderr(f"built {quote_name(name)} for {job.target}: {Signature.from_key(job.key)}")
        table = Table.from_entries(prepared.header, entries)
        is_partial = bool(prepared.kernel_info.grad) and scope != "all"
        return BuildResponse(table, str(scheduler.store.path), tuple(declared_keys), is_partial, snapshot_delta)

    def _prepare_kernel(self, scheduler: Scheduler, kernel: KernelSpec, target: Target) -> _PreparedKernel:
        """Inspect `kernel` for `target`, and check that its sources and definition still match the snapshot."""
        manifest = scheduler.manifest
        kernel_target = KernelTarget(kernel.name, target)
        check_unmodified(DependencySet(self._snapshot.fingerprints).find_modified_paths(compute_fingerprint))
        scheduler.build_cache.refresh(kernel.name)
        inspection = inspect_manifest(scheduler, [kernel_target])
        scheduler.check_sources()
        raise_failures(inspection.failures)
        kernel_info = inspection.kernel_infos[kernel_target]
        header = make_table_header(kernel_info, target)
        selected_configs = [
            (selected.signature, selected.choice)
            for tuned_target in (target, manifest.cpu_model)
            for selected in manifest.tuned.get((tuned_target, kernel.name), ())
        ]
        definition = [kernel.settings, kernel.cpu, kernel.candidates, selected_configs, header]
        definition_digest = BlobRef.from_content(encode_json(definition)).digest
        if self._snapshot.kernel_digests.get(kernel.name, definition_digest) != definition_digest:
            raise SourceModifiedError({self._sources.manifest})
        return _PreparedKernel(kernel_info, header, inspection.tuning_table, definition_digest)

    def _extend_snapshot(self, observed: SourceSnapshot) -> SourceSnapshot:
        """Merge `observed` into the snapshot and return the additions. Raise if a recorded fingerprint differs."""
        recorded_fingerprints = self._snapshot.fingerprints
        changed_fingerprints = dict(observed.fingerprints.items() - recorded_fingerprints.items())
        check_unmodified(DependencySet(recorded_fingerprints).find_conflicting_paths(changed_fingerprints))
        snapshot_delta = observed._replace(
            fingerprints={
                dependency: fingerprint
                for dependency, fingerprint in changed_fingerprints.items()
                if dependency not in recorded_fingerprints
            }
        )
        self._snapshot = self._snapshot.merge_with(snapshot_delta)
        return snapshot_delta

    def close(self) -> None:
        """Stop the workers and discard the manifest. The next request reloads it."""
        scheduler = self._scheduler
        self._scheduler = None
        self._manifest = None
        self._prepared_kernels = {}
        if scheduler:
            scheduler.__exit__()

    def _get_manifest(self) -> Manifest:
        """Return the manifest. If one of its files has changed, stop the workers and reload it."""
        if self._manifest is None or not self._manifest_dependencies.is_up_to_date(compute_fingerprint):
            self.close()
            path = Path(self._sources.manifest)
            self._manifest_dependencies = DependencySet.from_paths("read", list_manifest_files(path))
            manifest = read_manifest(path)
            manifest.raise_diagnostics()
            self._manifest = manifest.adapt_to_runtime(self._sources.runtime)
        return self._manifest

    def _get_kernel_spec(self, manifest: Manifest, name: str) -> KernelSpec:
        kernel = manifest.kernels.get(name) or manifest.make_stock_kernel(name)
        # `pallas-aot record` finds out which gradients the program needs, so enable all of a stock kernel's gradients.
        if self._sources.journal and name in KERNELS and manifest.is_recorded(kernel.node) and kernel.settings:
            return dataclasses.replace(kernel, settings=kernel.settings._replace(grad=None))
        return kernel

    def _start_scheduler(self, manifest: Manifest) -> Scheduler:
        kernels = {name: self._get_kernel_spec(manifest, name) for name in [*manifest.kernels, *KERNELS]}
        python = resolve_builder(manifest, self._sources.python, log_to_stderr).python
        # Each set of package versions is installed in its own directory, so the path `python` identifies the versions.
        self._builder_digest = BlobRef.from_content(encode_json([python, manifest.env, manifest.cpu_model])).digest
        if self._snapshot.builder_digest not in (None, self._builder_digest):
            raise BuildError(
                "The `env`, first TPU target or builder changed since this load first built a kernel from "
                f"{format_paths({self._sources.manifest})}, and one load cannot mix old and new sources. "
                "Call `pallas_aot.load` again."
            )
        return Scheduler(dataclasses.replace(manifest, kernels=kernels), SchedulerOptions(python, is_long_lived=True))

    def _select_trace_scope(self, kernel: KernelSpec, kernel_info: KernelInfo, request: BuildRequest) -> TraceScope:
        """Return which programs to trace: all for `pallas-aot record`, and otherwise those that the caller will run."""
        if self._sources.journal or (request.target, kernel.cpu) == (CPU, "reference"):
            return "all"
        if not kernel_info.grad:
            return "all" if kernel_info.roles == ("function",) else "call"
        if not request.keys:
            return "all"
        return "gradient" if request.needs_gradient else "call"


def _get_cached_entries(scheduler: Scheduler, tuning_table: TuningTable, jobs: list[Job]) -> dict[str, Entry]:
    """Return the entries of the cached `jobs` by signature key, without tracing the other jobs."""
    configured_jobs = tuning_table.apply_configs(jobs)
    cached = scheduler.build_cache.get_intact_entries(configured_jobs.values())
    return {job.key: cached[configured].entry for job, configured in configured_jobs.items() if configured in cached}


@functools.cache
def _validate_target(target: Target) -> Target:
    """Return the supported form of `target`, or raise TargetError if no toolchain can build for it."""
    try:
        return target if target == CPU else make_target(*target)
    except ValueError as error:
        raise TargetError(f"Cannot build for the target {target}. {error}") from None
