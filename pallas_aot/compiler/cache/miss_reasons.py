"""Explains why a signature is not in the build cache, for `build --verbose`."""

from collections.abc import Collection
from typing import NamedTuple

from pallas_aot.compiler.cache.dependencies import DependencySet, FingerprintFunction
from pallas_aot.compiler.diagnostics import format_paths

NEVER_BUILT = "the signature was never built from the current sources"
FRESH_BUILD = "a fresh build ignores the cache"
CORRUPT_BLOB = "a cached blob is missing or corrupt"
_MAX_LISTED_PATHS = 3


class CacheIdentity(NamedTuple):
    """The inputs that select a kernel's cache file. The latest one is saved, to tell which input has changed since.

    Attributes:
        cache_key: The name of the cache file, which is a hash of the other fields' inputs and of the builder.
        package_digest: A hash of pallas-aot's source code.
        settings_digest: A hash of the kernel's settings, and of the manifest's settings that all kernels share.
    """

    cache_key: str
    package_digest: str
    settings_digest: str


def explain_missing_file(previous: CacheIdentity | None, current: CacheIdentity) -> str:
    """Return why a kernel has no readable cache file. `previous` is None if the kernel was never saved."""
    if previous is None:
        return NEVER_BUILT
    if previous.cache_key == current.cache_key:
        return "the kernel's cache file is missing or corrupt"
    reasons = []
    if previous.package_digest != current.package_digest:
        reasons.append("pallas-aot changed")
    if previous.settings_digest != current.settings_digest:
        reasons.append("the kernel's settings changed")
    return ", and ".join(reasons) or "the builder or its import path changed"


def explain_outdated_file(dependencies: DependencySet, fingerprint_function: FingerprintFunction) -> str:
    """Return which of the `dependencies` of a kernel's cache file have changed or are untracked."""
    reasons = []
    changed_paths = {dependency.path for dependency in dependencies.find_outdated_dependencies(fingerprint_function)}
    if changed_paths:
        reasons.append(f"{_summarize_paths(changed_paths)} changed")
    if untracked_paths := set(dependencies.get_untracked_paths()):
        reasons.append(f"the kernel has an untracked dependency: {_summarize_paths(untracked_paths)}")
    return ", and ".join(reasons)


def _summarize_paths(paths: Collection[str]) -> str:
    summary = format_paths(sorted(paths)[:_MAX_LISTED_PATHS])
    if len(paths) > _MAX_LISTED_PATHS:
        return f"{summary} (and {len(paths) - _MAX_LISTED_PATHS} more)"
    return summary
