"""The build driver: traces kernels, publishes a revision, and writes or checks the lockfile."""

import collections
from pathlib import Path
from typing import NamedTuple

from pallas_aot.compiler.cache.build_cache import BuildCache
from pallas_aot.compiler.cache.dependencies import DependencySet, compute_fingerprint
from pallas_aot.compiler.diagnostics import format_paths
from pallas_aot.compiler.environment.discovery import resolve_builder
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.manifest.model import Manifest, get_lockfile_path, list_manifest_files
from pallas_aot.compiler.protocol import Job, KernelInfo, KernelTarget, TracedEntry
from pallas_aot.compiler.scheduling.failures import check_unmodified, raise_failures
from pallas_aot.compiler.scheduling.inspection import inspect_manifest, make_table_header
from pallas_aot.compiler.scheduling.scheduler import ProgressListener, Scheduler, SchedulerOptions
from pallas_aot.compiler.scheduling.tuned_configs import TuningTable
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import LockError, RegistryError
from pallas_aot.payloads.formatting import escape_control_characters, pluralize, quote_name
from pallas_aot.payloads.parameters import ParameterList
from pallas_aot.payloads.tables import Entry, Table
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.filesystem import write_atomically
from pallas_aot.registry.gc import register_gc_root
from pallas_aot.registry.lockfile import diff_listings, make_lockfile, parse_listing, parse_locked_environment
from pallas_aot.registry.pointers import RevisionPointer, read_head, read_lockfile
from pallas_aot.registry.publishing import check_destination, open_store_for_writing, publish_revision
from pallas_aot.registry.revisions import Revision, open_revision
from pallas_aot.registry.stores import DirectoryStore, Store
from pallas_aot.registry.traversal import list_entry_blobs

_TableRefs = dict[Target, dict[str, BlobRef]]
_LOCKFILE_MARKERS = (b"pallas-aot format", b"\nrevision ")


class BuildSummary(NamedTuple):
    """The result of a build, for the command line to report.

    Attributes:
        registry: The registry directory.
        revision: The root blob of the published revision.
        kernel_count: The number of kernels selected for the build.
        targets: The targets of the manifest.
        entry_count: The number of entries built, one for each kernel, target and signature.
        traced_count: The number of jobs that were traced and not read from the cache.
        notes: Warnings for the user.
    """

    registry: Path
    revision: BlobRef
    kernel_count: int
    targets: tuple[Target, ...]
    entry_count: int
    traced_count: int
    notes: list[str]


class _TraceOutput(NamedTuple):
    """The traced entries of the selected kernels.

    Attributes:
        kernel_infos: The metadata of each kernel on each target that it is built for.
        entries: The entry of each declared signature, in the manifest's order.
        tuning_table: The tuning configs that were applied.
        traced_count: The number of jobs that were not cached.
    """

    kernel_infos: dict[KernelTarget, KernelInfo]
    entries: dict[Job, TracedEntry]
    tuning_table: TuningTable
    traced_count: int


def build_manifest(
    path: Path,
    options: SchedulerOptions,
    listener: ProgressListener,
    *,
    locked: bool = False,
    only: tuple[str, ...] = (),
) -> BuildSummary:
    """Build the kernels of the manifest at `path`, publish them to its registry, and write the lockfile.

    Args:
        path: The manifest file.
        options: The worker settings.
        listener: The receiver of progress events and messages.
        locked: Ignore cached traces, and check the lockfile instead of writing it.
        only: The kernels to build, or empty for all. The others keep their existing entries.

    Raises:
        LockError: The lockfile cannot be written, or `locked` is set and it is missing or out of date.
    """
    manifest_dependencies = DependencySet.from_paths("stat", list_manifest_files(path))
    manifest = read_manifest(path)
    kernel_names = manifest.select_kernels(only)
    store = DirectoryStore(manifest.registry)
    lockfile_path = get_lockfile_path(path)
    existing_lockfile = None
    if not manifest.diagnostics:  # Check the registry and the lockfile before tracing, which is slow.
        check_destination(store)
        existing_lockfile = _read_existing_lockfile(lockfile_path, required=locked)
    python, locked_environment = resolve_builder(manifest, options.python, listener.on_message, locked=locked)
    # `--locked` must trace again, and so must `--dump-ir`, because a cache hit writes no IR dumps.
    ignores_cache = locked or options.dump_directory is not None
    with Scheduler(manifest, options._replace(python=python, fresh=ignores_cache), listener) as scheduler:
        output = _trace_kernels(scheduler, kernel_names)
    check_unmodified(manifest_dependencies.find_modified_paths(compute_fingerprint))
    tables = _write_tables(scheduler.store, manifest, output)
    with open_store_for_writing(store):
        if len(kernel_names) < len(manifest.kernels):
            _copy_unselected_kernels(store, scheduler.store, manifest, kernel_names, tables)
        revision = Revision.write_root(scheduler.store, tables)
        if (
            locked_environment is None
            and manifest.builder
            and existing_lockfile
            and existing_lockfile.revision == revision.ref
        ):
            # A user-specified interpreter built the revision that the lockfile already names, so keep its package
            # versions.
            locked_environment = parse_locked_environment(existing_lockfile)
        lockfile = make_lockfile(revision, locked_environment)
        if locked and existing_lockfile and lockfile != existing_lockfile:
            raise LockError(_format_lockfile_mismatch(lockfile_path, existing_lockfile, lockfile))
        gc_root_notes = register_gc_root(store, lockfile_path, revision.ref)
        publish_revision(revision, store, revision.targets, repair=True)
        if not locked:
            _update_lockfile(lockfile_path, lockfile)
    return BuildSummary(
        registry=manifest.registry,
        revision=revision.ref,
        kernel_count=len(kernel_names),
        targets=manifest.targets,
        entry_count=len(output.entries),
        traced_count=output.traced_count,
        notes=_collect_notes(manifest, kernel_names, output, scheduler.build_cache) + gc_root_notes,
    )


def _trace_kernels(scheduler: Scheduler, kernel_names: list[str]) -> _TraceOutput:
    """Trace every declared signature of `kernel_names` on every target. Raise BuildError with all the failures."""
    manifest = scheduler.manifest
    # Use the cpu target if the manifest has no valid `targets`, so that errors in the kernels are still reported.
    targets = manifest.targets or [CPU]
    inspection = inspect_manifest(
        scheduler, [KernelTarget(name, target) for name in kernel_names for target in targets]
    )
    kernel_infos = {
        kernel_target: kernel_info
        for kernel_target, kernel_info in inspection.kernel_infos.items()
        if manifest.kernels[kernel_target.kernel].is_built_for(kernel_target.target)
    }
    configured_jobs = inspection.tuning_table.apply_configs(
        Job(name, target, key)
        for (name, target), kernel_info in kernel_infos.items()
        for key in manifest.kernels[name].get_signature_keys(ParameterList(kernel_info.parameters))
    )
    batch = scheduler.trace_jobs(configured_jobs.values())
    raise_failures(inspection.failures, batch.failures)
    entries = {job: batch.entries[configured_job] for job, configured_job in configured_jobs.items()}
    return _TraceOutput(kernel_infos, entries, inspection.tuning_table, len(batch.cache_misses))


def _write_tables(staging_store: Store, manifest: Manifest, output: _TraceOutput) -> _TableRefs:
    """Write the table of each kernel and target to `staging_store`, and return the tables' blob references."""
    entries: dict[KernelTarget, dict[str, Entry]] = collections.defaultdict(dict)
    for job, traced_entry in output.entries.items():
        entries[job.kernel_target][job.key] = traced_entry.entry
    tables: _TableRefs = {target: {} for target in manifest.targets}
    for kernel_target, kernel_info in output.kernel_infos.items():
        table = Table.from_entries(make_table_header(kernel_info, kernel_target.target), entries[kernel_target])
        tables[kernel_target.target][kernel_target.kernel] = staging_store.write_blob(table.data)
    return tables


def _update_lockfile(path: Path, lockfile: RevisionPointer) -> None:
    """Write `lockfile` to `path`, unless the file already has that content."""
    if lockfile == _read_existing_lockfile(path, required=False):
        return
    try:
        write_atomically(path.resolve(), lockfile.to_bytes())
    except OSError as error:
        raise LockError(f"Cannot write {escape_control_characters(str(path))}: {error.strerror}.") from error


def _read_existing_lockfile(path: Path, *, required: bool) -> RevisionPointer | None:
    """Return the lockfile at `path`, or None if it is missing or corrupt and not `required`.

    A corrupt lockfile may be overwritten. Another program's file of the same name raises LockError instead.
    """
    try:
        return read_lockfile(path)
    except LockError:
        if required:
            raise
        data = path.read_bytes() if path.is_file() else b""
        if data.strip() and not any(marker in data for marker in _LOCKFILE_MARKERS):
            raise LockError(
                f"{escape_control_characters(str(path))} is not a pallas-aot lockfile. "
                "Rename that file or the manifest."
            ) from None
    return None


def _copy_unselected_kernels(
    store: Store, staging_store: Store, manifest: Manifest, built_names: list[str], tables: _TableRefs
) -> None:
    """Add the existing tables of the kernels that `--only` excluded to `tables`, and their blobs to `staging_store`."""
    lockfile = _read_existing_lockfile(get_lockfile_path(manifest.path), required=False)
    if not (lockfile or read_head(store)):
        return
    try:
        # Prefer the lockfile's revision: it may be newer than a registry that is not under version control.
        previous_revision = open_revision(store, lockfile.revision if lockfile else None)
        for target, kernels in previous_revision.tables.items():
            for name in kernels.keys() - set(built_names):
                table = previous_revision.read_table(target, name)
                for ref in {ref for entry in table.parse_entries().values() for ref in list_entry_blobs(store, entry)}:
                    staging_store.write_blob(store.read_blob(ref))
                tables.setdefault(target, {})[name] = staging_store.write_blob(table.data)
    except (RegistryError, LockError) as error:
        raise RegistryError(
            "--only needs the previous build of the other kernels, which cannot be read. "
            f"Run `pallas-aot build` once without --only.\n{error}"
        ) from None


def _format_lockfile_mismatch(path: Path, existing_lockfile: RevisionPointer, new_lockfile: RevisionPointer) -> str:
    changes = [str(change) for change in diff_listings(parse_listing(existing_lockfile), parse_listing(new_lockfile))]
    if parse_locked_environment(existing_lockfile) != parse_locked_environment(new_lockfile):
        changes.append("changed builder")
    lines = [
        f"{escape_control_characters(str(path))} is out of date. This build has these differences:",
        *(changes or ["changed targets"]),
    ]
    return "\n  ".join(lines) + "\nRun `pallas-aot build` and commit the lockfile."


def _collect_notes(
    manifest: Manifest, kernel_names: list[str], output: _TraceOutput, build_cache: BuildCache
) -> list[str]:
    """Return the warnings to print after a successful build."""
    origin_notes = {
        "reference": "built from its reference, so this target does not run the kernel's payload",
        "plain": "contains no payload, because the function makes no Pallas call",
    }
    counts = collections.Counter((job.kernel, job.target, result.origin) for job, result in output.entries.items())
    notes = [
        f"{quote_name(kernel)} on {target} ({pluralize(signature_count, 'signature')}): {origin_notes[origin]}."
        for (kernel, target, origin), signature_count in sorted(counts.items())
        if origin in origin_notes
    ]
    notes += [
        f"The choices for {quote_name(kernel)} on {target} are unused, "
        "because the manifest does not build that kernel for that target."
        for target, kernel in manifest.tuned
        if target not in manifest.targets or kernel not in manifest.kernels
    ]
    reference_failures = {
        job.kernel: result.reference_failure for job, result in output.entries.items() if result.reference_failure
    }
    for name in kernel_names:
        if name in reference_failures:
            cause = escape_control_characters(reference_failures[name].message.partition("\n")[0])
            notes.append(
                f"Only `verify --run` can compare {quote_name(name)} with its reference, which cannot be built: {cause}"
            )
        cpu_tuning = output.tuning_table.kernel_tunings.get(KernelTarget(name, CPU))
        if (
            cpu_tuning
            and manifest.cpu_model in manifest.targets
            and not all(map(cpu_tuning.has_cpu_model_entry, cpu_tuning.entries))
        ):
            notes.append(
                f"{quote_name(name)} has choices that were tuned on cpu, so the cpu target does not run the payloads "
                f"of {manifest.cpu_model}. Tune {manifest.cpu_model} to make both targets use the same choices."
            )
        if not manifest.kernels[name].signature_groups:
            notes.append(f"{quote_name(name)} has no signatures. `pallas-aot record` can find them.")
        if untracked_paths := build_cache.get_kernel_cache(name).dependencies.get_untracked_paths():
            notes.append(
                f"{quote_name(name)} is traced at every build, "
                f"because these dependencies cannot be tracked: {format_paths(untracked_paths)}."
            )
    return notes
