"""Fingerprints of the files that a trace depends on. Workers record them, and later builds compare them.

A fingerprint is a string that changes whenever the observed property of a path changes. For a file that was read, it is
a digest of the content. Metadata such as a timestamp is a dependency only if kernel code requested it.
"""

import hashlib
import os
import stat
import sys
from collections.abc import Callable, Iterable, Mapping
from os import access, listdir, lstat, readlink, scandir  # Bound at import, since workers later patch them in `os`.
from os import stat as unpatched_stat
from pathlib import Path

from pallas_aot.compiler.diagnostics import is_installed
from pallas_aot.ipc.dependency import Dependency, DependencyKind

FingerprintFunction = Callable[[Dependency], str]

PACKAGE_DIRECTORY = Path(__file__).parents[2]
UNTRACKED = "untracked"  # The fingerprint of a dependency that cannot be checked, and so is never up to date.
MISSING = "missing"  # The fingerprint of a path that cannot be accessed.
REGULAR_FILE = "file"  # The "exists" fingerprint of a regular file.
BYTECODE_DIRECTORY = "__pycache__"
# The content and metadata of files in these directories change continuously, or differ between processes.
_VOLATILE_DIRECTORIES = ("/proc/", "/sys/", "/dev/")
_READ_CHUNK_BYTES = 2**18


def compute_fingerprint(dependency: Dependency) -> str:
    """Return the current fingerprint of `dependency`, which is MISSING if its path cannot be accessed."""
    if dependency.kind == "untracked":
        return UNTRACKED
    if dependency.kind in ("read", "inode", "stat", "lstat") and _is_volatile(dependency.path):
        return UNTRACKED
    try:
        if dependency.access_mode is not None:
            return str(access(dependency.path, dependency.access_mode))
        return _FINGERPRINT_FUNCTIONS[dependency.kind](dependency.path)
    except (OSError, ValueError):  # A path that contains a null byte raises ValueError.
        return MISSING


def is_bytecode(path: str) -> bool:
    """Return whether `path` is part of Python's bytecode cache, which the imports of a build modify."""
    path = os.path.normpath(path)
    if sys.pycache_prefix and path.startswith(os.path.join(os.path.abspath(sys.pycache_prefix), "")):
        return True
    return BYTECODE_DIRECTORY in path.split(os.sep)[-2:]


def _is_volatile(path: str) -> bool:
    return path.startswith(_VOLATILE_DIRECTORIES) and not path.startswith("/dev/shm/")


def _fingerprint_status(path: str, status: os.stat_result) -> str:
    """Return the size, mode, mtime and other metadata of a file. The access time is left out, since reads change it."""
    fields: list[object] = [status.st_mode, status.st_uid, status.st_gid, status.st_dev, status.st_ino]
    if stat.S_ISDIR(status.st_mode) and is_installed(f"{path}/"):
        # A build may create `__pycache__` in an installed directory, so ignore its size, link count and timestamps.
        fields.append(_fingerprint_entries(path))
    else:
        fields += [status.st_size, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns]
    return " ".join(map(str, fields))


def _fingerprint_inode(path: str) -> str:
    status = unpatched_stat(path)
    return f"{status.st_dev} {status.st_ino}"


def _get_file_type(status: os.stat_result) -> str:
    if stat.S_ISREG(status.st_mode):
        return REGULAR_FILE
    if stat.S_ISDIR(status.st_mode):
        return "directory"
    return f"special file {stat.S_IFMT(status.st_mode):o}"


def _fingerprint_link(path: str) -> str:
    status = lstat(path)
    return f"link to {readlink(path)}" if stat.S_ISLNK(status.st_mode) else _get_file_type(status)


def _fingerprint_content(path: str) -> str:
    status = unpatched_stat(path)
    if stat.S_ISDIR(status.st_mode):
        return _get_file_type(status)
    if not stat.S_ISREG(status.st_mode):
        return UNTRACKED
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(_READ_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _fingerprint_entries(path: str) -> str:
    with scandir(path) as entries:
        return _hash_names(
            f"{entry.name} {entry.is_dir()} {entry.is_file()} {entry.is_symlink()}"
            for entry in entries
            if entry.name != BYTECODE_DIRECTORY
        )


def _fingerprint_packages(path: str) -> str:
    return _hash_names(name for name in listdir(path) if name.endswith((".dist-info", ".egg-info", ".pth")))


def _hash_names(names: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("/".join(sorted(names)))).hexdigest()


_FINGERPRINT_FUNCTIONS: dict[DependencyKind, Callable[[str], str]] = {
    "read": _fingerprint_content,
    "exists": lambda path: _get_file_type(unpatched_stat(path)),
    "link": _fingerprint_link,
    "list": _fingerprint_entries,
    "packages": _fingerprint_packages,
    "size": lambda path: str(unpatched_stat(path).st_size),
    "inode": _fingerprint_inode,
    "stat": lambda path: _fingerprint_status(path, unpatched_stat(path)),
    "lstat": lambda path: _fingerprint_status(path, lstat(path)),
}


def _is_directory_metadata(dependency: Dependency) -> bool:
    """Return whether `dependency` is on the metadata of a directory, whose change is not an edit of the sources.

    Any process that creates a file in a directory such as /tmp changes its timestamps. That makes the next build a
    cache miss, but must not fail the current one. The directory's listing is a separate dependency.
    """
    return dependency.kind in ("stat", "lstat") and os.path.isdir(dependency.path)


class DependencySet:
    """The dependencies of one kernel's traces, which must all have observed the same file system state."""

    def __init__(self, fingerprints: Mapping[Dependency, str] | None = None) -> None:
        self.fingerprints = dict(fingerprints or {})
        self._conflicts: set[Dependency] = set()  # Dependencies that were recorded with two fingerprints.

    @classmethod
    def from_paths(cls, kind: DependencyKind, paths: Iterable[os.PathLike[str] | str]) -> "DependencySet":
        """Return a set that has a dependency of `kind` on each of `paths`, with its current fingerprint."""
        dependencies = [Dependency(kind, os.fspath(path)) for path in paths]
        return cls({dependency: compute_fingerprint(dependency) for dependency in dependencies})

    def merge(self, fingerprints: Mapping[Dependency, str]) -> None:
        """Add `fingerprints`, and record a conflict for each dependency that already has a different fingerprint."""
        for dependency, fingerprint in fingerprints.items():
            recorded_fingerprint = self.fingerprints.setdefault(dependency, fingerprint)
            if fingerprint == UNTRACKED:
                self.fingerprints[dependency] = UNTRACKED
            elif recorded_fingerprint != fingerprint:
                self._conflicts.add(dependency)

    def find_conflicting_paths(self, fingerprints: Mapping[Dependency, str]) -> set[str]:
        """Return the paths whose recorded fingerprint differs from the one in `fingerprints`, if both are tracked."""
        conflicts = []
        for dependency, fingerprint in fingerprints.items():
            recorded_fingerprint = self.fingerprints.get(dependency, UNTRACKED)
            if recorded_fingerprint != fingerprint and UNTRACKED not in (recorded_fingerprint, fingerprint):
                conflicts.append(dependency)
        return {dependency.path for dependency in conflicts if not _is_directory_metadata(dependency)}

    def is_up_to_date(self, fingerprint_function: FingerprintFunction) -> bool:
        """Return whether every dependency still has its recorded fingerprint. An untracked one is never up to date."""
        return all(
            fingerprint != UNTRACKED and fingerprint_function(dependency) == fingerprint
            for dependency, fingerprint in self.fingerprints.items()
        )

    def get_untracked_paths(self) -> list[str]:
        """Return the paths, or descriptions, of the dependencies that cannot be fingerprinted."""
        return [dependency.path for dependency, fingerprint in self.fingerprints.items() if fingerprint == UNTRACKED]

    def find_outdated_dependencies(
        self, fingerprint_function: FingerprintFunction, verified_fingerprints: Mapping[Dependency, str] | None = None
    ) -> list[Dependency]:
        """Return the tracked dependencies that no longer have their recorded fingerprint.

        A dependency whose recorded fingerprint is also in `verified_fingerprints` is not checked again.
        """
        unverified_items = self.fingerprints.items() - (verified_fingerprints or {}).items()
        return [
            dependency
            for dependency, fingerprint in unverified_items
            if fingerprint != UNTRACKED and fingerprint_function(dependency) != fingerprint
        ]

    def find_modified_paths(
        self, fingerprint_function: FingerprintFunction, verified_fingerprints: Mapping[Dependency, str] | None = None
    ) -> set[str]:
        """Return the paths that something other than kernel code has modified since a trace first accessed them.

        A dependency whose recorded fingerprint is also in `verified_fingerprints` is not checked again.
        """
        modified = self.find_outdated_dependencies(fingerprint_function, verified_fingerprints)
        modified += [dependency for dependency in self._conflicts if self.fingerprints[dependency] != UNTRACKED]
        if modified and any(dependency.kind == "untracked" for dependency in self.fingerprints):
            # A subprocess of the kernel may have created or removed files, so report only files whose content changed.
            modified = [
                dependency
                for dependency in modified
                if dependency.kind == "read"
                and MISSING not in (self.fingerprints[dependency], fingerprint_function(dependency))
            ]
        return {dependency.path for dependency in modified if not _is_directory_metadata(dependency)}


class ChangeDetector:
    """A repeatable check for modified dependencies, cheap enough to run after every trace.

    A file of an installed package, or of pallas-aot, is fingerprinted only once. That is safe because a worker keeps
    the modules that it has imported, a new fork reports its own fingerprints, and an upgrade changes the fingerprint of
    the package list.
    """

    def __init__(self) -> None:
        self._installed_fingerprints: dict[Dependency, str] = {}

    def find_modified_paths(self, dependencies: DependencySet) -> set[str]:
        """Return the paths in `dependencies` that have been modified since they were recorded."""
        return dependencies.find_modified_paths(self._compute_fingerprint, self._installed_fingerprints)

    def _compute_fingerprint(self, dependency: Dependency) -> str:
        fingerprint = compute_fingerprint(dependency)
        is_package_file = is_installed(dependency.path) or dependency.path.startswith(f"{PACKAGE_DIRECTORY}{os.sep}")
        if dependency.kind in ("read", "exists") and is_package_file:
            self._installed_fingerprints[dependency] = fingerprint
        return fingerprint
