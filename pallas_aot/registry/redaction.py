"""Credential redaction for URLs, storage options and network errors, in everything that is displayed or stored.

Redaction uses an allowlist and never searches for a secret. Clients re-encode URLs, follow redirects to signed URLs and
read proxies from the environment, so the set of secrets cannot be known.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping

REDACTED = "***"
# The pattern accepts one slash, since `pathlib` collapses `//`, and the `::` with which fsspec chains file systems.
_SCHEME_PATTERN = r"\s*((?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+:/+)"
_HOST_PATTERN = r"arn:.*|(\[[0-9A-Fa-f:.]*\]|[^:\[\]]*)(:[0-9]*)?"
_SAFE_PHRASE_PATTERN = (
    r"^Forbidden|^Bad Request|unexpected keyword argument '\w+'|certificate verify failed: [A-Za-z -]+"
    r"|(?<=^An error occurred \()\w+"  # An S3 error code, such as ExpiredToken.
)


def is_url_like(text: str) -> bool:
    """Return whether `text` is a URL, including one whose `//` has been collapsed by `pathlib`."""
    return ":/" in text and ("://" in text or re.match(_SCHEME_PATTERN, text) is not None)


def redact_location(location: str) -> str:
    """Return a path unchanged, or a URL without its user, password, query and fragment."""
    if not is_url_like(location):
        return location
    match = re.match(_SCHEME_PATTERN + r"([^/?#]*)([^?#]*)", location)
    if match is None:
        return REDACTED
    scheme, authority, path = match.groups()
    host = authority.rpartition("@")[2]
    # If a password has an unescaped `/`, `?` or `#`, the rest of it is parsed as the path, query or fragment.
    is_ambiguous = ":" in authority + path and "@" in location[match.end(2) :]
    return scheme + (REDACTED if is_ambiguous or not re.fullmatch(_HOST_PATTERN, host) else host + path)


def redact_urls(text: str) -> str:
    """Return `text`, another program's output, with each URL reduced to its scheme and host.

    Some package indexes put their token in the path, so only a `file:` URL keeps its path.
    """
    return re.sub(r"[\w+.:-]*\w://\S+", lambda url: _redact_url_path(redact_location(url[0])), text)


def _redact_url_path(url: str) -> str:
    return url if url.startswith("file:") else re.sub(r"(://[^/]*/).+", rf"\g<1>{REDACTED}", url)


def redact_storage_options(options: Mapping[str, object]) -> dict[str, object]:
    """Return only the options that locate a bucket, `anon` and `endpoint_url`, without any credentials."""
    redacted: dict[str, object] = {"anon": bool(options["anon"])} if "anon" in options else {}
    if isinstance(endpoint := options.get("endpoint_url"), str):
        redacted["endpoint_url"] = redact_location(endpoint) if is_url_like(endpoint) else REDACTED
    return redacted


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and each exception in its `__cause__` chain."""
    while error is not None:
        yield error
        error = error.__cause__


def get_http_status(error: Exception) -> int | None:
    """Return the HTTP status of an aiohttp or gcsfs exception, or None if it has none."""
    status = getattr(error, "status" if hasattr(error, "status") else "code", None)
    return status if isinstance(status, int) else None


def format_redacted_error(error: Exception) -> str:
    """Describe a client's exception by its HTTP status, or by its class and an allowlisted detail.

    The exception's own message is not used, because it can contain any credential.
    """
    if status := get_http_status(error):
        return f"HTTP status {status}"
    details = [phrase for cause in iter_causes(error) for phrase in re.findall(_SAFE_PHRASE_PATTERN, str(cause))]
    for cause in iter_causes(error):
        if type(cause).__module__ == "builtins" and isinstance(cause, OSError) and cause.errno:
            details.append(os.strerror(cause.errno))
    return ": ".join([type(error).__name__, *details[:1]])
