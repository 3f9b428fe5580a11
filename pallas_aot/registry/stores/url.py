"""Stores for registries at fsspec URLs, and the disk cache for their blobs."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

import fsspec
from fsspec import AbstractFileSystem

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.errors import MissingDependencyError, RegistryError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.registry.layout import get_blob_name, is_blob_name
from pallas_aot.registry.redaction import (
    REDACTED,
    format_redacted_error,
    get_http_status,
    iter_causes,
    redact_location,
    redact_storage_options,
)
from pallas_aot.registry.stores.archive import ZipStore
from pallas_aot.registry.stores.base import Store
from pallas_aot.registry.stores.directory import CacheStore
from pallas_aot.registry.stores.providers import (
    MAX_CONCURRENT_DOWNLOADS,
    MISSING_VERSION,
    HttpProvider,
    StorageOptions,
    get_provider,
)

T = TypeVar("T")
_RETRY_DELAYS = (0.1, 0.5)
# The result of `get_version` for an existing file if the storage provider has no ETags or generations.
_UNKNOWN_VERSION = "unknown"
_FSSPEC_CACHE_PREFIX_PATTERN = r"^(?:(?:simplecache|filecache|blockcache|cached)(?:://)?::)+"
_ENCODING_HINT = "Percent-encode each `/`, `?`, `#` and `@` in the URL's password, and each `@` after its host"


class UrlStore(Store):
    """The files under a URL. The empty file name refers to the file at the URL itself."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self._url = url
        self._options = options
        self._scheme = url.partition("://")[0]
        self._provider = get_provider(self._scheme)
        # All threads of a process share one asynchronous file system.
        self._filesystems_by_pid: dict[int, AbstractFileSystem] = {}
        self.name = escape_control_characters(redact_location(url))

    def __reduce__(self) -> tuple[type["UrlStore"], tuple[str, StorageOptions]]:
        """Pickle the store without credentials, because a pickled kernel can be saved in a checkpoint."""
        return UrlStore, (redact_location(self._url), redact_storage_options(self._options))

    def _resolve_path(self, name: str) -> tuple[AbstractFileSystem, str]:
        """Return the file system, and the path of the file `name` in it."""
        address, separator, query = self._url.partition("#")[0].partition("?")
        url = (f"{address.rstrip('/')}/{name}" if name else address) + separator + query
        if cached_filesystem := self._filesystems_by_pid.get(os.getpid()):
            return cached_filesystem, self._provider.get_path(cached_filesystem, url)
        # Merge fsspec's configuration first, or the provider's defaults would override it.
        options = fsspec.config.apply_config(fsspec.get_filesystem_class(self._scheme), self._options)
        filesystem, path = self._provider.open_filesystem(self._scheme, url, options)
        if filesystem.async_impl:
            self._filesystems_by_pid[os.getpid()] = filesystem
        return filesystem, path

    def get_max_concurrent_reads(self) -> int:
        """Return the number of threads that may read concurrently."""
        # Ignore a failure to open the file system here, since the first read raises it again.
        with contextlib.suppress(OSError):
            return self._run_with_retries(
                "", lambda filesystem, path: MAX_CONCURRENT_DOWNLOADS if filesystem.async_impl else 1
            )
        return 1

    def _run_with_retries(self, name: str, action: Callable[[AbstractFileSystem, str], T]) -> T:
        """Return `action(filesystem, path)` for the file `name`, retrying after a connection error."""
        if self._url.endswith(f"://{REDACTED}"):
            raise OSError(f"the pickle omits the URL, because the end of its password is ambiguous. {_ENCODING_HINT}")
        delays = list(_RETRY_DELAYS)
        while True:
            try:
                filesystem, path = self._resolve_path(name)
                # Discard fsspec's cached metadata, since the registry's `CURRENT` file may have changed.
                filesystem.invalidate_cache()
                return action(filesystem, path)
            except Exception as error:  # fsspec's backends share no base exception class.
                failure = self._translate_error(error, name)
            # Raise outside the `except` block, so that the client's exception, which may contain credentials, does not
            # become the `__context__`.
            if not delays or not isinstance(failure, ConnectionError):
                raise failure
            time.sleep(delays.pop(0))

    def _translate_error(self, error: Exception, name: str) -> Exception:
        """Convert a client's exception to one without credentials. Only a ConnectionError is retried."""
        if isinstance(error, ImportError):
            extra = self._provider.package_extra
            hint = f"pip install 'pallas-aot[{extra}]'" if extra else str(error)
            return MissingDependencyError(f"{self.name} needs another package: {hint}")
        if isinstance(error, FileNotFoundError) or get_http_status(error) == 404:
            return FileNotFoundError(name)
        if isinstance(error, FileExistsError):
            return FileExistsError("a concurrent writer changed the file, so nothing was replaced. Copy again")
        # The client libraries share no exception class for a timeout.
        class_names = [type(cause).__name__ for cause in iter_causes(error)]
        if any("Timeout" in class_name or class_name == "DeadlineExceeded" for class_name in class_names):
            return TimeoutError("the request timed out")
        if class_names[0] == "RetryError" and isinstance(error.__cause__, Exception):
            # gcsfs has already retried its gRPC request for a minute, so this is not a ConnectionError.
            return OSError(format_redacted_error(error.__cause__))
        reason = format_redacted_error(error)
        if self.name.endswith(REDACTED):
            reason += f". {_ENCODING_HINT}"
        if isinstance(error, PermissionError | TypeError | ValueError):
            return OSError(reason)
        return ConnectionError(reason)

    def read_file(self, name: str, limit: int) -> bytes:
        """Download at most `limit` bytes from the start of the file `name`."""
        mutable = not is_blob_name(name)
        return self._run_with_retries(
            name, lambda filesystem, path: self._provider.download_file(filesystem, path, limit, mutable=mutable)
        )

    def write_file(self, name: str, data: bytes, *, if_version: str | None = None) -> None:
        """Upload the file `name`, but only if it has the version `if_version` when that is set."""
        self._check_writable()
        if if_version not in (None, MISSING_VERSION) and not self.supports_conditional_write():
            raise OSError(
                "the file exists, and this file system has no conditional write to protect a concurrent copy. "
                "Copy to a new zip, or to a URL that does not end in .zip"
            )
        try:
            self._run_with_retries(
                name,
                lambda filesystem, path: self._provider.upload_file(
                    filesystem, path, data, not is_blob_name(name), if_version
                ),
            )
        except FileNotFoundError:
            raise OSError(self.describe_missing_location() or "the parent directory does not exist") from None

    def supports_conditional_write(self) -> bool:
        """Return whether the provider has file versions, as S3 and GCS do."""
        return self._provider.version_key is not None

    def get_version(self, name: str) -> str:
        """Return the ETag or generation of the file `name`, or MISSING_VERSION if the file does not exist."""
        self._check_writable()
        try:
            file_info = self._run_with_retries(name, lambda filesystem, path: filesystem.info(path))
        except FileNotFoundError:
            return MISSING_VERSION
        return str(file_info.get(self._provider.version_key) or _UNKNOWN_VERSION)

    def describe_missing_location(self) -> str | None:
        """Return a clause that names the bucket if it is known not to exist, or None."""
        if self._provider.has_buckets:
            bucket = self.name.split("/")[2]
            try:
                self._run_with_retries("", lambda filesystem, path: filesystem.info(filesystem.split_path(path)[0]))
            except FileNotFoundError:
                return f"the bucket {bucket} does not exist"
            except OSError:  # Permission to access a bucket's objects does not imply permission to query the bucket.
                pass
        return None

    def list_files(self) -> list[str]:
        """Return the relative path of every file under the URL. Raise RegistryError for HTTP."""
        self._check_writable()

        def find_files(filesystem: AbstractFileSystem, path: str) -> list[str]:
            prefix = path.rstrip("/") + "/"
            return [name.removeprefix(prefix) for name in filesystem.find(path) if not name.endswith("/")]

        with contextlib.suppress(FileNotFoundError):
            return self._run_with_retries("", find_files)
        return []

    def _check_writable(self) -> None:
        if isinstance(self._provider, HttpProvider):
            raise RegistryError(f"{self.name} is read-only. Copy to the directory or bucket that the server serves.")


class CachedStore(Store):
    """A read-through disk cache for the blobs of the remote store `origin`.

    `CURRENT` is not cached, so only a load with a lockfile works offline.
    """

    def __init__(self, origin: Store) -> None:
        self.origin = origin
        self.name = origin.name
        self._cache = CacheStore()
        self._uncached_blobs: dict[BlobRef, bytes] = {}  # Prefetched blobs that could not be written to the cache.

    def __reduce__(self) -> tuple[type["CachedStore"], tuple[Store]]:
        return CachedStore, (self.origin,)

    def read_blob(self, ref: BlobRef) -> bytes:
        """Return the blob `ref` from the cache, or else download and cache it."""
        with contextlib.suppress(RegistryError):
            return self._uncached_blobs.pop(ref, None) or self._cache.read_blob(ref)
        data = self.origin.read_blob(ref)
        with contextlib.suppress(RegistryError):  # A load must succeed even if the cache is read-only.
            self._cache.write_blob(data)
        return data

    def prefetch_blobs(self, refs: Iterable[BlobRef]) -> None:
        """Download uncached blobs concurrently. The first failure is raised, and cancels the pending downloads."""
        missing = [ref for ref in dict.fromkeys(refs) if not (self._cache.path / get_blob_name(ref)).is_file()]
        if len(missing) > 1 and isinstance(self.origin, UrlStore):
            with ThreadPoolExecutor(self.origin.get_max_concurrent_reads()) as pool:
                for ref, data in zip(missing, pool.map(self.origin.read_blob, missing)):
                    try:
                        self._cache.write_blob(data)
                    except RegistryError:
                        self._uncached_blobs[ref] = data

    def read_file(self, name: str, limit: int) -> bytes:
        """Read the file `name` from the remote store, bypassing the cache."""
        return self.origin.read_file(name, limit)

    def write_file(self, name: str, data: bytes, *, if_version: str | None = None) -> None:
        """Write the file `name` to the remote store, bypassing the cache."""
        self.origin.write_file(name, data, if_version=if_version)

    def list_files(self) -> list[str]:
        """Return the relative path of every file in the remote store."""
        return self.origin.list_files()

    def describe_missing_location(self) -> str | None:
        """Return a clause that names the remote store's missing bucket or file, or None if none is known."""
        return self.origin.describe_missing_location()


def open_url(url: str, options: StorageOptions) -> Store | Path:
    """Return the store for `url`, or the local path for a `file://` URL."""
    # Remove fsspec's caching layers, which would serve a stale head and write the unredacted URL to disk and to the
    # log. `CachedStore` replaces them.
    url, has_cache_prefix = re.subn(_FSSPEC_CACHE_PREFIX_PATTERN, "", url.strip())
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    name = escape_control_characters(redact_location(url))
    url = f"{scheme}://{rest}"
    target_options = options.get("target_options", {}) if has_cache_prefix else options
    options = {key: value for key, value in target_options.items() if key != scheme} | options.get(scheme, {})
    authority, _, path = re.split("[?#]", rest)[0].partition("/")
    if "::" in scheme or ("::" in rest and not isinstance(get_provider(scheme), HttpProvider)):
        raise RegistryError(
            f"Cannot open {name}: chaining with `::` is not supported. Use the URL of the directory or zip file."
        )
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
        raise RegistryError(f"Cannot open {name}: fsspec does not support this protocol. Check the URL's scheme.")
    if scheme in ("file", "local"):
        if "@" in authority or ":" in authority:
            raise RegistryError(f"Cannot open {name}: a file URL must not have a user or password. Remove them.")
        return Path(unquote(re.split("[?#]", rest)[0]))
    # fsspec would treat a user, password, query or fragment as part of each object's key.
    if get_provider(scheme).has_buckets and redact_location(url) != url:
        raise RegistryError(
            f"Cannot open {name}: a bucket URL must not have a user, password, query or fragment. "
            "Pass credentials in the environment or in `storage_options`."
        )
    store = UrlStore(url, options)
    return ZipStore(store, "", store.name) if path.lower().endswith(".zip") else store
