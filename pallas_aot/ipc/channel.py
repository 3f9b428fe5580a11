"""Typed request-response messaging between processes over a pair of pipes.

Both ends run this same package, so messages are pickled. The messages between the runtime and the compiler are in
`ipc/messages.py`. Worker messages are defined in the compiler package, which the runtime does not import.
"""

import contextlib
import functools
import io
import os
import pickle
from typing import IO, Generic, TypeVar

Sent = TypeVar("Sent")
Received = TypeVar("Received")
_PICKLE_PROTOCOL = 5  # The two ends may be different versions of Python.


@functools.cache
def take_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Return private duplicates of stdin and stdout, then redirect stdin from /dev/null and stdout to stderr.

    Other code in the process can then print or read without corrupting a message.
    """
    incoming = os.fdopen(os.dup(0), "rb")
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return incoming, outgoing


class Channel(Generic[Sent, Received]):
    """One end of a connection that exchanges pickled messages with another process."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.incoming = incoming
        self.outgoing = outgoing

    @classmethod
    def connect_to_parent(cls) -> "Channel[Sent, Received]":
        """Return the channel to the parent process, which uses this process's stdin and stdout."""
        return cls(*take_streams())

    def send(self, message: Sent) -> None:
        """Send `message`. If the peer has exited, the next `receive` raises EOFError."""
        with contextlib.suppress(BrokenPipeError):
            self.outgoing.write(pickle.dumps(message, _PICKLE_PROTOCOL))
            self.outgoing.flush()

    def receive(self) -> Received:
        """Wait for the next message and return it. Raise EOFError if the peer has exited."""
        try:
            return pickle.load(self.incoming)
        except pickle.UnpicklingError:  # The peer exited in the middle of a message.
            raise EOFError from None

    def send_request(self, message: Sent) -> Received:
        """Send `message`, then wait for the response and return it."""
        self.send(message)
        return self.receive()

    def close(self) -> None:
        """Close both pipes, even if the peer has already exited."""
        self.incoming.close()
        with contextlib.suppress(BrokenPipeError):
            self.outgoing.close()

    def close_after_fork(self) -> None:
        """Close a fork's copies of the pipes without flushing, since another thread may have locked their buffers."""
        for stream in self.incoming, self.outgoing:
            assert isinstance(stream, io.BufferedReader | io.BufferedWriter)
            stream.raw.close()
