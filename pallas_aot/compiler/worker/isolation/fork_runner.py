"""Runs tasks in forks of a process, so that every trace starts from the state just after the import."""

import faulthandler
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

from pallas_aot.ipc.channel import Channel

Task = TypeVar("Task")
Reply = TypeVar("Reply")
# The exit status of a fork in which the action of `preload_if_fork_safe` left a thread or an open file.
_EXIT_PRELOAD_FAILED = 117
_EXIT_STATE_CHANGED = 118  # The exit status of a fork whose last task changed its state.
PauseTracking = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class _Fork(Generic[Task, Reply]):
    """A fork that serves tasks. Each request on `channel` is a task and its timeout in seconds."""

    pid: int
    channel: Channel[tuple[Task, int], Reply]


class ForkRunner(Generic[Task, Reply]):
    """A runner of tasks in forks of this process. If a fork crashes, this process exits with the same status.

    A fork is reused for the next task if `reset_and_check_state` reports that its state is unchanged. File accesses
    inside `pause_tracking` are not dependencies of the kernel.
    """

    def __init__(
        self,
        handle_task: Callable[[Task], Reply],
        reset_and_check_state: Callable[[], bool],
        pause_tracking: PauseTracking,
    ) -> None:
        self._handle_task = handle_task
        self._reset_and_check_state = reset_and_check_state
        self._pause_tracking = pause_tracking
        self._fork: _Fork[Task, Reply] | None = None

    def preload_if_fork_safe(self, action: Callable[[], object], timeout: int) -> None:
        """Run `action` once for all later forks, unless it leaves threads or open files, which forks lose or share.

        `action` runs in a fork. That fork continues in place of this process if it is fork-safe, and exits otherwise.
        """
        if sys.platform != "linux":  # Only Linux lists a process's threads.
            return
        initial_counts = self._count_threads_and_files()
        if pid := self._fork_process():
            status = _wait_for_exit(pid)
            if status != _EXIT_PRELOAD_FAILED:
                _exit_with_status(status)
            return
        signal.alarm(timeout)
        action()
        if self._count_threads_and_files() != initial_counts:
            os._exit(_EXIT_PRELOAD_FAILED)

    def run_task(self, task: Task, timeout: int) -> Reply:
        """Run `task` in a fork and return its reply. The fork is terminated after `timeout` seconds."""
        signal.alarm(0)  # The fork handles the timeout, since only the fork can print the stack at which it hangs.
        while True:
            is_reused = self._fork is not None
            if self._fork is None:
                self._fork = self._start_fork()
            try:
                return self._fork.channel.send_request((task, timeout))
            except EOFError:
                status = _wait_for_exit(self._fork.pid)
            # A fork checks its state after it has replied, so a reused fork may have exited before it received `task`.
            if status != _EXIT_STATE_CHANGED or not is_reused:
                _exit_with_status(status)
            self._fork.channel.close()
            self._fork = None

    def _count_threads_and_files(self) -> list[int]:
        with self._pause_tracking():
            return [len(os.listdir(f"/proc/self/{directory}")) for directory in ("task", "fd")]

    def _fork_process(self) -> int:
        signal.alarm(0)
        sys.stdout.flush()
        random_state = random.getstate()
        with self._pause_tracking():
            pid = os.fork()
        random.setstate(random_state)  # Python reseeds the `random` module in a fork.
        return pid

    def _start_fork(self) -> _Fork[Task, Reply]:
        task_read_fd, task_write_fd = os.pipe()
        reply_read_fd, reply_write_fd = os.pipe()
        pid = self._fork_process()
        if pid == 0:
            os.close(task_write_fd)
            os.close(reply_read_fd)
            self._serve_tasks(Channel(os.fdopen(task_read_fd, "rb"), os.fdopen(reply_write_fd, "wb")))
        os.close(task_read_fd)
        os.close(reply_write_fd)
        return _Fork(pid, Channel(os.fdopen(reply_read_fd, "rb"), os.fdopen(task_write_fd, "wb")))

    def _serve_tasks(self, channel: Channel[Reply, tuple[Task, int]]) -> NoReturn:
        try:
            while True:
                task, timeout = channel.receive()
                signal.alarm(timeout)
                reply = self._handle_task(task)
                sys.stdout.flush()
                channel.send(reply)
                if not self._reset_and_check_state():
                    os._exit(_EXIT_STATE_CHANGED)
                signal.alarm(0)
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)


def _wait_for_exit(pid: int) -> int:
    _, wait_status = os.waitpid(pid, 0)
    return os.waitstatus_to_exitcode(wait_status)


def _exit_with_status(status: int) -> NoReturn:
    """Exit with the status or signal of a fork, which has already printed its own stack."""
    if status < 0:
        faulthandler.disable()
        faulthandler.unregister(signal.SIGALRM)
        os.kill(os.getpid(), -status)
        # If the fork's signal did not kill this process, exit with 128 + the signal number, as a shell does.
        os._exit(128 - status)
    os._exit(status)
