"""Patches the functions of `os` that query a file without reading it. Most of them raise no audit event.

`os.stat` and `os.scandir` return Python's own result types, so the fields that their caller goes on to read are not
observable. The caller is therefore assumed to depend on all of the metadata, unless it is a function of the standard
library that uses only the file type or the inode. That exception keeps `Path.exists`, `os.walk`, `glob` and
`samefile` independent of timestamps. The import system needs no exception, because it calls `posix` directly.
"""

import contextlib
import glob
import os
import sys
from collections.abc import Callable, Iterator
from os import readlink as unpatched_readlink
from types import FrameType

from pallas_aot.compiler.cache.dependencies import BYTECODE_DIRECTORY
from pallas_aot.ipc.dependency import Dependency, DependencyKind

PathOrDescriptor = str | bytes | int | os.PathLike[str]

# These `stat` fields can change while the file does not, so the fingerprint of a file's metadata omits them.
UNTRACKED_STATUS_NAMES = frozenset(
    {"st_atime", "st_atime_ns", "ST_ATIME", "st_blocks", "st_blksize", "st_birthtime", "st_birthtime_ns"}
)
# These modules read an mtime only to refresh their own cache, and list a directory only to find packages.
_STDLIB_CACHE_MODULES = ("linecache", "importlib.metadata", "importlib_metadata")
# The functions of each module that use only the file type in a `stat` result or a directory entry. A function that is
# missing here causes unnecessary traces, but never a stale result.
_PATH_PREDICATES = frozenset({"exists", "lexists", "isdir", "isfile", "islink", "isjunction"})
_FILE_TYPE_FUNCTIONS = {
    "genericpath": _PATH_PREDICATES,
    "posixpath": _PATH_PREDICATES | {"realpath", "_joinrealpath"},
    "os": {"walk", "_walk"},
    "glob": {"_iterdir", "_lexists", "_isdir", "scandir", "select_exists", "select_wildcard", "select_recursive_step"},
    "pathlib": {
        "exists",
        "is_dir",
        "is_file",
        "is_symlink",
        "is_fifo",
        "is_socket",
        "is_block_device",
        "is_char_device",
        "resolve",
        "iterdir",
        "_scandir",
    },
}
# These functions compare only device and inode numbers. JAX calls `samefile` on the parent directories of source files
# whenever it filters a traceback.
_INODE_FUNCTIONS = {"genericpath": {"samefile", "sameopenfile"}, "posixpath": {"ismount"}, "pathlib": {"samefile"}}
# These pathlib methods only return the `stat` result, so their caller is the code that reads it.
_PATHLIB_STAT_WRAPPERS = ("stat", "lstat", "_stat")


def make_path_dependency(kind: DependencyKind, path: PathOrDescriptor, access_mode: int | None = None) -> Dependency:
    """Return a dependency on the absolute form of `path`, or on the file that a descriptor refers to.

    Only Linux can resolve a descriptor. Elsewhere, the path is under /dev, where metadata is untracked.
    """
    if isinstance(path, int):
        path = f"/dev/fd/{path}"
        with contextlib.suppress(OSError):
            path = unpatched_readlink(path)
    return Dependency(kind, os.path.join(os.getcwd(), os.fsdecode(path)), access_mode)


def is_called_by_stdlib_cache() -> bool:
    """Return whether the nearest caller outside this package is one of `_STDLIB_CACHE_MODULES`."""
    return _find_caller_frame().f_globals.get("__name__") in _STDLIB_CACHE_MODULES


def patch_file_queries(record_dependency: Callable[[Dependency], None]) -> None:
    """Replace the file queries of `os` with versions that call `record_dependency`, until the process exits."""
    queries = _TrackedQueries(record_dependency)
    replacements: dict[str, Callable[..., object]] = {
        "stat": queries.stat,
        "lstat": queries.lstat,
        "fstat": queries.fstat,
        "access": queries.access,
        "readlink": queries.readlink,
        "open": queries.open,
        "listdir": queries.listdir,
        "scandir": queries.scandir,
    }
    # In Python 3.13, `Path.glob` keeps its own references to functions of `os`. In later releases, the attributes of
    # the same names are other functions, which must stay.
    globber = getattr(glob, "_StringGlobber", object)
    for name, replacement in replacements.items():
        if getattr(globber, name, None) is vars(os)[name]:
            setattr(globber, name, staticmethod(replacement))
    if hasattr(os, "statx"):  # `os.statx` exists from Python 3.15, on Linux.
        replacements["statx"] = queries.statx
    vars(os).update(replacements)


class _TrackedQueries:
    """The replacements for functions of `os`. Each records its dependencies, then calls the original function."""

    def __init__(self, record_dependency: Callable[[Dependency], None]) -> None:
        self._record_dependency = record_dependency
        self._originals = vars(os).copy()

    def stat(self, path: PathOrDescriptor, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> object:
        if not isinstance(path, int):
            self._record_path("exists" if follow_symlinks else "link", path, dir_fd)
        if dir_fd is None and (caller := _find_metadata_reader()):
            self._record_metadata("stat" if follow_symlinks else "lstat", path, caller)
        return self._originals["stat"](path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    def lstat(self, path: PathOrDescriptor, *, dir_fd: int | None = None) -> object:
        return self.stat(path, dir_fd=dir_fd, follow_symlinks=False)

    def fstat(self, fd: int) -> object:
        return self.stat(fd)

    def statx(self, *args: object, **options: object) -> object:
        self._record_dependency(Dependency("untracked", "os.statx"))
        return self._originals["statx"](*args, **options)

    def access(self, path: str, mode: int, *, dir_fd: int | None = None, **options: bool) -> object:
        self._record_path("access", path, dir_fd, int(mode))
        return self._originals["access"](path, mode, dir_fd=dir_fd, **options)

    def readlink(self, path: str, *, dir_fd: int | None = None) -> object:
        self._record_path("link", path, dir_fd)
        return self._originals["readlink"](path, dir_fd=dir_fd)

    def open(self, path: str, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> object:
        # The audit hook records calls of `os.open`, but its event omits `dir_fd`, so record such calls here.
        if dir_fd is not None:
            self._record_path("read", path, dir_fd)
        return self._originals["open"](path, flags, mode, dir_fd=dir_fd)

    def listdir(self, path: PathOrDescriptor | None = None) -> object:
        # Listings are sorted, since the file system's order differs between machines.
        return sorted(name for name in self._originals["listdir"](path) if _is_listed(name, path))

    def scandir(self, path: PathOrDescriptor | None = None) -> object:
        entries = [entry for entry in self._originals["scandir"](path) if _is_listed(entry.name, path)]
        # `DirEntry.stat` is native code that cannot be patched, so each entry's metadata is recorded in advance. The
        # listing of a descriptor is already untracked.
        if not isinstance(path, int) and (caller := _find_metadata_reader()):
            for entry in entries:
                self._record_metadata("lstat", entry.path, caller)
                if entry.is_symlink():
                    self._record_metadata("stat", entry.path, caller)
        return _ScandirIterator(entries)

    def _record_path(
        self, kind: DependencyKind, path: PathOrDescriptor, dir_fd: int | None, access_mode: int | None = None
    ) -> None:
        if dir_fd is None:
            self._record_dependency(make_path_dependency(kind, path, access_mode))
        else:
            self._record_dependency(Dependency("untracked", "a path relative to a file descriptor"))

    def _record_metadata(self, kind: DependencyKind, path: PathOrDescriptor, caller: FrameType) -> None:
        if caller.f_code.co_name in _INODE_FUNCTIONS.get(_get_top_level_module(caller), ()):
            kind = "inode"
        self._record_dependency(make_path_dependency(kind, path))
        for name in UNTRACKED_STATUS_NAMES.intersection(caller.f_code.co_names):
            self._record_dependency(Dependency("untracked", name))


def _find_caller_frame() -> FrameType:
    """Return the innermost stack frame outside this package."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def _get_top_level_module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _find_metadata_reader() -> FrameType | None:
    """Return the frame that receives the result of the current query, or None if it uses only the file type."""
    frame = _find_caller_frame()
    if frame.f_globals.get("__name__") in _STDLIB_CACHE_MODULES:
        return None
    while frame.f_back and _get_top_level_module(frame) == "pathlib" and frame.f_code.co_name in _PATHLIB_STAT_WRAPPERS:
        frame = frame.f_back
    if frame.f_code.co_name in _FILE_TYPE_FUNCTIONS.get(_get_top_level_module(frame), ()):
        return None
    return frame


def _is_listed(name: str | bytes, directory: PathOrDescriptor | None) -> bool:
    """Return whether kernel code sees the entry `name`. Bytecode is hidden, since it depends on earlier imports.

    A `directory` that is a file descriptor is listed in full, since `shutil.rmtree` must find every entry.
    """
    return isinstance(directory, int) or os.fsdecode(name) != BYTECODE_DIRECTORY


class _ScandirIterator(Iterator[os.DirEntry[str]], contextlib.ExitStack):
    """The result of the patched `os.scandir`: an iterator in order of name that is also a context manager."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        super().__init__()
        self._entries = iter(sorted(entries, key=lambda entry: entry.name))

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)
