"""The compiler's client for one worker process: its environment variables, its requests and its crash reports."""

import contextlib
import os
import re
import signal
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from pallas_aot.compiler.diagnostics import find_user_frame
from pallas_aot.compiler.protocol import (
    Failure,
    Handshake,
    ImportFailure,
    RequestEnvelope,
    SessionConfig,
    SessionExit,
    SessionModule,
    SessionReady,
)
from pallas_aot.compiler.toolchain.releases import get_undeclared_requirements
from pallas_aot.compiler.toolchain.selection import get_lowering_options
from pallas_aot.ipc.child_process import ChildExitError, ChildProcess, format_exit_status
from pallas_aot.ipc.launcher import EXTRA_IMPORT_PATH_VARIABLE
from pallas_aot.payloads.errors import BuildError, MissingDependencyError
from pallas_aot.payloads.formatting import join_with_and
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.filesystem import get_cache_directory

Reply = TypeVar("Reply")

_TASKS_PER_SESSION = 200  # Forking a new session releases the memory that the previous one leaked.
_MAX_REPORTED_CHARACTERS = 2000  # The length of the output that is quoted when a worker exits.
_MAX_REPORTED_LINES = 8  # The length of the output that is quoted when a session crashes.
# These patterns match the start of faulthandler's report, and each stack frame in that report.
_FAULT_REPORT_PATTERN = r"Fatal Python error|(?:Current thread|Thread) 0x|Stack \(most recent"
_STACK_FRAME_PATTERN = r'File "(.+)", line (\d+) in '
# The variables that an interpreter needs in order to start. They are hidden from kernel code.
_STARTUP_VARIABLES = (
    "PATH",
    "HOME",
    "TMPDIR",
    "LD_LIBRARY_PATH",
    "DYLD_LIBRARY_PATH",
    "PYTHONHOME",
    "PYTHONUSERBASE",
    "PYTHONNOUSERSITE",
    "PYTHONPYCACHEPREFIX",
)
_FIXED_VARIABLES = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "OPENBLAS_NUM_THREADS": "1",  # Workers fork, and the threads of OpenBLAS would not survive a fork.
}


def get_absolute_pythonpath() -> str:
    """Return PYTHONPATH with absolute paths and without empty entries."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(os.path.abspath(entry) for entry in entries if entry)


def get_worker_variables(python: str, manifest_variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that a worker starts with."""
    inherited = {name: os.environ[name] for name in _STARTUP_VARIABLES if name in os.environ}
    variables = {**inherited, "PYTHONPATH": get_absolute_pythonpath(), **manifest_variables, **_FIXED_VARIABLES}
    # In an interpreter that pallas-aot installed, search PYTHONPATH last, so it cannot shadow the pinned packages.
    if _is_managed_interpreter(python):
        variables[EXTRA_IMPORT_PATH_VARIABLE] = variables.pop("PYTHONPATH")
        variables.pop("PYTHONHOME", None)
    return variables


def _is_managed_interpreter(python: str) -> bool:
    """Return whether the interpreter belongs to a builder or a proxy jaxlib that pallas-aot installed in its cache."""
    directories = [os.path.abspath(get_cache_directory() / name) + os.sep for name in ("builders", "readers")]
    return os.path.abspath(python).startswith(tuple(directories))


class WorkerProcess(Generic[Reply]):
    """A running worker, which has at most one open session. `compiler.protocol` describes the messages."""

    def __init__(self, python: str, session_module: SessionModule, env: Mapping[str, str]) -> None:
        self._python = python
        # The worker's response type is `Any` because it differs by protocol phase. Each caller annotates the type.
        self._process: ChildProcess[SessionModule | SessionConfig | RequestEnvelope | None, Any] = ChildProcess(
            "pallas_aot.compiler.worker.server",
            python=python,
            env=get_worker_variables(python, env),
            capture_output=True,
            detached=True,  # Ctrl-C reaches only the compiler, which then kills the process group.
        )
        self._process.send(session_module)
        self._handshake: Handshake | ImportFailure | None = None
        self.session: SessionConfig | None = None
        self._session_task_count = 0

    def get_handshake(self) -> Handshake:
        """Wait for the worker's handshake and return it. Raise MissingDependencyError if it cannot import JAX."""
        if self._handshake is None:
            with self._report_unexpected_exit():
                handshake: Handshake | ImportFailure = self._process.receive()
            self._handshake = handshake
        if isinstance(self._handshake, ImportFailure):
            raise self._make_import_error(self._handshake)
        return self._handshake

    def send_request(self, session: SessionConfig, envelope: RequestEnvelope) -> tuple[Reply | Failure, str]:
        """Send a request to `session`, which is opened if necessary. Return the reply and the session's output."""
        self.get_handshake()
        with self._report_unexpected_exit():
            state = self._open_session(session)
            if isinstance(state, SessionExit):
                return self._handle_session_exit(state, envelope.timeout), ""
            self._session_task_count += 1
            reply: Reply | SessionExit = self._process.send_request(envelope)
        if isinstance(reply, SessionExit):
            return self._handle_session_exit(reply, envelope.timeout), ""
        return reply, self._process.take_output()

    def kill(self) -> None:
        """Send SIGKILL to the worker's process group, which includes its session."""
        self._process.kill()

    def close(self) -> None:
        """Kill the worker, wait for it to exit, and close its pipes and its output file."""
        self._process.close()

    def _open_session(self, session: SessionConfig) -> SessionReady | SessionExit:
        """Make `session` the open session. An equal session is reused for `_TASKS_PER_SESSION` requests."""
        if self.session == session and self._session_task_count < _TASKS_PER_SESSION:
            return SessionReady()
        if self.session is not None:
            self._process.send_request(None)  # None ends the open session.
        self.session = session
        self._session_task_count = 0
        return self._process.send_request(session)

    def _make_import_error(self, failure: ImportFailure) -> MissingDependencyError:
        """Return the error for a worker whose JAX is missing or incomplete."""
        if not failure.jax:
            return MissingDependencyError(
                f"The interpreter {self._python} cannot import JAX ({failure.reason}).\n"
                "Install JAX there, or omit --python and unset PALLAS_AOT_PYTHON so that pallas-aot installs JAX."
            )
        # If pallas-aot does not support this JAX release, `get_lowering_options` raises a more specific error.
        get_lowering_options(failure.jax, CPU)
        packages = join_with_and([f"jax=={failure.jax}", *get_undeclared_requirements(failure.jax)])
        return MissingDependencyError(
            f"The installation of jax {failure.jax} in {self._python} is incomplete ({failure.reason}). "
            f"Reinstall {packages}."
        )

    @contextlib.contextmanager
    def _report_unexpected_exit(self) -> Iterator[None]:
        """Convert an exit of the worker itself, as opposed to its session, into a BuildError."""
        try:
            yield
        except ChildExitError as error:
            summary = f"A worker of {self._python} ended unexpectedly with {format_exit_status(error.status)}."
            raise BuildError(f"{summary}\n{error.output[-_MAX_REPORTED_CHARACTERS:]}".strip()) from None

    def _handle_session_exit(self, session_exit: SessionExit, timeout: int) -> Failure:
        """Mark the session as closed, and return a failure with the cause, the last output and the user's frame."""
        self.session = None
        output = self._process.take_output()
        output_before_fault = re.split(_FAULT_REPORT_PATTERN, output)[0]
        lines = [_describe_session_exit(session_exit.status, timeout)]
        lines += output_before_fault.splitlines()[-_MAX_REPORTED_LINES:]
        frames = [(path, int(line)) for path, line in re.findall(_STACK_FRAME_PATTERN, output)]
        return Failure("\n".join(lines), find_user_frame(frames))


def _describe_session_exit(status: int, timeout: int) -> str:
    if status == -signal.SIGALRM:
        return f"The worker took longer than the limit of {timeout} s. Pass a larger --timeout."
    if status == -signal.SIGKILL:
        return f"The worker crashed: {signal.strsignal(-status)}. If memory ran out, pass a smaller --jobs."
    if status < 0:
        return f"The worker crashed: {signal.strsignal(-status)}."
    return f"The worker crashed with exit status {status}."
