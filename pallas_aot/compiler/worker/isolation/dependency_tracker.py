"""Records the files and directories that kernel code depends on, for the build cache."""

import _posixsubprocess
import contextlib
import glob
import importlib.machinery
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from pallas_aot.compiler.cache.dependencies import MISSING, REGULAR_FILE, UNTRACKED, compute_fingerprint, is_bytecode
from pallas_aot.compiler.diagnostics import is_installed, is_stdlib
from pallas_aot.compiler.worker.isolation.os_patches import (
    UNTRACKED_STATUS_NAMES,
    PathOrDescriptor,
    is_called_by_stdlib_cache,
    make_path_dependency,
    patch_file_queries,
)
from pallas_aot.ipc.dependency import Dependency, DependencyKind
from pallas_aot.registry.stores import CacheStore

# These audit events bring in data that has no fingerprint that a later build could compare.
_UNTRACKED_EVENTS = frozenset(
    [
        "subprocess.Popen",
        "os.system",
        "os.exec",
        "os.fork",
        "os.forkpty",
        "os.posix_spawn",
        "os.getxattr",
        "os.listxattr",
        "socket.connect",
        "socket.sendto",
        "socket.getaddrinfo",
        "socket.gethostbyname",
        "sqlite3.connect",
    ]
)
# Each audit event that modifies files maps to the number of its leading arguments that are paths.
_PATH_COUNT_BY_WRITE_EVENT = {
    "os.remove": 1,
    "os.rmdir": 1,
    "os.utime": 1,
    "os.rename": 2,
    "os.link": 2,
    "os.symlink": 2,
}
_AUDITED_EVENTS = frozenset(
    {"open", "os.listdir", "os.scandir", "os.mkdir", "ctypes.dlopen", *_PATH_COUNT_BY_WRITE_EVENT, *_UNTRACKED_EVENTS}
)
# Native code can open files without an audit event. The native code of these packages does not.
_TRUSTED_NATIVE_PACKAGES = frozenset({"numpy", "scipy", "jaxlib", "ml_dtypes", "yaml"})
# Creating or removing an entry of a directory changes the directory's dependencies of these kinds.
_ENTRY_DEPENDENT_KINDS = ("list", "stat", "lstat")


def list_environment_dependencies() -> tuple[Dependency, ...]:
    """Return the dependencies that identify this interpreter and the modules that it has imported so far."""
    files = [getattr(module, "__file__", None) for module in list(sys.modules.values())]
    # Native libraries are too large to hash, and the versions of their packages identify them.
    dependencies = [Dependency("read", file) for file in files if file and file.endswith(".py") and not is_stdlib(file)]
    for directory in sys.path:
        dependencies.append(Dependency("packages", directory))
        dependencies += [Dependency("exists", f"{directory}/{name}") for name in ("jax", "jaxlib", "numpy")]
        for pattern in "*.pth", "*.start":
            startup_files = glob.glob(os.path.join(glob.escape(directory), pattern))
            dependencies += [Dependency("read", path) for path in startup_files]
    return *dependencies, Dependency("size", sys.executable), Dependency("read", f"{sys.prefix}/pyvenv.cfg")


def _iter_names_and_strings(code: CodeType) -> Iterator[str]:
    """Yield the names and string constants of `code`, which include every module and attribute that it refers to."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names_and_strings(constant)
        elif isinstance(constant, str):
            yield constant


class _ThreadState(threading.local):
    is_paused = False


class DependencyTracker:
    """A recorder of the file accesses of every thread. It stays installed until the process exits."""

    def __init__(self) -> None:
        # `_dependencies_by_path`, `_written_paths` and `_written_directories` hold normalized paths.
        self._dependencies_by_path: dict[str, set[Dependency]] = {}
        self._written_paths: set[str] = set()
        self._written_directories: set[str] = set()  # The parent directories of `_written_paths`.
        self._new_fingerprints: dict[Dependency, str] = {}
        self._has_metadata_dependency = False
        self._modules = sys.modules.copy()
        # The description of each native module or library maps to the installed package that contains it.
        self._native_packages: dict[str, str] = {}
        # The identifiers and strings in the user's code, which include each package and attribute that it could use.
        self._project_names: set[str] = set()
        self._thread_state = _ThreadState()
        sys.addaudithook(self._handle_audit_event)
        sys.meta_path.insert(0, self)
        patch_file_queries(self._record_dependency)
        self._patch_source_loader()
        self._patch_fork_exec()

    def take_new_dependencies(self) -> dict[Dependency, str]:
        """Return the fingerprints of the dependencies that were recorded since the last call."""
        modules = sys.modules.copy()
        if modules != self._modules:
            for name in modules.keys() - self._modules.keys():
                self._record_module(name, getattr(modules[name], "__dict__", {}).get("__file__"))
            self._modules = modules
        self._record_native_dependencies()
        # After any `stat` call, user code that names a field without a fingerprint, such as `st_atime`, may read it.
        if self._has_metadata_dependency:
            for name in UNTRACKED_STATUS_NAMES & self._project_names:
                self._record_untracked(name)
        fingerprints = self._new_fingerprints
        self._new_fingerprints = {}
        return fingerprints

    @contextlib.contextmanager
    def pause_tracking(self) -> Iterator[None]:
        """Ignore the file accesses of the current thread inside the block."""
        was_paused = self._thread_state.is_paused
        self._thread_state.is_paused = True
        try:
            yield
        finally:
            self._thread_state.is_paused = was_paused

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        """Record each path at which a new file would change the result of this import. Never finds a module."""
        for directory in sys.path if path is None else list(path):
            stem = os.path.join(directory, name.rpartition(".")[2])
            for location in f"{stem}.py", stem, f"{stem}/__init__.py":
                self._record_path("exists", location)

    def _record_module(self, name: str, file: str | None) -> None:
        if file and not is_stdlib(file):
            if not file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)):
                self._record_path("read", file)
            elif not any(f"{os.sep}{package}{os.sep}" in file for package in _TRUSTED_NATIVE_PACKAGES):
                self._record_native_code(f"the native module {name}", name, file)

    def _record_native_code(self, description: str, module: str, file: str) -> None:
        if is_installed(file):
            self._native_packages[description] = module.partition(".")[0]
        else:
            self._record_untracked(description)

    def _record_native_dependencies(self) -> None:
        """Mark native code as untracked if the project could import its package.

        Native code that only installed packages use is identified by their versions, which are already dependencies.
        Such code could still read a file for the project, so every project file that was queried is recorded as read.
        """
        for description, package in self._native_packages.items():
            if package in self._project_names:
                self._record_untracked(description)
        if not self._native_packages:
            return
        for path in list(self._dependencies_by_path):
            if not is_installed(path) and compute_fingerprint(Dependency("exists", path)) == REGULAR_FILE:
                self._record_path("read", path)

    def _record_path(self, kind: DependencyKind, path: PathOrDescriptor) -> None:
        # A descriptor's file was recorded when it was opened.
        if not self._thread_state.is_paused and not isinstance(path, int):
            self._record_dependency(make_path_dependency(kind, path))

    def _record_untracked(self, description: str) -> None:
        self._record_dependency(Dependency("untracked", description))

    def _record_dependency(self, dependency: Dependency) -> None:
        """Fingerprint `dependency` on its first use, unless it is in the standard library or the bytecode cache."""
        if self._thread_state.is_paused:
            return
        normalized_path = os.path.normpath(dependency.path)
        if dependency in self._dependencies_by_path.get(normalized_path, ()):
            return
        if is_stdlib(dependency.path) or is_bytecode(dependency.path):
            return
        if dependency.kind in ("stat", "lstat"):
            self._has_metadata_dependency = True
        with self.pause_tracking():
            fingerprint = UNTRACKED if self._is_written(dependency) else compute_fingerprint(dependency)
        self._new_fingerprints[dependency] = fingerprint
        # Mark the dependency as recorded last, so that another thread that reads the same file cannot finish before
        # the fingerprint is stored.
        self._dependencies_by_path.setdefault(normalized_path, set()).add(dependency)

    def _is_written(self, dependency: Dependency) -> bool:
        """Return whether kernel code has modified the property that `dependency` observes."""
        path = os.path.normpath(dependency.path)
        if path in self._written_paths:
            return True
        return dependency.kind in _ENTRY_DEPENDENT_KINDS and path in self._written_directories

    def _record_write(self, path: PathOrDescriptor) -> None:
        """Mark the dependencies on `path`, and on the entries of its directory, as untracked.

        A file that kernel code both writes and reads has no single state that a later build could compare.
        """
        if isinstance(path, int):
            return
        absolute_path = os.path.abspath(os.fsdecode(path))
        if is_bytecode(absolute_path):
            return
        directory = os.path.dirname(absolute_path)
        self._written_paths.add(absolute_path)
        self._written_directories.add(directory)
        for affected_path in absolute_path, directory:
            # The set is copied because another thread may add to it.
            for dependency in list(self._dependencies_by_path.get(affected_path, ())):
                if self._is_written(dependency):
                    self._new_fingerprints[dependency] = UNTRACKED

    def _handle_audit_event(self, event: str, args: tuple[Any, ...]) -> None:
        # Filter events before doing anything else, since even `id()` raises an audit event and would call this hook.
        if event not in _AUDITED_EVENTS or self._thread_state.is_paused:
            return
        if event == "open":
            path, _mode, flags = args
            self._record_open(path, flags)
        elif event in ("os.listdir", "os.scandir"):
            self._record_listing(args[0], caller=sys._getframe(1))
        elif event == "os.mkdir":
            if compute_fingerprint(Dependency("exists", os.fsdecode(args[0]))) == MISSING:
                self._record_write(args[0])
        elif event in _PATH_COUNT_BY_WRITE_EVENT:
            for path in args[: _PATH_COUNT_BY_WRITE_EVENT[event]]:
                self._record_write(path)
        elif event == "ctypes.dlopen":
            self._record_shared_library(caller=sys._getframe(1))
        else:
            self._record_untracked(event)

    def _record_open(self, path: PathOrDescriptor, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._record_write(path)
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._record_path("read", path)

    def _record_listing(self, directory: PathOrDescriptor | None, caller: FrameType) -> None:
        if isinstance(directory, int):
            self._record_untracked("a directory listed through a file descriptor")
        elif "importlib._bootstrap" not in caller.f_code.co_filename:
            # Skip the directory listings of the import system, whose dependencies `find_spec` records.
            self._record_path("packages" if is_called_by_stdlib_cache() else "list", directory or ".")

    def _record_shared_library(self, caller: FrameType) -> None:
        """Attribute a library that ctypes loads to the innermost calling module outside the standard library."""
        namespaces = (frame.f_globals for frame, _ in traceback.walk_stack(caller))
        namespace = next((scope for scope in namespaces if not is_stdlib(scope.get("__file__") or "")), {})
        module = namespace.get("__name__", "")
        self._record_native_code(f"a shared library that {module} loads", module, namespace.get("__file__") or "")

    def _patch_source_loader(self) -> None:
        """Record each imported module's source as a dependency, but not its bytecode, wherever that is cached."""
        original_get_code = importlib.machinery.SourceFileLoader.get_code

        def get_code(loader: importlib.machinery.SourceFileLoader, fullname: str) -> CodeType | None:
            self._record_path("read", loader.path)
            with self.pause_tracking():
                if is_installed(loader.path) or is_stdlib(loader.path):
                    return original_get_code(loader, fullname)
                # Python reuses bytecode if the source has the same size and mtime, which an edit can preserve.
                code = loader.source_to_code(loader.get_data(loader.path), loader.path)
            self._project_names.update(name.partition(".")[0] for name in _iter_names_and_strings(code))
            return code

        setattr(importlib.machinery.SourceFileLoader, "get_code", get_code)  # noqa: B010

    def _patch_fork_exec(self) -> None:
        """Track `fork_exec`, which multiprocessing uses and which has no audit event before Python 3.14."""
        fork_exec = vars(_posixsubprocess)["fork_exec"]

        def tracked_fork_exec(*args: object) -> int:
            self._record_untracked("a subprocess")
            return fork_exec(*args)

        vars(_posixsubprocess)["fork_exec"] = tracked_fork_exec


class UntrackedStore(CacheStore):
    """A blob store whose reads and writes are not recorded as dependencies of a trace."""

    def __init__(self, path: Path, tracker: DependencyTracker) -> None:
        super().__init__(path)
        self._tracker = tracker

    def read_file(self, name: str, limit: int) -> bytes:
        """Read a file of the store with dependency tracking paused."""
        with self._tracker.pause_tracking():
            return super().read_file(name, limit)

    def write_file(self, name: str, data: bytes, *, if_version: str | None = None) -> None:
        """Write a file of the store with dependency tracking paused."""
        with self._tracker.pause_tracking():
            super().write_file(name, data, if_version=if_version)
