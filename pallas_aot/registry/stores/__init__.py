"""Storage backends for a registry: a directory, a zip file or a URL, behind the `Store` interface."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, Protocol, TypeAlias

from pallas_aot.payloads.errors import RegistryError
from pallas_aot.payloads.formatting import escape_control_characters
from pallas_aot.registry.stores.base import Store
from pallas_aot.registry.stores.directory import CacheStore, DirectoryStore

__all__ = ["CacheStore", "DirectoryStore", "Location", "Store", "is_url", "open_store"]


if TYPE_CHECKING:

    class Resource(Protocol):
        """A package resource: the result of `importlib.resources.files`, or a file or directory under it."""

        def open(self, mode: Literal["rb"], /) -> IO[bytes]:
            """Open the resource for binary reading."""


Location: TypeAlias = "str | os.PathLike[str] | Resource"


def is_url(location: Location) -> bool:
    """Return whether `location` is a string that contains `://`."""
    return isinstance(location, str) and "://" in location


def open_store(location: Location, options: Mapping[str, object] | None = None, *, cached: bool = False) -> Store:
    """Return the store for a directory, zip file, URL or package resource.

    `options` are passed to fsspec. With `cached`, blobs that are read from a URL are cached on disk. The zip and URL
    backends are imported lazily, because they import zipfile and fsspec.
    """
    if isinstance(location, str) and is_url(location):
        from pallas_aot.registry.stores.url import CachedStore, open_url

        store_or_path = open_url(location, options or {})
        if not isinstance(store_or_path, Path):
            return CachedStore(store_or_path) if cached else store_or_path
        location = store_or_path
    if isinstance(location, str | os.PathLike):
        if ":/" in os.fspath(location):
            _reject_malformed_url(os.fspath(location))
        location = Path(location).expanduser()
        if location.suffix.lower() != ".zip" or location.is_dir():
            return DirectoryStore(location)
    from pallas_aot.registry.stores.archive import open_archive

    return open_archive(location)


def _reject_malformed_url(path: str) -> None:
    from pallas_aot.registry.redaction import is_url_like, redact_location

    if is_url_like(path):
        raise RegistryError(
            f"{escape_control_characters(redact_location(path))} looks like a URL with `:/` instead of `://`. "
            "Pass a URL as a string with `://`, because `Path` collapses the two slashes."
        )
