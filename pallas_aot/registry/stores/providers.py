"""Provider-specific fsspec settings for HTTP, S3 and GCS: timeouts, proxies, caching and conditional writes."""

import json
import os
import posixpath
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import fsspec
import fsspec.asyn
from fsspec import AbstractFileSystem

from pallas_aot.payloads.blobs import MAX_BLOB_SIZE

StorageOptions = Mapping[str, Any]  # fsspec's storage options, which differ for each file system.
# The maximum wait for data from a server. A client with built-in retries gets a fraction for each attempt.
READ_TIMEOUT_SECONDS = 60.0
MAX_CONCURRENT_DOWNLOADS = 64
MISSING_VERSION = ""  # The version of a file that does not exist.
_NO_CACHE = "no-cache"
_READ_CHUNK_SIZE = 2**24
_S3_MAX_ATTEMPTS = 3
_S3_CONFLICT_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
# This chunk size prevents a multipart upload, so the write's precondition is on the request that commits the file.
_SINGLE_REQUEST_CHUNK_SIZE = MAX_BLOB_SIZE + 1


class StorageProvider:
    """The default provider, which works with any fsspec file system but cannot replace a file conditionally."""

    package_extra: str | None = None  # The pallas-aot extra that installs the client library.
    has_buckets = False
    version_key: str | None = None  # The key in fsspec's `info` whose value changes with each write.

    def open_filesystem(self, scheme: str, url: str, options: StorageOptions) -> tuple[AbstractFileSystem, str]:
        """Return the file system for `url`, and the URL's path in that file system."""
        return fsspec.core.url_to_fs(url, **options)

    def get_path(self, filesystem: AbstractFileSystem, url: str) -> str:
        """Return the path of `url` in an already open `filesystem`."""
        return filesystem._strip_protocol(url)

    def download_file(self, filesystem: AbstractFileSystem, path: str, limit: int, *, mutable: bool) -> bytes:
        """Return at most `limit` bytes from the start of `path`. A `mutable` file must bypass HTTP caches."""
        data = bytearray()
        with filesystem.open(path, "rb") as file:
            while len(data) < limit and (chunk := file.read(min(limit - len(data), _READ_CHUNK_SIZE))):
                data += chunk
        return bytes(data)

    def upload_file(
        self, filesystem: AbstractFileSystem, path: str, data: bytes, mutable: bool, if_version: str | None
    ) -> None:
        """Write `data` to `path`. Raise FileExistsError if `if_version` is set and is not the file's version."""
        if not filesystem.async_impl:  # Object stores are asynchronous and have no directories to create.
            filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        filesystem.pipe_file(path, data, **({} if if_version is None else {"mode": "create"}))


class HttpProvider(StorageProvider):
    """The read-only provider for HTTP and HTTPS."""

    def open_filesystem(self, scheme: str, url: str, options: StorageOptions) -> tuple[AbstractFileSystem, str]:
        """Open an HTTP file system that has timeouts and uses the environment's proxy settings."""
        default_kwargs = {"timeout": _make_client_timeout(READ_TIMEOUT_SECONDS), "trust_env": True}
        client_kwargs = default_kwargs | options.get("client_kwargs", {})
        # `url_to_fs` would parse the `::` in a password or an IPv6 address as a chain of file systems.
        return fsspec.filesystem(scheme, **{**options, "client_kwargs": client_kwargs}), url

    def download_file(self, filesystem: AbstractFileSystem, path: str, limit: int, *, mutable: bool) -> bytes:
        """Download `path` with one call into fsspec's event loop.

        fsspec's file objects need four such calls, and report every failure as FileNotFoundError.
        """
        headers = dict(filesystem.kwargs.get("headers") or {}) | ({"Cache-Control": _NO_CACHE} if mutable else {})
        options = filesystem.kwargs | {"raise_for_status": True, "headers": headers}

        async def fetch_content() -> bytes:
            data = bytearray()
            session = await filesystem.set_session()
            async with session.get(filesystem.encode_url(path), **options) as response:
                while len(data) < limit and (
                    chunk := await response.content.read(min(limit - len(data), _READ_CHUNK_SIZE))
                ):
                    data += chunk
            return bytes(data)

        return fsspec.asyn.sync(filesystem.loop, fetch_content)


class S3Provider(StorageProvider):
    """The provider for S3, which uses ETags for conditional writes."""

    package_extra = "s3"
    has_buckets = True
    version_key = "ETag"

    def open_filesystem(self, scheme: str, url: str, options: StorageOptions) -> tuple[AbstractFileSystem, str]:
        """Open an S3 file system whose attempts together stay within READ_TIMEOUT_SECONDS."""
        attempt_timeout = READ_TIMEOUT_SECONDS / _S3_MAX_ATTEMPTS
        config = {
            "connect_timeout": attempt_timeout,
            "read_timeout": attempt_timeout,
            "retries": {"total_max_attempts": _S3_MAX_ATTEMPTS},
            "max_pool_connections": MAX_CONCURRENT_DOWNLOADS,
        }
        filesystem, path = super().open_filesystem(
            scheme, url, {**options, "config_kwargs": config | options.get("config_kwargs", {})}
        )
        filesystem.retries = 1  # By default, s3fs repeats botocore's entire retry sequence five times.
        return filesystem, path

    def upload_file(
        self, filesystem: AbstractFileSystem, path: str, data: bytes, mutable: bool, if_version: str | None
    ) -> None:
        """Write `data` in one request, with `if_version` as an If-Match or If-None-Match precondition."""
        headers = {"CacheControl": _NO_CACHE} if mutable else {}
        if if_version is not None:
            headers |= {"IfNoneMatch": "*"} if if_version == MISSING_VERSION else {"IfMatch": if_version}
        try:
            filesystem.pipe_file(path, data, chunksize=_SINGLE_REQUEST_CHUNK_SIZE, **headers)
        except OSError as error:
            response = getattr(error.__cause__, "response", None) or {}
            if response.get("Error", {}).get("Code") in _S3_CONFLICT_CODES:
                raise FileExistsError from None
            raise


class GcsProvider(StorageProvider):
    """The provider for Google Cloud Storage, which uses object generations for conditional writes."""

    package_extra = "gcs"
    has_buckets = True
    version_key = "generation"

    def open_filesystem(self, scheme: str, url: str, options: StorageOptions) -> tuple[AbstractFileSystem, str]:
        """Open a GCS file system that has timeouts and uses the environment's proxy settings."""
        # gcsfs always makes six attempts, with over 30 seconds of backoff in total, so each timeout is short.
        timeout_options = {"requests_timeout": _make_client_timeout(READ_TIMEOUT_SECONDS / 8)}
        session_kwargs = {"trust_env": True} | options.get("session_kwargs", {})
        return super().open_filesystem(scheme, url, {**timeout_options, **options, "session_kwargs": session_kwargs})

    def upload_file(
        self, filesystem: AbstractFileSystem, path: str, data: bytes, mutable: bool, if_version: str | None
    ) -> None:
        """Write `data` to `path`, with `if_version` as an ifGenerationMatch precondition."""
        if if_version is None:
            filesystem.pipe_file(path, data, fixed_key_metadata={"cache_control": _NO_CACHE} if mutable else None)
            return
        # Only the latest gcsfs forwards a generation precondition, so call the JSON API's multipart upload directly.
        bucket, _, name = path.partition("/")
        boundary = os.urandom(16).hex()
        preamble = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n"
            f"{json.dumps({'name': name, 'cacheControl': _NO_CACHE})}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        )
        filesystem.call(
            "POST",
            f"{filesystem.base.removesuffix('storage/v1/')}upload/storage/v1/b/{quote(bucket)}/o",
            uploadType="multipart",
            ifGenerationMatch="0" if if_version == MISSING_VERSION else if_version,
            headers={"Content-Type": f"multipart/related; boundary={boundary}"},
            data=preamble.encode() + data + f"\r\n--{boundary}--".encode(),
        )


def get_provider(scheme: str) -> StorageProvider:
    """Return the provider for the URL scheme `scheme`, or the default provider."""
    return {
        "http": HttpProvider,
        "https": HttpProvider,
        "s3": S3Provider,
        "s3a": S3Provider,
        "gs": GcsProvider,
        "gcs": GcsProvider,
    }.get(scheme, StorageProvider)()


def _make_client_timeout(seconds: float) -> object:
    """Return connect and read timeouts with no total limit, so that a slow download can finish.

    The connect timeout also covers DNS, TLS and a proxy's tunnel.
    """
    from aiohttp import ClientTimeout

    return ClientTimeout(total=None, connect=seconds, sock_read=seconds)
