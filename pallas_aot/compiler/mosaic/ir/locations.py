"""A parser that extracts Python stack frames from the text of an MLIR location."""

import re

from pallas_aot.compiler.diagnostics import SourceLocation

_STRING = r'"((?:[^"\\]|\\.)*)"'
_FRAME = re.compile(rf"{_STRING}:(\d+):")
_NAMED_CALL = re.compile(rf"loc\({_STRING}\({_STRING}\(callsite\(")
_TOKEN = re.compile(rf"{_STRING}|[()]| at ")
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|.)")


def parse_location_frames(location: str) -> tuple[SourceLocation, ...]:
    """Return the path and line of each frame in `location`, innermost first, as MLIR prints a call site."""
    return tuple((_unescape_path(path), int(line)) for path, line in _FRAME.findall(_strip_inlined_callee(location)))


def _strip_inlined_callee(location: str) -> str:
    """Remove the frames that belong to another jaxpr equation from `location`.

    jax 0.10 lowers equal equations once and inlines the result at each of them. The inlined location is a call site
    whose callee is the stack of the first equation, and whose caller is the correct stack. Such a location joins the
    names of both equations, so the name of the primitive occurs twice in it.
    """
    call_site = _NAMED_CALL.match(location)
    if call_site is None or call_site[2].split("/").count(call_site[1].removesuffix(":")) < 2:
        return location
    depth = 0
    for token in _TOKEN.finditer(location, call_site.end()):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[0] == " at " and depth == 0:
            return location[token.end() :]
    return location


def _unescape_path(path: str) -> str:
    """Decode an MLIR string literal, in which each byte that is not printable ASCII is a hexadecimal escape."""

    def decode_escape(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if len(match[1]) == 2 else match[1]

    return _ESCAPE.sub(decode_escape, path.encode()).decode(errors="replace")
