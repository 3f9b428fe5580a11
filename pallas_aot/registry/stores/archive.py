"""Registries in zip files."""

import contextlib
import io
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from pallas_aot.payloads.blobs import MAX_BLOB_SIZE
from pallas_aot.payloads.errors import DamagedRegistryError, RegistryError, UsageError
from pallas_aot.payloads.formatting import escape_control_characters, format_byte_size
from pallas_aot.registry.filesystem import lock_file_for_writing
from pallas_aot.registry.layout import HEAD_FILE
from pallas_aot.registry.stores.base import Store
from pallas_aot.registry.stores.directory import DirectoryStore

# The exceptions that zipfile raises for corrupt headers.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)
_SIZE_LIMIT_HINT = f"the limit of {format_byte_size(MAX_BLOB_SIZE)}. Use a directory instead of a zip file."


class ZipStore(Store):
    """A registry in a zip file, which is itself a file in the store `parent`. Writing replaces the entire zip file."""

    def __init__(self, parent: Store, file: str, name: str, prefix: str | None = None) -> None:
        """Create a store for the zip `file`. `prefix` is the registry's directory in it, or None to detect that."""
        self.name = name
        self._parent = parent
        self._file_name = file
        self._prefix = prefix
        self._archives_by_pid: dict[int, tuple[zipfile.ZipFile, str]] = {}
        self._lock = threading.Lock()
        self._pending_writes: dict[str, bytes] = {}

    def __reduce__(self) -> tuple[type["ZipStore"], tuple[Store, str, str, str | None]]:
        return ZipStore, (self._parent, self._file_name, self.name, self._prefix)

    def _get_archive(self) -> tuple[zipfile.ZipFile, str]:
        """Return the archive and the registry's prefix. Each process opens its own, so forks share no file offset."""
        if os.getpid() not in self._archives_by_pid:
            if isinstance(self._parent, DirectoryStore):
                archive = zipfile.ZipFile(self._parent.path / self._file_name)
            else:
                data = self._parent.read_file(self._file_name, MAX_BLOB_SIZE + 1)
                if len(data) > MAX_BLOB_SIZE:
                    raise RegistryError(f"{self.name} is larger than {_SIZE_LIMIT_HINT}")
                archive = zipfile.ZipFile(io.BytesIO(data))
            prefix = self._prefix
            if prefix is None:  # `zip -r payloads.zip payloads` puts the registry in a subdirectory.
                heads = [name for name in archive.namelist() if name.rpartition("/")[2] == HEAD_FILE]
                prefix = heads[0].removesuffix(HEAD_FILE) if len(heads) == 1 else ""
            self._archives_by_pid[os.getpid()] = archive, prefix
        return self._archives_by_pid[os.getpid()]

    @contextlib.contextmanager
    def _lock_archive(self) -> Iterator[tuple[zipfile.ZipFile, str]]:
        """Yield the archive and prefix under the thread lock. A zipfile error becomes a DamagedRegistryError."""
        try:
            with self._lock:
                yield self._get_archive()
        except _CORRUPTION_ERRORS as error:
            raise DamagedRegistryError(
                f"{self.name} is a corrupt zip file: {error}. Restore it, or delete it and copy again."
            ) from None

    def read_file(self, name: str, limit: int) -> bytes:
        """Return at most `limit` decompressed bytes of the member `name`."""
        with self._lock_archive() as (archive, prefix):
            try:
                member = archive.getinfo(prefix + name)
            except KeyError:
                raise FileNotFoundError(name) from None
            # zipfile limits the decompressed size of a read only for these two compression methods.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"the member {name} has a compression method other than stored or deflated")
            with archive.open(member) as file:
                return file.read(limit)

    def list_files(self) -> list[str]:
        """Return the names of the file members without the prefix, or an empty list if the zip does not exist."""
        try:
            with self._lock_archive() as (archive, prefix):
                files = [name for name in archive.namelist() if not name.endswith("/")]
        except FileNotFoundError:
            return []
        return [name.removeprefix(prefix) for name in files]

    def describe_missing_location(self) -> str | None:
        """Return a clause that says the zip file or its parent is missing, or None if the zip file exists."""
        try:
            with self._lock_archive():
                return None
        except FileNotFoundError:
            return self._parent.describe_missing_location() or "the zip file does not exist"

    def write_file(self, name: str, data: bytes, *, if_version: str | None = None) -> None:
        """Buffer the member `name` until `open_for_writing` exits."""
        assert if_version is None, "The members of a zip file have no versions."
        self._pending_writes[name] = data

    @contextlib.contextmanager
    def open_for_writing(self) -> Iterator[None]:
        """Rewrite the zip file on exit, under a file lock if it is local and with a conditional write otherwise."""
        zip_version = None
        with contextlib.ExitStack() as stack:
            if isinstance(self._parent, DirectoryStore):
                self._parent.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_file_for_writing(self._parent.path / self._file_name))
            else:
                zip_version = self._parent.get_version(self._file_name)
            self._archives_by_pid.clear()
            yield
            if self._pending_writes:
                self._commit_writes(zip_version)

    def _commit_writes(self, if_version: str | None) -> None:
        """Replace the zip file with one that contains its existing members and the buffered writes."""
        members: dict[str, bytes] = {}
        old_members: dict[str, zipfile.ZipInfo] = {}
        prefix = ""
        comment = b""
        with contextlib.suppress(FileNotFoundError), self._lock_archive() as opened:
            archive, prefix = opened
            if sum(member.file_size for member in archive.infolist()) > MAX_BLOB_SIZE:
                raise RegistryError(f"The uncompressed content of {self.name} is larger than {_SIZE_LIMIT_HINT}")
            old_members = {member.filename: member for member in archive.infolist()}
            comment = archive.comment
            unchanged_names = old_members.keys() - {prefix + name for name in self._pending_writes}
            members = {name: archive.read(name) for name in unchanged_names}
        members |= {prefix + name: data for name, data in self._pending_writes.items()}
        buffer = io.BytesIO()
        # For reproducibility, members are uncompressed, since deflate's output differs between zlib builds. ZipInfo's
        # default date is a constant.
        with zipfile.ZipFile(buffer, "w") as output:
            output.comment = comment
            for name in sorted(members):
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o100644 << 16
                if name in old_members:  # A user's zip file can contain directories, executables and symbolic links.
                    member.create_system = old_members[name].create_system
                    member.external_attr = old_members[name].external_attr
                    member.date_time = old_members[name].date_time
                output.writestr(member, members[name])
        # Do not write a remote zip file over MAX_BLOB_SIZE, which `_get_archive` would refuse to read.
        if buffer.tell() > MAX_BLOB_SIZE and not isinstance(self._parent, DirectoryStore):
            raise RegistryError(f"{self.name} would be larger than {_SIZE_LIMIT_HINT}")
        self._parent.write_file(self._file_name, buffer.getvalue(), if_version=if_version)
        self._pending_writes.clear()
        self._archives_by_pid.clear()


def open_archive(location: object) -> Store:
    """Return the store for a zip file on disk, or for a directory or zip file in a package imported from a zip."""
    if isinstance(location, Path):
        return ZipStore(DirectoryStore(location.parent), location.name, escape_control_characters(str(location)))
    if not isinstance(location, zipfile.Path) or location.root.filename is None:
        raise UsageError(
            f"Invalid registry of type {type(location).__name__}. Expected a path, a URL or a package resource."
        )
    outer_path = Path(location.root.filename)
    name = escape_control_characters(str(location))
    if location.is_dir():
        return ZipStore(DirectoryStore(outer_path.parent), outer_path.name, name, location.at)
    return ZipStore(ZipStore(DirectoryStore(outer_path.parent), outer_path.name, name, ""), location.at, name)
