"""Local file utilities: atomic writes, file locks and the cache directory."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.registry.layout import TEMPORARY_PREFIX

_SIBLING_LOCK_NAME = ".pallas-aot-writer"


def write_atomically(path: Path, data: bytes, *, durable: bool = True, keep_links: bool = True) -> None:
    """Replace `path` with `data`, so that readers see either the old or the new content.

    The file keeps its permissions. With `durable`, the content is synced before the rename, so the write is also atomic
    across a power failure. With `keep_links`, a symbolic link is followed and preserved. Without it, only the directory
    entry is replaced, and any file that it was linked to is unchanged.
    """
    if keep_links:
        path = Path(os.path.realpath(path))
    old_stat = path.lstat() if os.path.lexists(path) else None
    if old_stat and keep_links:
        _check_replaceable(path, old_stat)
    temporary_path = path.with_name(TEMPORARY_PREFIX + os.urandom(8).hex())
    try:
        with open(temporary_path, "xb") as file:
            if old_stat and stat.S_ISREG(old_stat.st_mode):
                _copy_permissions(path, old_stat, temporary_path)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def _check_replaceable(path: Path, old_stat: os.stat_result) -> None:
    """Raise OSError unless `path` is a regular file with a single hard link."""
    name = escape_control_characters(str(path))
    if not stat.S_ISREG(old_stat.st_mode):
        raise OSError(errno.EINVAL, f"{name} is not a regular file")
    if old_stat.st_nlink > 1:
        raise OSError(
            errno.EMLINK,
            f"{name} has other hard links, which would keep the old content. Make them symbolic links or copies",
        )


def _copy_permissions(path: Path, old_stat: os.stat_result, new_path: Path) -> None:
    import shutil

    # The group and the owner are set separately: only root can change the owner, but any user can select one of their
    # own groups.
    for owner, group in (-1, old_stat.st_gid), (old_stat.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(new_path, owner, group)
    shutil.copystat(path, new_path)  # Unlike chmod, copystat also copies access control lists.


@contextlib.contextmanager
def lock_file_for_writing(path: Path) -> Iterator[None]:
    """Lock `path` against all other writers, including other users and writers that use a symbolic link.

    The lock is a sibling file in the user's directory, so it is removed on exit, which `filelock` does not guarantee.
    """
    lock_path = Path(os.path.realpath(path)).with_name(_SIBLING_LOCK_NAME)
    while True:
        with open(lock_path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), lock_path.stat()):
                    continue
            except FileNotFoundError:
                # The previous lock holder unlinked the lock file that this process has just locked, so retry.
                continue
            try:
                yield
            finally:
                lock_path.unlink(missing_ok=True)
            return


def sync_directory(path: Path) -> None:
    """Flush the entries of the directory `path` to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def get_cache_directory() -> Path:
    """Return PALLAS_AOT_CACHE, or `pallas-aot` in the XDG cache directory.

    The cache contains only reproducible data, so it is always safe to delete.
    """
    if override := os.environ.get("PALLAS_AOT_CACHE"):
        return Path(override).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pallas-aot"


def make_cache_error(cache_directory: Path, error: OSError) -> RegistryError:
    """Return the RegistryError for a failed write to the cache directory."""
    return RegistryError(
        f"Cannot write to the cache {escape_control_characters(str(cache_directory))}: {error.strerror}. "
        "Set PALLAS_AOT_CACHE to a writable directory."
    )


@contextlib.contextmanager
def lock_cache_key(*key_parts: str) -> Iterator[None]:
    """Lock the key `key_parts` against all other processes that share the cache directory."""
    from filelock import FileLock

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(
                FileLock(get_cache_directory() / "locks" / BlobRef.from_content(encode_json(key_parts)).digest)
            )
        except OSError as error:
            raise make_cache_error(get_cache_directory(), error) from error
        yield
