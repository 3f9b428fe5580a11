"""The cache of traced signatures, whose entries are valid while their dependencies are up to date."""

import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from pallas_aot.compiler.cache import miss_reasons
from pallas_aot.compiler.cache.dependencies import (
    ChangeDetector,
    DependencySet,
    FingerprintFunction,
    compute_fingerprint,
)
from pallas_aot.compiler.cache.storage import (
    compute_digest,
    hash_package_sources,
    load_checksummed,
    read_checksum,
    save_checksummed,
)
from pallas_aot.compiler.manifest.model import Manifest
from pallas_aot.compiler.protocol import Job, KernelInfo, KernelTarget, RunRequest, RunResult, TracedEntry, TraceScope
from pallas_aot.ipc.dependency import Dependency
from pallas_aot.payloads.errors import DamagedRegistryError
from pallas_aot.payloads.formatting import quote_name
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.stores import CacheStore
from pallas_aot.registry.traversal import list_entry_blobs

logger = logging.getLogger(__name__)


class _CacheRecord(NamedTuple):
    """The serialized form of a `KernelCache`."""

    fingerprints: Mapping[Dependency, str]
    kernel_infos: Mapping[str, KernelInfo]
    traces: Mapping[str, Mapping[str, TracedEntry]]
    runs: Mapping[str, RunResult]


def _make_run_key(request: RunRequest) -> str:
    """Return the key of a run's result. It omits the registry's path, since the entry identifies the blobs."""
    return f"{request.key} {request.entry} {request.geometry} {request.cpu_model}"


class KernelCache:
    """The cached results of one kernel, which share one dependency set.

    A slot is a string that identifies a trace scope and a target. Within a slot, entries are keyed by signature.
    """

    def __init__(self, store: CacheStore, identity: miss_reasons.CacheIdentity, identity_file_name: str) -> None:
        """Create an empty cache. `save` writes the results to `identity.cache_key`, and `identity` to its own file."""
        self._store = store
        self._identity = identity
        self._identity_file_name = identity_file_name
        self.dependencies = DependencySet()
        self._kernel_infos: dict[str, KernelInfo] = {}
        self._traces: dict[str, dict[str, TracedEntry]] = {}
        self._runs: dict[str, RunResult] = {}
        self._is_dirty = False
        self._is_identity_saved = False
        self._checksum = b""  # The checksum of the cache file when it was last read or written.
        self._has_read_file = False  # Whether `load` has found an intact cache file.
        # The content of the cache file, if `load` rejected it because its dependencies were out of date.
        self._outdated_record: _CacheRecord | None = None
        self._file_miss_reason: str | None = None  # Why the cache file was not used. Computed on demand.

    def load(self, fingerprint_function: FingerprintFunction) -> None:
        """Merge the saved results into this cache, unless one of their dependencies has changed."""
        checksum = read_checksum(self._store, self._identity.cache_key)
        if checksum == self._checksum:
            return
        self._checksum = checksum
        record = load_checksummed(self._store, self._identity.cache_key, _CacheRecord)
        if record is None:
            return
        self._has_read_file = True
        self._file_miss_reason = None
        if not DependencySet(record.fingerprints).is_up_to_date(fingerprint_function):
            self._outdated_record = record
            return
        self._outdated_record = None
        self.dependencies.merge(record.fingerprints)
        self._kernel_infos |= record.kernel_infos
        self._runs |= record.runs
        for slot, traces in record.traces.items():
            self._traces.setdefault(slot, {}).update(traces)

    def explain_miss(self, slots: Iterable[str], key: str, fingerprint_function: FingerprintFunction) -> str:
        """Return why none of `slots` has an entry for the signature `key`."""
        record = self._outdated_record
        if record and any(key in record.traces.get(slot, {}) for slot in slots):
            if self._file_miss_reason is None:
                dependencies = DependencySet(record.fingerprints)
                self._file_miss_reason = miss_reasons.explain_outdated_file(dependencies, fingerprint_function)
            return self._file_miss_reason
        if self._has_read_file or self._is_identity_saved:
            return miss_reasons.NEVER_BUILT
        if self._file_miss_reason is None:
            previous_identity = load_checksummed(self._store, self._identity_file_name, miss_reasons.CacheIdentity)
            self._file_miss_reason = miss_reasons.explain_missing_file(previous_identity, self._identity)
        return self._file_miss_reason

    def get_kernel_info(self, slot: str) -> KernelInfo | None:
        """Return the cached `KernelInfo` for `slot`, or None on a cache miss."""
        return self._kernel_infos.get(slot)

    def get_traced_entry(self, slot: str, key: str) -> TracedEntry | None:
        """Return the cached entry for `slot` and the signature `key`, or None on a cache miss."""
        return self._traces.get(slot, {}).get(key)

    def get_run_result(self, request: RunRequest) -> RunResult | None:
        """Return the cached result of a `verify --run` check, or None on a cache miss."""
        return self._runs.get(_make_run_key(request))

    def put_kernel_info(self, slot: str, kernel_info: KernelInfo) -> None:
        """Store the `KernelInfo` for `slot` in memory."""
        self._kernel_infos[slot] = kernel_info
        self._is_dirty = True

    def put_traced_entry(self, slot: str, key: str, traced_entry: TracedEntry) -> None:
        """Store the entry for `slot` and the signature `key` in memory."""
        self._traces.setdefault(slot, {})[key] = traced_entry
        self._is_dirty = True

    def put_run_result(self, request: RunRequest, result: RunResult) -> None:
        """Store the result of a `verify --run` check in memory."""
        self._runs[_make_run_key(request)] = result
        self._is_dirty = True

    def save(self) -> None:
        """Write the cache file if a result has been added since the last save."""
        if not self._is_dirty:
            return
        record = _CacheRecord(self.dependencies.fingerprints, self._kernel_infos, self._traces, self._runs)
        save_checksummed(self._store, self._identity.cache_key, record)
        # The identity file only explains misses of traces, so skip it for a cache without any, as in `verify --run`.
        if self._traces and not self._is_identity_saved:
            save_checksummed(self._store, self._identity_file_name, self._identity)
            self._is_identity_saved = True
        self._is_dirty = False
        self._checksum = read_checksum(self._store, self._identity.cache_key)


class BuildCache:
    """The `KernelCache` of each kernel in a manifest, loaded on demand and accessed by job.

    The reason for each miss of a traced entry is logged at the INFO level.
    """

    def __init__(
        self, store: CacheStore, manifest: Manifest, get_cache_key: Callable[[str], str], *, fresh: bool
    ) -> None:
        """Create a cache that keeps each kernel's file under `get_cache_key(kernel)`. `fresh` ignores saved results."""
        self._store = store
        self._manifest = manifest
        self._get_cache_key = get_cache_key
        self._is_fresh = fresh
        self._caches: dict[str, KernelCache] = {}
        self._compute_fingerprint = functools.cache(compute_fingerprint)
        self._change_detector = ChangeDetector()
        self._blob_validity: dict[Entry, bool] = {}
        self._needs_change_check = False
        # The kernel caches in which the last `find_modified_paths` found no modified dependency.
        self._consistent_caches: list[KernelCache] = []
        self._logged_misses: set[Job] = set()

    def get_kernel_cache(self, kernel: str) -> KernelCache:
        """Return the cache of `kernel`, and load it from disk on first use."""
        if kernel not in self._caches:
            self._caches[kernel] = self._create_kernel_cache(kernel)
            if not self._is_fresh:
                self._caches[kernel].load(self._compute_fingerprint)
        return self._caches[kernel]

    def get_kernel_info(self, kernel_target: KernelTarget) -> KernelInfo | None:
        """Return the cached `KernelInfo` of a kernel on a target, or None on a cache miss."""
        return self.get_kernel_cache(kernel_target.kernel).get_kernel_info(self._get_slot(kernel_target))

    def put_kernel_info(self, kernel_target: KernelTarget, kernel_info: KernelInfo) -> None:
        """Store the `KernelInfo` of a kernel on a target in memory. `save` writes it to disk."""
        self.get_kernel_cache(kernel_target.kernel).put_kernel_info(self._get_slot(kernel_target), kernel_info)

    def get_traced_entry(self, job: Job) -> TracedEntry | None:
        """Return the job's cached entry, or None. An entry traced with the full scope also satisfies a narrower job."""
        cache = self.get_kernel_cache(job.kernel)
        for slot in self._list_matching_slots(job):
            if traced_entry := cache.get_traced_entry(slot, job.key):
                return traced_entry
        return None

    def get_intact_entries(self, jobs: Iterable[Job]) -> dict[Job, TracedEntry]:
        """Return the cached entries of `jobs` whose blobs are intact, and log why each other job missed."""
        entries = {}
        for job in jobs:
            traced_entry = self.get_traced_entry(job)
            if traced_entry and self._has_valid_blobs(traced_entry.entry):
                entries[job] = traced_entry
            else:
                self._log_miss(job)
        return entries

    def put_traced_entry(self, job: Job, traced_entry: TracedEntry) -> None:
        """Store the job's entry in memory. `save` writes it to disk."""
        slot = self._get_slot(job.kernel_target, job.scope)
        self.get_kernel_cache(job.kernel).put_traced_entry(slot, job.key, traced_entry)
        # Tracing has rewritten the entry's blobs, so forget an earlier result that they were corrupt.
        self._blob_validity.pop(traced_entry.entry, None)

    def record_dependencies(self, kernel: str, dependencies: Iterable[Dependency]) -> None:
        """Add `dependencies`, with their current fingerprints, to the dependency set of `kernel`."""
        self.get_kernel_cache(kernel).dependencies.merge(
            {dependency: self._compute_fingerprint(dependency) for dependency in dependencies}
        )

    def mark_dirty(self) -> None:
        """Make the next `find_modified_paths` check the disk. Call this before a worker reads source files."""
        self._needs_change_check = True

    def find_modified_paths(self) -> set[str]:
        """Return the paths that were modified during tracing, and exclude the kernels that read them from `save`."""
        if not self._needs_change_check:
            return set()
        self._needs_change_check = False
        modified_paths_by_cache = {
            cache: self._change_detector.find_modified_paths(cache.dependencies) for cache in self._caches.values()
        }
        self._consistent_caches = [
            cache for cache, modified_paths in modified_paths_by_cache.items() if not modified_paths
        ]
        return set().union(*modified_paths_by_cache.values())

    def save(self) -> None:
        """Write the cache of each kernel whose dependencies were not modified during tracing."""
        self.find_modified_paths()
        for cache in self._consistent_caches:
            cache.save()

    def refresh(self, kernel: str) -> None:
        """Merge the results that other processes have saved for `kernel`, and forget earlier file and blob checks."""
        self._compute_fingerprint.cache_clear()
        self._blob_validity.clear()
        self.get_kernel_cache(kernel).load(self._compute_fingerprint)
        self.mark_dirty()  # Results from another process may come from newer source files, so check the files again.

    def _create_kernel_cache(self, kernel: str) -> KernelCache:
        manifest = self._manifest
        settings_digest = compute_digest(manifest.kernels[kernel].settings, manifest.env, manifest.stablehlo)
        identity = miss_reasons.CacheIdentity(self._get_cache_key(kernel), hash_package_sources(), settings_digest)
        # The identity file holds the last build's `CacheIdentity`, so its name must not depend on settings or versions.
        identity_file_name = f"last-builds/{compute_digest(str(manifest.path.resolve()), kernel)}"
        return KernelCache(self._store, identity, identity_file_name)

    def _log_miss(self, job: Job) -> None:
        if not logger.isEnabledFor(logging.INFO) or job in self._logged_misses:
            return
        # A cpu entry is translated from an entry of the TPU target `cpu_model`. If the manifest does not list that
        # target, log only the cpu job's miss.
        if job.target == self._manifest.cpu_model and job.target not in self._manifest.targets:
            return
        self._logged_misses.add(job)
        signature = Signature.from_key(job.key)
        logger.info(
            "Cache miss for %s on %s (%s): %s.", quote_name(job.kernel), job.target, signature, self._explain_miss(job)
        )

    def _explain_miss(self, job: Job) -> str:
        if self.get_traced_entry(job):
            return miss_reasons.CORRUPT_BLOB
        if self._is_fresh:
            return miss_reasons.FRESH_BUILD
        cache = self.get_kernel_cache(job.kernel)
        return cache.explain_miss(self._list_matching_slots(job), job.key, self._compute_fingerprint)

    def _list_matching_slots(self, job: Job) -> list[str]:
        """Return the slots whose entries satisfy `job`, in order of preference."""
        return [self._get_slot(job.kernel_target), self._get_slot(job.kernel_target, job.scope)]

    def _get_slot(self, kernel_target: KernelTarget, scope: TraceScope = "all") -> str:
        """Return the slot of `scope` on a target. For cpu, it includes the kernel's `cpu` mode and the TPU model."""
        if kernel_target.target != CPU:
            return f"{scope} for {kernel_target.target}"
        return f"{scope} for cpu: {self._manifest.kernels[kernel_target.kernel].cpu} of {self._manifest.cpu_model}"

    def _has_valid_blobs(self, entry: Entry) -> bool:
        if entry not in self._blob_validity:
            try:
                blobs = list_entry_blobs(self._store, entry)
                self._blob_validity[entry] = all(map(self._store.is_blob_valid, blobs))
            except DamagedRegistryError:
                self._blob_validity[entry] = False
        return self._blob_validity[entry]
