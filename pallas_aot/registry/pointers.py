"""The text format of the two files that point to a revision: a registry's head (`CURRENT`) and a lockfile."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from pallas_aot.payloads import VERSION
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import DamagedRegistryError, FormatError, LockError, RegistryError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.registry.layout import HEAD_FILE
from pallas_aot.registry.stores import Location, Store

_FIRST_RELEASE_BY_FORMAT = {1: "0.1.0", 2: "0.2.0"}  # The first pallas-aot release that reads each format.
LATEST_FORMAT = max(_FIRST_RELEASE_BY_FORMAT)
_MAX_HEAD_SIZE = 2**20
_MAX_LOCKFILE_SIZE = 2**28


class RevisionPointer(NamedTuple):
    """The content of a head or a lockfile.

    Attributes:
        revision: The reference to the revision's root blob.
        body: The head's list of targets, or the lockfile's listing.
        format: The revision's format version.
    """

    revision: BlobRef
    body: str
    format: int = 1

    def to_bytes(self) -> bytes:
        """Serialize the pointer, ending with a checksum line."""
        format_line = f"pallas-aot format {self.format} needs {_FIRST_RELEASE_BY_FORMAT[self.format]}"
        data = f"{format_line}\nrevision {self.revision}\n{self.body}".encode()
        return data + b"checksum " + hashlib.sha256(data).hexdigest().encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> "RevisionPointer":
        """Parse the file called `name`, ignoring the BOM, CRLFs and final newlines that git or an editor may add.

        Raises:
            FormatError: The format requires a newer pallas-aot.
            ValueError: The file is corrupt.
        """
        data = data.removeprefix(b"\xef\xbb\xbf")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        content, _, checksum = data.rstrip(b"\n").rpartition(b"checksum ")
        match data[:100].partition(b"\n")[0].decode(errors="replace").split(" "):
            case ["pallas-aot", "format", format_version, "needs", release] if int(format_version) > LATEST_FORMAT:
                raise FormatError(
                    f"{name} has format {format_version}, and pallas-aot {VERSION} reads up to {LATEST_FORMAT}. "
                    f"Install pallas-aot {escape_control_characters(release)} or later."
                )
        if hashlib.sha256(content).hexdigest().encode() != checksum:
            raise ValueError(
                "the file has merge conflict markers" if b"<<<<<<<" in data else "the checksum does not match"
            )
        format_line, revision, body = content.decode().split("\n", 2)
        format_version = format_line.removeprefix("pallas-aot format ").partition(" ")[0]
        return cls(BlobRef.parse(revision.removeprefix("revision ")), body, int(format_version))


def read_head(store: Store) -> RevisionPointer | None:
    """Return the head of `store`, or None if no revision has been published."""
    try:
        return RevisionPointer.from_bytes(store.read_file(HEAD_FILE, _MAX_HEAD_SIZE), store.name)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise store.make_io_error("read", error) from error
    except ValueError as error:
        raise DamagedRegistryError(
            f"{HEAD_FILE} in {store.name} is corrupt: {error}. Run `pallas-aot build` or `copy` to rewrite it."
        ) from None


def require_head(store: Store) -> RevisionPointer:
    """Return the head of `store`, or raise RegistryError if no revision has been published."""
    if head := read_head(store):
        return head
    reason = store.describe_missing_location() or f"it has no {HEAD_FILE} file"
    raise RegistryError(
        f"{store.name} is not a registry: {reason}. Create one with `pallas-aot build` or `pallas-aot copy`."
    )


def read_lockfile(path: Location) -> RevisionPointer:
    """Read the lockfile at `path`. Raise LockError if it is a URL, unreadable or corrupt."""
    from pallas_aot.registry.redaction import is_url_like, redact_location

    name = escape_control_characters(redact_location(str(path)))
    if is_url_like(str(path)):
        raise LockError(f"Cannot read the lockfile {name}: expected a local file, got a URL. Download it first.")
    try:
        with (Path(path).expanduser() if isinstance(path, str | os.PathLike) else path).open("rb") as file:
            return RevisionPointer.from_bytes(file.read(_MAX_LOCKFILE_SIZE), name)
    except OSError as error:
        reason = error.strerror or "No such file"
        raise LockError(f"Cannot read the lockfile {name}: {reason}. Run `pallas-aot build` to create it.") from None
    except ValueError as error:
        raise LockError(
            f"{name} is corrupt or not a lockfile: {error}. Run `pallas-aot build` to rewrite it."
        ) from None
