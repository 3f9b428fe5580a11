"""The `Store` base class: abstract file access, and the blob operations that are built on it."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import DamagedRegistryError, RegistryError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.registry.layout import (
    EXTERNAL_MANIFEST_MARKER,
    GIT_FILES,
    HEAD_FILE,
    WRITER_LOCK_FILE,
    get_blob_name,
    is_blob_name,
    is_temporary_name,
)


class Store(ABC):
    """A set of files addressed by relative path. A missing file raises FileNotFoundError, other failures OSError."""

    name: str  # The display name for messages. It never contains a credential.

    @abstractmethod
    def read_file(self, name: str, limit: int) -> bytes:
        """Return at most `limit` bytes from the start of the file `name`."""

    @abstractmethod
    def write_file(self, name: str, data: bytes, *, if_version: str | None = None) -> None:
        """Create or replace the file `name` atomically. Call this only inside `open_for_writing`.

        If `if_version` is a result of `get_version`, raise FileExistsError unless the file still has that version.
        """

    @abstractmethod
    def list_files(self) -> list[str]:
        """Return the relative path of every file in the store."""

    def open_for_writing(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager for writes, which excludes other writers if the backend supports that."""
        return contextlib.nullcontext()

    def supports_conditional_write(self) -> bool:
        """Return whether the store can replace a file only if its version has not changed."""
        return False

    def get_version(self, name: str) -> str:
        """Return a token for the current state of the file `name`, which may be missing, for `write_file`.

        Only a remote store has versions. A local store excludes other writers with a lock instead.
        """
        raise NotImplementedError

    def describe_missing_location(self) -> str | None:
        """Return a clause that names the missing directory, file or bucket, or None if none is known to be missing."""
        return None

    def read_blob(self, ref: BlobRef) -> bytes:
        """Return the content of the blob `ref`. Raise DamagedRegistryError if it is missing or fails its digest."""
        name = get_blob_name(ref)
        try:
            data = self.read_file(name, ref.size + 1)
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedRegistryError(
                f"{self.name} is missing {name}. Build or copy this revision again. "
                "If `pallas-aot gc` deleted the blob, pass the revision's lockfile with --lock next time."
            ) from None
        except OSError as error:
            raise self.make_io_error(f"read {name} of", error) from error
        if BlobRef.from_content(data) != ref:
            raise DamagedRegistryError(
                f"{name} in {self.name} is corrupt: its content does not match its digest. "
                "Run `pallas-aot build` or `pallas-aot copy --repair` to rewrite it."
            )
        return data

    def prefetch_blobs(self, refs: Iterable[BlobRef]) -> None:
        """Fetch blobs that are about to be read. A local store does nothing, and does not even iterate `refs`."""
        return

    def has_blob(self, ref: BlobRef) -> bool:
        """Return whether the blob `ref` exists, without verifying its content."""
        try:
            self.read_file(get_blob_name(ref), 1)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            raise self.make_io_error("read", error) from error
        return True

    def is_blob_valid(self, ref: BlobRef) -> bool:
        """Return whether the blob `ref` exists and matches its digest."""
        try:
            self.read_blob(ref)
        except DamagedRegistryError:
            return False
        return True

    def write_blob(self, data: bytes) -> BlobRef:
        """Store `data` as a blob, and return its reference."""
        ref = BlobRef.from_content(data)
        self.write_file(get_blob_name(ref), data)
        return ref

    def make_io_error(self, verb: str, error: OSError) -> RegistryError:
        """Return the RegistryError for `error`, raised by the operation `verb`, such as "read" or "write to"."""
        return RegistryError(f"Cannot {verb} {self.name}: {error.strerror or error}.")

    def check_no_foreign_files(self) -> None:
        """Raise RegistryError if the store has no head and contains files that are not part of a registry.

        Blobs without a head are accepted, because an interrupted first write leaves them.
        """
        names = self.list_files()
        foreign_names = [name for name in names if not is_blob_name(name) and not is_temporary_name(name)]
        foreign_names = [
            name for name in foreign_names if name not in (WRITER_LOCK_FILE, EXTERNAL_MANIFEST_MARKER, *GIT_FILES)
        ]
        if foreign_names and HEAD_FILE not in names:
            raise RegistryError(
                f"{self.name} is not a registry, and contains unrelated files such as "
                f"{escape_control_characters(min(foreign_names))}. Specify a new or empty location."
            )
