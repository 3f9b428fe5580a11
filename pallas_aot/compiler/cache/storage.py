"""Checksummed records in the cache. Each file starts with its digest, so a corrupt record is a cache miss."""

import contextlib
import functools
from typing import TypeVar

from pallas_aot.compiler.cache.dependencies import PACKAGE_DIRECTORY, compute_fingerprint
from pallas_aot.ipc.dependency import Dependency
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.serialization import decode_json, encode_json
from pallas_aot.registry.stores import CacheStore

T = TypeVar("T")
_MAX_RECORD_BYTES = 2**28
_CHECKSUM_LENGTH = 64  # The length of a SHA-256 digest in hexadecimal.


def compute_cache_key(directory: str, *identity: object) -> str:
    """Return a store path that is a hash of `identity` (records or JSON values) and of pallas-aot's source code."""
    return f"{directory}/{compute_digest(hash_package_sources(), *identity)}"


def compute_digest(*values: object) -> str:
    """Return a hash of `values`, which are records or JSON values."""
    return BlobRef.from_content(encode_json(values)).digest


@functools.cache
def hash_package_sources() -> str:
    """Return a hash of pallas-aot's source files, which does not depend on where they are installed."""
    paths = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    return compute_digest(*(compute_fingerprint(Dependency("read", str(path))) for path in paths))


def save_checksummed(store: CacheStore, name: str, record: tuple[object, ...]) -> None:
    """Write `record` to the file `name`, preceded by its digest. Write errors are ignored."""
    data = encode_json(record)
    with contextlib.suppress(RegistryError):  # A failed write only causes a later cache miss.
        store.write_file(name, BlobRef.from_content(data).digest.encode() + b"\n" + data)


def load_checksummed(store: CacheStore, name: str, record_type: type[T]) -> T | None:
    """Return the record in the file `name`, or None if the file is missing, corrupt or in another format."""
    try:
        digest, _, data = store.read_file(name, _MAX_RECORD_BYTES).partition(b"\n")
    except OSError:
        return None
    if BlobRef.from_content(data).digest.encode() != digest:
        return None
    try:
        return decode_json(record_type, data)
    except (ValueError, LookupError, TypeError, AttributeError):  # Another version of pallas-aot wrote the record.
        return None


def read_checksum(store: CacheStore, name: str) -> bytes:
    """Return the digest at the start of the file `name`, or empty bytes if the file cannot be read."""
    with contextlib.suppress(OSError):
        return store.read_file(name, _CHECKSUM_LENGTH)
    return b""
