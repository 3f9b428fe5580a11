"""Journals: the directories in which the processes of a recorded program log each use of a kernel.

A journal is in the cache, and is deleted only after its uses are saved. So the next `record` of the same manifest
recovers one that was left by a kill, by a failed write, or by a process that outlived its `record`.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pallas_aot.ipc.messages import JournalRecord
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.payloads.serialization import decode_json
from pallas_aot.registry.filesystem import get_cache_directory, lock_cache_key


class JournalManager:
    """The journals of one manifest. A `record` holds a file lock on each journal that it owns."""

    def __init__(self, manifest_path: Path) -> None:
        self._directory = (
            get_cache_directory() / "journals" / BlobRef.from_content(os.fsencode(manifest_path.resolve())).digest
        )

    @contextlib.contextmanager
    def create(self) -> Iterator[Path]:
        """Create a journal directory, and hold its file lock until the context exits."""
        with contextlib.ExitStack() as locks:
            with lock_cache_key(str(self._directory)):
                self._directory.mkdir(parents=True, exist_ok=True)
                journal = Path(tempfile.mkdtemp(dir=self._directory))
                _lock_directory(journal, locks)
            yield journal

    @contextlib.contextmanager
    def claim_abandoned(self) -> Iterator[list[Path]]:
        """Lock and yield the journals that no running `record` has locked, until the context exits."""
        journals = []
        with contextlib.ExitStack() as locks:
            with lock_cache_key(str(self._directory)):
                for journal in self._directory.glob("*"):
                    with contextlib.suppress(BlockingIOError, FileNotFoundError):
                        _lock_directory(journal, locks)
                        journals.append(journal)
            yield journals


@contextlib.contextmanager
def consume_uses(journals: list[Path]) -> Iterator[list[JournalRecord]]:
    """Yield the distinct uses in `journals`, and delete the journals unless the context raises an exception."""
    # Rename each journal before reading it. A process that is still running then recreates the journal under the old
    # name, so the kernel calls that it logs later are not deleted unread.
    renamed_journals = [
        journal.rename(journal.with_name(os.urandom(8).hex())) for journal in journals if journal.exists()
    ]
    yield [decode_json(JournalRecord, line) for line in read_complete_lines(renamed_journals)]
    for journal in renamed_journals:
        shutil.rmtree(journal)


def read_complete_lines(directories: list[Path]) -> list[str]:
    """Return the distinct lines of all files in `directories`, without any that a kill has truncated."""
    files = [file for directory in directories for file in directory.iterdir()]
    lines = {line for file in files for line in file.read_text().splitlines(keepends=True)}
    return sorted(line for line in lines if line.endswith("\n"))


def _lock_directory(directory: Path, locks: contextlib.ExitStack) -> None:
    """Lock `directory` until `locks` is closed. Raise BlockingIOError if another process has locked it."""
    descriptor = os.open(directory, os.O_RDONLY)
    locks.callback(os.close, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
