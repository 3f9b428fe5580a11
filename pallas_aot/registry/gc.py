"""Garbage collection of a registry, and the search for the lockfiles that are its roots.

A registry stores no paths, so it cannot list its manifests. The search covers the local directories: the registry's
ancestors and siblings. A build from an external manifest creates a marker to record that the search is incomplete.
"""

import contextlib
import os
import re
from pathlib import Path

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import DamagedRegistryError, RegistryError, UsageError
from pallas_aot.payloads.formatting import escape_control_characters, join_with_and
from pallas_aot.registry.layout import (
    BLOB_DIRECTORY,
    EXTERNAL_MANIFEST_MARKER,
    HEAD_FILE,
    get_blob_name,
    is_blob_name,
    is_temporary_name,
)
from pallas_aot.registry.pointers import read_head, require_head
from pallas_aot.registry.publishing import open_store_for_writing
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import DirectoryStore, Store
from pallas_aot.registry.traversal import list_entry_blobs, list_revision_blobs

# The number of bytes read from a lockfile: enough for the `revision` lines of both sides of a merge conflict.
_LOCKFILE_HEADER_BYTES = 4096


def find_local_lockfiles(store: DirectoryStore) -> dict[Path, set[BlobRef]]:
    """Return the revisions of `store` that each local lockfile pins, by path. A lockfile must be next to a manifest."""
    revisions_by_path = {}
    directories = _list_local_directories(store.path.resolve())
    # Also search around the unresolved path, which has other ancestors if it contains symbolic links.
    directories |= _list_local_directories(Path(os.path.abspath(store.path)))
    for directory in directories:
        names = _list_directory(directory)
        # A manifest can have any suffix. Mistaking another file for a manifest only retains more blobs.
        manifest_stems = {os.path.splitext(name)[0] for name in names if not name.endswith(".lock")}
        for name in names:
            if name.endswith(".lock") and name.removesuffix(".lock") in manifest_stems:
                refs = set(filter(store.has_blob, _read_pinned_revisions(directory / name)))
                if refs:
                    revisions_by_path[directory / name] = refs
    return revisions_by_path


def has_external_manifests(store: DirectoryStore) -> bool:
    """Return whether `store` was built from a manifest whose lockfile is not in an ancestor or sibling directory."""
    return (store.path / EXTERNAL_MANIFEST_MARKER).exists()


def register_gc_root(store: DirectoryStore, lockfile_path: Path, revision: BlobRef) -> list[str]:
    """Ensure that garbage collection respects a build's lockfile. Call this before publishing `revision`.

    Return a warning if `revision` will replace another manifest's revision as the head, and an empty list otherwise.
    """
    had_external_manifests = has_external_manifests(store)
    lockfile_path = lockfile_path.parent.resolve() / lockfile_path.name
    if not _is_local_lockfile(lockfile_path, store.path.resolve()):
        # Record that `gc` cannot find this lockfile. The marker is an empty directory, so the registry's files stay the
        # same.
        (store.path / EXTERNAL_MANIFEST_MARKER).mkdir(exist_ok=True)
    head = None
    with contextlib.suppress(DamagedRegistryError):
        head = read_head(store)
    if head is None or head.revision == revision:
        return []
    other_lockfiles = []
    # Another user's unreadable lockfile must stop garbage collection, but need not stop a build.
    with contextlib.suppress(PermissionError):
        other_lockfiles = [
            path
            for path, refs in find_local_lockfiles(store).items()
            if head.revision in refs and path != lockfile_path
        ]
    if other_lockfiles:
        relative_paths = sorted(escape_control_characters(os.path.relpath(path)) for path in other_lockfiles)
        owner = f"pinned by {join_with_and(relative_paths)}"
    elif had_external_manifests and head.revision not in _read_pinned_revisions(lockfile_path):
        owner = "which this manifest's lockfile did not pin"
    else:
        return []
    return [
        f"This build displaces another manifest's revision as the current one in {store.name}: "
        f"{head.revision.digest[:12]}, {owner}. "
        "Load each revision with its lockfile, or give each manifest its own `registry`."
    ]


def _list_local_directories(registry: Path) -> set[Path]:
    """Return the ancestors and the siblings of the directory `registry`."""
    siblings = [registry.parent / name for name in _list_directory(registry.parent)]
    return {directory.resolve() for directory in (*registry.parents, *siblings) if os.path.isdir(directory)}


def _is_local_lockfile(lockfile_path: Path, registry: Path) -> bool:
    return lockfile_path.parent in registry.parents or lockfile_path.parent.parent == registry.parent


def _list_directory(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _read_pinned_revisions(lockfile_path: Path) -> set[BlobRef]:
    """Return every revision in a lockfile, even a corrupt one: resolving a merge conflict may restore either side."""
    refs = set()
    if os.path.isfile(lockfile_path):
        with lockfile_path.open("rb") as file:
            for text in re.findall(rb"^revision (\S+)", file.read(_LOCKFILE_HEADER_BYTES), re.MULTILINE):
                with contextlib.suppress(ValueError):
                    refs.add(BlobRef.parse(text.decode()))
    return refs


def collect_garbage(store: Store, pinned: list[BlobRef], *, dry_run: bool) -> dict[str, int]:
    """Delete temporary files, and blobs that are unreachable from the head, `pinned` and the local lockfiles.

    Return the size of each such file by name. With `dry_run`, delete nothing.
    """
    if not isinstance(store, DirectoryStore):
        raise UsageError(
            f"gc supports only local directories, because it cannot lock {store.name} against other writers. "
            "Copy the revisions that you need to a new registry instead."
        )
    require_head(store)
    # A build writes its lockfile while it holds the store's writer lock, so read the lockfiles under that lock too.
    with contextlib.nullcontext() if dry_run else open_store_for_writing(store):
        names = set(store.list_files())
        current = open_revision(store)
        live_blobs = set(list_revision_blobs(current))
        fully_marked = {current.ref} if current.targets == list(current.tables) else set()
        for ref in set(pinned).union(*find_local_lockfiles(store).values()) - fully_marked:
            live_blobs.update(_list_present_blobs(store, ref, names))
        names -= set(map(get_blob_name, live_blobs))
        if any(map(is_blob_name, names)) and not pinned:
            _check_no_unknown_roots(store)
        paths = {name: store.path / name for name in sorted(names) if is_blob_name(name) or is_temporary_name(name)}
        sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
        if not dry_run:
            for name in sizes:
                paths[name].unlink()
        return sizes


def _list_present_blobs(store: Store, ref: BlobRef, names: set[str]) -> list[BlobRef]:
    """Return the blobs of the revision `ref`, skipping the tables that a partial copy omitted from `names`."""
    revision = open_revision(store, ref)
    refs = [ref]
    for target, tables in revision.tables.items():
        for kernel, table in tables.items():
            if get_blob_name(table) in names:
                entries = set(revision.read_table(target, kernel).parse_entries().values())
                refs += [table, *(blob for entry in entries for blob in list_entry_blobs(store, entry))]
    return refs


def _check_no_unknown_roots(store: DirectoryStore) -> None:
    """Raise RegistryError if a lockfile or registry that the search cannot find may reference blobs in `store`."""
    if has_external_manifests(store):
        cause = (
            f"a manifest outside the ancestor and sibling directories builds into {store.name}, "
            "so gc cannot find its lockfile"
        )
    elif (store.path / BLOB_DIRECTORY).is_symlink():
        cause = f"{BLOB_DIRECTORY} in {store.name} is a symbolic link, so another registry may share its blobs"
    else:
        return
    raise RegistryError(
        f"Nothing was deleted: {cause}. "
        f"Pass each lockfile to keep with --lock, which also accepts a registry's {HEAD_FILE} file."
    )
