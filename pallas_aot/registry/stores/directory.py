"""Stores for registries in local directories, and for the cache, which has the same layout.

A load only reads, and each import slows it down, so the modules that writing needs are imported lazily.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.registry.layout import (
    BLOB_DIRECTORY,
    GIT_FILES,
    HEAD_FILE,
    WRITER_LOCK_FILE,
    is_blob_name,
)
from pallas_aot.registry.stores.base import Store


class DirectoryStore(Store):
    """A registry in a local directory."""

    def __init__(self, path: Path) -> None:
        self.name = escape_control_characters(str(path))
        self.path = path.absolute()

    def read_file(self, name: str, limit: int) -> bytes:
        """Return at most `limit` bytes from the start of the file `name`."""
        with open(f"{self.path}/{name}", "rb") as file:
            # `file.read` allocates the full requested size, so cap the request at the file's size.
            return file.read(min(limit, os.fstat(file.fileno()).st_size))

    def write_file(self, name: str, data: bytes, *, if_version: str | None = None) -> None:
        """Replace the file `name` atomically. Before writing the head, sync the blob directory."""
        from pallas_aot.registry.filesystem import sync_directory, write_atomically

        assert if_version is None, "A directory has no file versions."
        if name == HEAD_FILE:
            sync_directory(self.path / BLOB_DIRECTORY)
        write_atomically(self.path / name, data, keep_links=not is_blob_name(name))

    def list_files(self) -> list[str]:
        """Return the entries of the registry directory and of its blob directory."""
        if not self.path.exists():
            return []
        names = os.listdir(self.path)
        if (self.path / BLOB_DIRECTORY).is_dir():
            names = [name for name in names if name != BLOB_DIRECTORY]
            names += [f"{BLOB_DIRECTORY}/{name}" for name in os.listdir(self.path / BLOB_DIRECTORY)]
        return names

    def describe_missing_location(self) -> str | None:
        """Return a clause that names the directory if it does not exist, or None."""
        if self.path.is_dir():
            return None
        return f"the directory {escape_control_characters(str(self.path))} does not exist"

    def check_no_foreign_files(self) -> None:
        """Raise RegistryError if the directory is not a registry, or if `CURRENT` is a symlink to an unrelated file.

        Rewriting `CURRENT` would destroy that file.
        """
        super().check_no_foreign_files()
        head = self.path / HEAD_FILE
        if head.is_symlink() and head.is_file() and b"pallas-aot format" not in self.read_file(HEAD_FILE, 100):
            raise RegistryError(f"{HEAD_FILE} in {self.name} is a symbolic link to an unrelated file. Remove the link.")

    @contextlib.contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Create the directory and its git configuration files if necessary, and hold the writer lock."""
        from filelock import FileLock

        from pallas_aot.registry.filesystem import write_atomically

        # Check first, so that the writer lock is never created in an unrelated directory.
        self.check_no_foreign_files()
        (self.path / BLOB_DIRECTORY).mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / WRITER_LOCK_FILE):
            for name, text in GIT_FILES.items():
                if not os.path.lexists(self.path / name):
                    write_atomically(self.path / name, text.encode(), durable=False)
            yield


class CacheStore(DirectoryStore):
    """The user's cache of built and downloaded blobs. Every read is verified, so writes need no lock or fsync."""

    def __init__(self, path: Path | None = None) -> None:
        from pallas_aot.registry.filesystem import get_cache_directory

        super().__init__(path or get_cache_directory())

    def write_file(self, name: str, data: bytes, *, if_version: str | None = None) -> None:
        """Replace the file `name` atomically, creating its directory. Raise RegistryError on failure."""
        from pallas_aot.registry.filesystem import make_cache_error, write_atomically

        assert if_version is None, "The cache has no file versions."
        path = self.path / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data, durable=False, keep_links=False)
        except OSError as error:
            raise make_cache_error(self.path, error) from error
