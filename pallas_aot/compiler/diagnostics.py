"""Source locations for error messages: finding the user's frame in a stack, and formatting paths."""

import linecache
import os
import re
from collections.abc import Iterable

from pallas_aot.payloads.formatting import escape_control_characters, join_with_and

SourceLocation = tuple[str, int]  # A file path and a line number.
_MAX_LISTED_PATHS = 3
_STDLIB_DIRECTORY = os.path.dirname(linecache.__file__) + os.sep
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# Errors never point at frames in these packages. A worker also runs `stock`, but its files are kernel source code.
_INTERNAL_DIRECTORIES = tuple(
    os.path.join(_PACKAGE_DIRECTORY, name, "") for name in ("compiler", "ipc", "numerics", "payloads", "registry")
)


def is_installed(path: str) -> bool:
    """Return whether `path` is in a site-packages or dist-packages directory."""
    return "/site-packages/" in path or "/dist-packages/" in path


def is_stdlib(path: str) -> bool:
    """Return whether `path` is a file of Python's standard library."""
    return path.startswith(_STDLIB_DIRECTORY) and not is_installed(path)


def find_user_frame(frames: Iterable[SourceLocation]) -> SourceLocation | None:
    """Return the first frame in the user's files, or else the first in an installed library's kernel."""
    candidates = [
        (path, line)
        for path, line in frames
        if not path.startswith((*_INTERNAL_DIRECTORIES, "<"))
        and not re.search(r"/jax/_src/|/jaxlib/|/numpy/|/lib/python3[\d.]*/(?!site-packages|dist-packages)", path)
    ]
    user_frames = [(path, line) for path, line in candidates if not is_installed(path)]
    return next(iter(user_frames or candidates), None)


def format_frame(frame: SourceLocation | None) -> list[str]:
    """Return the line `at file:line` and the source line if it is readable. Return no lines for None."""
    if frame is None:
        return []
    path, line_number = frame
    lines = [f"at {_shorten_path(path)}:{line_number}"]
    source_line = linecache.getline(path, line_number).strip()
    if source_line:
        lines.append(f"  {source_line}")
    return [escape_control_characters(line) for line in lines]


def format_paths(paths: Iterable[str]) -> str:
    """Return the first three of `paths` in sorted order, joined for use in a sentence."""
    short_paths = sorted({_shorten_path(path) for path in paths})
    return escape_control_characters(join_with_and(short_paths[:_MAX_LISTED_PATHS]))


def _shorten_path(path: str) -> str:
    return os.path.relpath(path) if path.startswith(os.getcwd() + os.sep) else path
