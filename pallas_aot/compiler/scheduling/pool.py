"""A pool that distributes tasks over worker processes."""

import collections
import contextlib
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Generic, TypeVar

from pallas_aot.compiler import DEFAULT_TIMEOUT
from pallas_aot.compiler.protocol import (
    Failure,
    Handshake,
    RequestEnvelope,
    SessionConfig,
    SessionModule,
    WorkerRequest,
)
from pallas_aot.compiler.scheduling.host_memory import CGROUP_ROOT, get_available_memory, read_integers
from pallas_aot.compiler.scheduling.worker_client import WorkerProcess

_BYTES_PER_WORKER = 2**30
_TASKS_PER_WORKER = 2  # Starting a worker costs more than a task, so a single task does not justify another worker.

Context = TypeVar("Context")
Reply = TypeVar("Reply")


def get_default_worker_count(cgroup: Path = CGROUP_ROOT) -> int:
    """Return one worker per core, capped by the container's CPU limit (cgroup v1 or v2) and the available memory."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    v1_paths = cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    if cpu_limit := read_integers(cgroup / "cpu.max") or read_integers(*v1_paths):
        quota, period = cpu_limit
        if quota > 0:  # In cgroup v1, a quota of -1 means no limit.
            limits.append(math.ceil(quota / period))
    limits.append(get_available_memory(cgroup).byte_count // _BYTES_PER_WORKER)
    return max(1, min(limits))


@dataclass(frozen=True)
class Task(Generic[Context]):
    """A request for a worker.

    Attributes:
        session: The configuration of the session that serves the request. Equal sessions can share a process.
        request: The message to send.
        context: Caller data, which is returned in the `TaskResult`.
    """

    session: SessionConfig
    request: WorkerRequest
    context: Context


@dataclass(frozen=True)
class TaskResult(Generic[Context, Reply]):
    """A completed task: the caller's `context`, the worker's `reply`, and the `output` that its session printed."""

    context: Context
    reply: Reply | Failure
    output: str


class WorkerPool(contextlib.AbstractContextManager["WorkerPool[Context, Reply]"], Generic[Context, Reply]):
    """A context manager that starts workers on demand, and kills them all on exit."""

    def __init__(
        self,
        python: str,
        session_module: SessionModule,
        *,
        env: Mapping[str, str],
        jobs: int | None,
        timeout: int = DEFAULT_TIMEOUT,
        keeps_sessions: bool = False,
    ) -> None:
        """Create a pool of at most `jobs` workers.

        Args:
            python: The workers' interpreter.
            session_module: The module in `worker` that serves the sessions.
            env: The manifest's environment variables.
            jobs: The maximum number of workers. None selects one per core.
            timeout: The time limit of one task, in seconds.
            keeps_sessions: Whether to start another worker when a task needs a session that was evicted earlier.
        """
        self._python = python
        self._session_module = session_module
        self._env = env
        self._max_worker_count = jobs or get_default_worker_count()
        self._timeout = timeout
        self._keeps_sessions = keeps_sessions
        self._workers: list[WorkerProcess[Reply]] = []
        self._busy_threads: dict[WorkerProcess[Reply], threading.Thread] = {}
        self._queues: dict[SessionConfig, collections.deque[Task[Context]]] = {}
        self._opened_sessions: set[SessionConfig] = set()  # Every session that a worker has ever opened.
        self._results: SimpleQueue[tuple[WorkerProcess[Reply], TaskResult[Context, Reply] | Exception]] = SimpleQueue()

    def start_workers(self, task_count: int) -> None:
        """Start workers until there is one for every two of `task_count` tasks, or the pool is full."""
        self._grow_pool(math.ceil(task_count / _TASKS_PER_WORKER))

    def limit_workers(self, worker_count: int) -> None:
        """Lower the maximum number of workers to `worker_count`, and close the others. No task may be running."""
        assert not self._busy_threads
        self._max_worker_count = min(self._max_worker_count, worker_count)
        while len(self._workers) > self._max_worker_count:
            self._workers.pop().close()

    def get_handshake(self) -> Handshake:
        """Return the handshake of the first worker, and start that worker if necessary."""
        self.start_workers(1)
        return self._workers[0].get_handshake()

    def add_tasks(self, tasks: Iterable[Task[Context]]) -> None:
        """Enqueue `tasks`. They run when `iter_results` is consumed."""
        for task in tasks:
            self._queues.setdefault(task.session, collections.deque()).append(task)

    def iter_results(self) -> Iterator[TaskResult[Context, Reply]]:
        """Run the queued tasks, and yield their results in completion order. Tasks may be added during iteration."""
        while self._queues or self._busy_threads:
            self.start_workers(sum(map(len, self._queues.values())))
            if self._keeps_sessions and self._is_evicting_needed_sessions():
                self._grow_pool(len(self._workers) + 1)
            self._dispatch_tasks()
            worker, result = self._results.get()
            self._busy_threads.pop(worker, None)
            if isinstance(result, Exception):
                raise result
            yield result

    def _grow_pool(self, worker_count: int) -> None:
        while len(self._workers) < min(worker_count, self._max_worker_count):
            self._workers.append(WorkerProcess(self._python, self._session_module, self._env))

    def _is_evicting_needed_sessions(self) -> bool:
        """Return whether a queued task needs an evicted session, and reopening that session would evict another."""
        open_sessions = {worker.session for worker in self._workers}
        evicted_sessions = self._opened_sessions - open_sessions
        return None not in open_sessions and not evicted_sessions.isdisjoint(self._queues)

    def _dispatch_tasks(self) -> None:
        """Give each idle worker a task, while there are queued tasks."""
        idle_workers = [worker for worker in self._workers if worker not in self._busy_threads]
        # Workers whose open session has queued tasks go first, and then workers with no open session.
        idle_workers.sort(key=lambda worker: (worker.session not in self._queues, worker.session is not None))
        for worker in idle_workers:
            if not self._queues:
                return
            task = self._take_task(worker)
            if self._queues or self._busy_threads:
                self._busy_threads[worker] = threading.Thread(target=self._run_task, args=(worker, task))
                self._busy_threads[worker].start()
            else:  # A single task, as in a build on a miss, runs inline to avoid starting a thread.
                self._run_task(worker, task)

    def _run_task(self, worker: WorkerProcess[Reply], task: Task[Context]) -> None:
        try:
            reply, output = worker.send_request(task.session, RequestEnvelope(task.request, self._timeout))
            self._results.put((worker, TaskResult(task.context, reply, output)))
        except Exception as error:
            self._results.put((worker, error))

    def _take_task(self, worker: WorkerProcess[Reply]) -> Task[Context]:
        """Dequeue a task for `worker`.

        The order of preference is the worker's open session, a session that no worker has open, and the longest queue.
        """
        session = worker.session
        if session is None or session not in self._queues:
            open_sessions = {other.session for other in self._workers}
            session = max(self._queues, key=lambda config: (config not in open_sessions, len(self._queues[config])))
        task = self._queues[session].popleft()
        self._opened_sessions.add(session)
        if not self._queues[session]:
            del self._queues[session]
        return task

    def __exit__(self, *error: object) -> None:
        for worker in self._workers:
            worker.kill()
        for thread in self._busy_threads.values():
            thread.join()
        for worker in self._workers:
            worker.close()
