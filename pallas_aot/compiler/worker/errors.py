"""The exceptions of worker steps, and their conversion to a message with a source location."""

import errno
import re
import sys
import traceback
from collections.abc import Sequence

from pallas_aot.compiler.diagnostics import SourceLocation, find_user_frame
from pallas_aot.compiler.mosaic.executor import UnsupportedError
from pallas_aot.compiler.protocol import Failure
from pallas_aot.compiler.worker.frontend.importer import describe_missing_module


class LoweringError(Exception):
    """An unsupported construct in a kernel. The message is for the user, and `frames` is its Python stack, if known."""

    def __init__(self, message: str, frames: Sequence[SourceLocation] = ()) -> None:
        super().__init__(message)
        self.frames = frames


def make_multi_device_error(construct: str, frames: Sequence[SourceLocation] = ()) -> LoweringError:
    """Return the error for a construct that needs several devices outside a complete `shard_map`."""
    return LoweringError(
        f"{construct} makes this a multi-device function. "
        "Put it in a `jax.shard_map` over every axis of a static `{mesh: ...}`, "
        "or build the function for one shard and call it through `kernel.sharded(...)`.",
        frames,
    )


# The pattern matches the allocation errors of XLA and torch.
_ALLOCATION_FAILURE = re.compile(r"RESOURCE_EXHAUSTED|Out of memory|can't allocate memory")
_MAX_LINE_LENGTH = 400
_MAX_LINE_COUNT = 12


class StepError(Exception):
    """A picklable error that carries a `Failure` out of a fork. The original exception may not be picklable."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    @classmethod
    def from_exception(cls, error: BaseException) -> "StepError":
        """Convert `error` to a message and the innermost frame in the user's code."""
        return cls(Failure(_format_error(error), find_user_frame(_collect_frames(error)), is_out_of_memory(error)))

    def prepend_context(self, context_message: str) -> "StepError":
        """Return a copy of this error with a line of context before its message."""
        return StepError(self.failure._replace(message=f"{context_message}\n{self.failure.message}"))


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` reports a failed allocation. XLA has no exception class for that."""
    if isinstance(error, RuntimeError | ValueError):
        return bool(_ALLOCATION_FAILURE.search(str(error)))
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def _shorten_line(line: str) -> str:
    """Remove the middle of a long line. XLA prepends context to an error, so the cause is at the end."""
    half_length = _MAX_LINE_LENGTH // 2
    return line if len(line) <= _MAX_LINE_LENGTH else f"{line[:half_length]} ... {line[-half_length:]}"


def _format_error(error: BaseException) -> str:
    """Return the message for the user, with the next step if the cause is recognized."""
    text = str(error).strip()
    if isinstance(error, LoweringError | UnsupportedError):
        return text
    if isinstance(error, NameError) and "unbound axis name" in text:
        return f"{make_multi_device_error('A collective over a mesh axis')}\n{text}"
    if text.startswith("Explicitly requested dtype"):
        return "The function requests a 64-bit type, which JAX would narrow to 32 bits. Use a 32-bit type."
    if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] not in sys.modules:
        return f"{type(error).__name__}: {_shorten_line(text)}\n{describe_missing_module(error.name)}"
    lines = f"{type(error).__name__}: {text}".removesuffix(": ").splitlines()
    if len(lines) > _MAX_LINE_COUNT:
        lines = [*lines[:_MAX_LINE_COUNT], "..."]
    return "\n".join(map(_shorten_line, lines))


def _collect_frames(error: BaseException | None) -> list[SourceLocation]:
    """Return the frames of `error` and its causes, innermost first.

    JAX attaches the stack from trace time as a cause. That stack is nested in the frames that it shares with `error`.
    """
    frames: list[SourceLocation] = []
    seen_error_ids = set()
    while error is not None and id(error) not in seen_error_ids:
        seen_error_ids.add(id(error))
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            stack.append((error.filename, error.lineno))
        inner_frames = [
            *(error.frames if isinstance(error, LoweringError | UnsupportedError) else ()),
            *reversed(stack),
        ]
        frames = [frame for frame in frames if frame not in inner_frames] + inner_frames
        error = error.__cause__
    return frames
