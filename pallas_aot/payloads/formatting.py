"""String formatting for messages, and escaping of user-supplied text for terminals, lockfiles and YAML."""

from __future__ import annotations

import re
from collections.abc import Iterable


def escape_control_characters(text: str) -> str:
    """Return `text` with each non-printable character, including line breaks, as a backslash escape."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def quote_yaml_string(text: str) -> str:
    """Return `text` as a single-line, double-quoted YAML scalar."""
    return '"' + escape_control_characters(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def quote_name(name: str) -> str:
    """Return `name` unchanged if it consists of identifier characters and hyphens, and double-quoted otherwise."""
    return name if re.fullmatch(r"[^\W\d][\w-]*", name) else quote_yaml_string(name)


def pluralize(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "1,024 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_with_and(items: Iterable[str]) -> str:
    """Join `items` as "a, b and c". Return "none" if there are no items."""
    *rest, last = list(items) or ["none"]
    return f"{', '.join(rest)} and {last}" if rest else last


def find_closest_match(name: str, candidates: Iterable[str]) -> str | None:
    """Return the candidate that is most similar to `name`, or None if no candidate is similar."""
    import difflib

    return next(iter(difflib.get_close_matches(name, list(candidates), n=1)), None)


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or lists all candidates if none is close."""
    candidates = list(candidates)
    if match := find_closest_match(name, candidates):
        return f"Did you mean {quote_name(match)}?"
    return f"Known: {join_with_and(map(quote_name, candidates))}."


def format_byte_size(size: int) -> str:
    """Format a byte count in B, KiB or MiB."""
    for unit, scale in ("MiB", 2**20), ("KiB", 2**10):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} B"
