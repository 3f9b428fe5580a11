"""The client of the build server, a child process that builds missing signatures so the runtime needs no JAX."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import TypeVar

from pallas_aot.ipc.child_process import ChildExitError, ChildProcess, format_exit_status
from pallas_aot.ipc.messages import (
    BuildRequest,
    BuildResponse,
    InitRequest,
    JournalRecord,
    ManifestSummary,
    Sources,
    SourceSnapshot,
)
from pallas_aot.payloads.errors import BuildError, PallasAotError
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.targets import Target

ResponseT = TypeVar("ResponseT", ManifestSummary, BuildResponse)
_BuildServerProcess = ChildProcess[InitRequest | BuildRequest | None, ManifestSummary | BuildResponse | PallasAotError]


class BuildClient:
    """The connection of one `load` to its build server.

    The server stays alive between misses, and exits when this object is collected or this process exits. A forked
    process starts a server of its own at its first miss.
    """

    def __init__(self, sources: Sources) -> None:
        self.is_recording = sources.journal is not None
        self._sources = sources
        self._snapshot = SourceSnapshot({}, {})
        self._journaled_lines: set[bytes] = set()
        self._build_lock = threading.Lock()
        _clients.add(self)
        self._server = _BuildServerProcess("pallas_aot.compiler.build_server", detached=True)
        # The request `None` asks the server to save its build cache and exit. If a daemon thread has a request pending
        # at exit, the server is not stopped here, and exits when this process's pipes close.
        weakref.finalize(self, self._server.stop_if_idle, None)
        self.manifest_summary = self._initialize_server()

    def build_signatures(
        self, kernel: str, target: Target, keys: Sequence[str], *, gradient: bool = False, translate: bool = False
    ) -> BuildResponse:
        """Build the signatures `keys` of `kernel`. Under `pallas-aot record`, also log their use in the journal file.

        If `keys` is empty, the response's table has the declared signatures that are already in the build cache.
        """
        request = BuildRequest(kernel, target, tuple(keys), gradient, translate)
        with self._build_lock:
            if not self._server.is_running():
                self._server.restart()
                self._initialize_server()
            response = self._send_request(request, BuildResponse)
            self._snapshot = self._snapshot.merge_with(response.snapshot_delta)
        if keys and self.is_recording:
            self._append_to_journal(JournalRecord(kernel, parameters=response.table.header.parameters))
        for key in keys:
            self._append_to_journal(JournalRecord(kernel, key))
        return response

    def stop_idle_server(self) -> None:
        """Stop the server unless a build is running. A later miss starts a new server."""
        if self._build_lock.acquire(blocking=False):
            try:
                self._server.stop_if_idle(None)
            finally:
                self._build_lock.release()

    def record_gradient_use(self, kernel: str, arguments: Sequence[str]) -> None:
        """Record in the journal that the program differentiated `kernel` with respect to `arguments`."""
        self._append_to_journal(JournalRecord(kernel, grad=tuple(arguments)))

    def _initialize_server(self) -> ManifestSummary:
        """Tell a new build server which kernel sources and source snapshot to use. If that fails, stop the server."""
        try:
            return self._send_request(InitRequest(self._sources, self._snapshot), ManifestSummary)
        except PallasAotError:
            self._server.stop_if_idle(None)
            raise

    def _send_request(self, request: InitRequest | BuildRequest, response_type: type[ResponseT]) -> ResponseT:
        """Send `request` and return the response. If the server responds with an error, raise that error."""
        try:
            response = self._server.send_request(request)
        except ChildExitError as error:
            raise BuildError(
                f'The build server for on_miss="build" ended with {format_exit_status(error.status)}. '
                "Its output is on stderr. The next call with an undeclared signature starts a new server."
            ) from None
        if isinstance(response, PallasAotError):
            raise response
        assert isinstance(response, response_type)
        return response

    def _append_to_journal(self, record: JournalRecord) -> None:
        """Append `record` to this process's journal file immediately, so that the record survives a crash."""
        journal_directory = self._sources.journal
        if not journal_directory:
            return
        line = encode_json(record) + b"\n"
        if line in self._journaled_lines:
            return
        # The directory is missing if this process has outlived its `pallas-aot record` command. The next `record`
        # command then reads the journal.
        os.makedirs(journal_directory, exist_ok=True)
        with open(os.path.join(journal_directory, str(os.getpid())), "ab") as file:
            file.write(line)
        self._journaled_lines.add(line)


def _reset_locks_after_fork() -> None:
    """Replace each client's lock in a forked process, where the thread that held the lock does not exist."""
    for client in _clients:
        client._build_lock = threading.Lock()


_clients = weakref.WeakSet[BuildClient]()
os.register_at_fork(after_in_child=_reset_locks_after_fork)
