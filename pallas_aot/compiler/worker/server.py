"""A worker's main program: imports JAX or jaxlib once, then forks a new process for each session."""

import faulthandler
import gc
import importlib
import os
import select
import signal
import sys
import traceback
from typing import Protocol

from pallas_aot.compiler.protocol import (
    Handshake,
    ImportFailure,
    ReadReply,
    RequestEnvelope,
    SessionConfig,
    SessionExit,
    SessionModule,
    SessionReady,
    TraceReply,
)
from pallas_aot.ipc.channel import Channel

_POLL_INTERVAL_MILLISECONDS = 200


class WorkerSession(Protocol):
    """The request handler in a forked session process.

    Each `SessionModule` defines `start_worker() -> Handshake` and `create_session(config) -> WorkerSession`.
    """

    def handle_request(self, envelope: RequestEnvelope) -> TraceReply | ReadReply:
        """Return the reply to one request."""


def main() -> None:
    """Import the session module that the compiler names, then fork a session for each config that it sends."""
    handshake_channel = Channel[Handshake | ImportFailure, SessionModule].connect_to_parent()
    gc.disable()
    sys.modules["libtpu"] = None  # type: ignore[assignment]  # JAX would import libtpu and initialize the TPU.
    try:
        session_module = importlib.import_module(f"pallas_aot.compiler.worker.{handshake_channel.receive()}")
        handshake_channel.send(session_module.start_worker())
    # AttributeError and KeyError come from a patch whose target JAX has renamed.
    except (ImportError, AttributeError, KeyError) as error:
        handshake_channel.send(ImportFailure(str(error), getattr(sys.modules.get("jax"), "__version__", None)))
        return
    # Freeze the imported objects, or each fork's first garbage collection would trigger copy-on-write of every page.
    gc.freeze()
    session_channel = Channel[SessionExit, SessionConfig](handshake_channel.incoming, handshake_channel.outgoing)
    while True:  # The compiler terminates this process. If the compiler dies instead, `receive` raises.
        config = session_channel.receive()
        # The session keeps the write end open, so the read end reports POLLHUP when the session exits.
        liveness_fd, child_liveness_fd = os.pipe()
        pid = os.fork()
        if pid == 0:
            try:
                _serve_session(
                    session_module.create_session(config),
                    Channel(handshake_channel.incoming, handshake_channel.outgoing),
                )
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        os.close(child_liveness_fd)
        session_channel.send(SessionExit(_wait_for_session(pid, liveness_fd, session_channel.incoming.fileno())))
        os.close(liveness_fd)


def _serve_session(
    session: WorkerSession, channel: Channel[SessionReady | TraceReply | ReadReply, RequestEnvelope | None]
) -> None:
    faulthandler.enable()
    # On a timeout, print the stack and terminate, even in native code.
    faulthandler.register(signal.SIGALRM, chain=True)
    gc.set_threshold(200_000, 2, 2)  # Collect rarely: tracing allocates many objects but leaves few cycles.
    gc.enable()
    channel.send(SessionReady())
    while envelope := channel.receive():
        signal.alarm(envelope.timeout)
        reply = session.handle_request(envelope)
        signal.alarm(0)
        sys.stdout.flush()
        channel.send(reply)


def _wait_for_session(pid: int, liveness_fd: int, request_fd: int) -> int:
    """Return the session's exit status. If the compiler exits first, kill this worker's process group."""
    poller = select.poll()
    poller.register(liveness_fd, select.POLLHUP)
    poller.register(request_fd, select.POLLHUP)
    while True:
        events = dict(poller.poll(_POLL_INTERVAL_MILLISECONDS))
        if request_fd in events:
            os.killpg(0, signal.SIGKILL)
        # Polling detects the exit of a session whose own children keep the liveness pipe open.
        exited_pid, status = os.waitpid(pid, 0 if events else os.WNOHANG)
        if exited_pid:
            return os.waitstatus_to_exitcode(status)
