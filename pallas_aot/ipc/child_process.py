"""A child process that runs a pallas-aot module, and exchanges messages with its parent over stdin and stdout."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from typing import Any, Generic

from pallas_aot.ipc.channel import Channel, Received, Sent

_LAUNCHER_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "launcher.py")
_MAX_OUTPUT_BYTES = 2**16


class ChildExitError(Exception):
    """The error for a child process that exited while its parent was waiting for a message.

    Attributes:
        status: The exit status, or the negated number of the signal that killed the child.
        output: The end of the child's captured output, or an empty string if the output was not captured.
    """

    def __init__(self, status: int, output: str) -> None:
        super().__init__(f"The child process ended with {format_exit_status(status)}.")
        self.status = status
        self.output = output


def format_exit_status(status: int) -> str:
    """Describe a return code, as in "exit status 3" or "signal 9 (Killed)"."""
    if status < 0:
        return f"signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}"


class ChildProcess(Generic[Sent, Received]):
    """A child process that calls `main()` of a pallas-aot module, and the channel to that child.

    The child belongs to the process that started it. In a fork of that process, this object behaves as if it had been
    closed, and `restart` starts a separate child.
    """

    def __init__(
        self,
        module: str,
        *,
        python: str | None = None,
        env: Mapping[str, str] | None = None,
        capture_output: bool = False,
        detached: bool = False,
    ) -> None:
        """Start the child, without waiting for it to import `module`.

        Args:
            module: The module's full name.
            python: The interpreter, which need not have pallas-aot. None selects this interpreter and its import path.
            env: All environment variables of the child. None inherits those of this process.
            capture_output: Whether the child's output is kept for `take_output`, instead of going to stderr.
            detached: Whether the child leads a new session. Ctrl-C then does not reach the child, and `kill` also
                kills its descendants.
        """
        self._module = module
        self._python = python
        self._env = env
        self._captures_output = capture_output
        self._is_detached = detached
        self._request_lock = threading.Lock()  # Held while a request awaits its response.
        self._start_process()
        _children.add(self)

    def _start_process(self) -> None:
        command = [self._python or sys.executable, _LAUNCHER_PATH, self._module]
        if self._python is None:
            command += map(os.fspath, sys.path)
        with contextlib.ExitStack() as on_error:
            self._output_file = None
            if self._captures_output:
                self._output_file = on_error.enter_context(tempfile.TemporaryFile(buffering=0))
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._output_file,
                env=self._env,
                start_new_session=self._is_detached,
            )
            on_error.pop_all()
        assert self._process.stdout
        assert self._process.stdin
        self._channel: Channel[Sent, Received] = Channel(self._process.stdout, self._process.stdin)
        self._is_closed = False

    def is_running(self) -> bool:
        """Return whether the child is alive and this object has not been closed."""
        return not self._is_closed and self._process.poll() is None

    def restart(self) -> None:
        """Close the current child, and start a new one with the same arguments."""
        self.close()
        self._start_process()

    def send(self, message: Sent) -> None:
        """Send `message`. If the child has exited, the next `receive` raises ChildExitError."""
        if not self._is_closed:
            self._channel.send(message)

    def receive(self) -> Received:
        """Wait for the child's next message and return it. If the child exits instead, raise ChildExitError."""
        if self._is_closed:
            raise ChildExitError(self._process.wait(), "")
        try:
            return self._channel.receive()
        except EOFError:
            self._channel.close()  # Closing the pipes stops a child that is alive but sent an unreadable message.
            error = ChildExitError(self._process.wait(), self.take_output())
        self.close()
        raise error

    def send_request(self, request: Sent) -> Received:
        """Send `request` and return the response. If the child exits instead, raise ChildExitError.

        Any other exception, such as KeyboardInterrupt, kills the child. Its late response would otherwise be taken
        for the response to the next request.
        """
        with self._request_lock:
            try:
                self.send(request)
                return self.receive()
            except BaseException:
                self.close()
                raise

    def take_output(self) -> str:
        """Return the last 64 KiB of the output that was captured since the previous call."""
        if self._output_file is None or self._is_closed:
            return ""
        size = self._output_file.seek(0, os.SEEK_END)
        self._output_file.seek(max(0, size - _MAX_OUTPUT_BYTES))
        output = self._output_file.read().decode(errors="replace")
        # Empty the output file. The child shares its file offset, so the child's next write starts at 0.
        self._output_file.seek(0)
        self._output_file.truncate()
        return output

    def stop_if_idle(self, exit_request: Sent) -> None:
        """Send `exit_request`, wait for the child to exit, and close this object. Do nothing during a request."""
        if self._is_closed or not self._request_lock.acquire(blocking=False):
            return
        try:
            self.send(exit_request)
            self._process.wait()
        finally:
            self.close()
            self._request_lock.release()

    def kill(self) -> None:
        """Send SIGKILL without waiting. Another thread that is waiting for a message gets ChildExitError."""
        if self._is_closed:
            return
        if self._is_detached:
            # macOS raises PermissionError for a process group that has only zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        else:
            self._process.kill()

    def close(self) -> None:
        """Kill the child, wait for it, and close its pipes and its output file. A second call does nothing."""
        if self._is_closed:
            return
        self.kill()
        self._is_closed = True
        self._process.wait()
        self._channel.close()
        if self._output_file is not None:
            self._output_file.close()

    def _abandon_after_fork(self) -> None:
        """Close a fork's copies of the pipes, so that the child still sees end-of-file when its real parent exits."""
        self._is_closed = True
        self._request_lock = threading.Lock()  # The thread that held the lock does not exist in the fork.
        self._channel.close_after_fork()


def _abandon_children() -> None:
    for child in _children:
        child._abandon_after_fork()


_children = weakref.WeakSet[ChildProcess[Any, Any]]()
os.register_at_fork(after_in_child=_abandon_children)
