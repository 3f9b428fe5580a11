"""Tests of how `WorkerPool` starts workers and assigns tasks. The workers are fakes that start no process."""

import threading

import pytest

from pallas_aot.compiler.scheduling.pool import Task, TaskResult, WorkerPool, get_default_worker_count

DEADLOCK_TIMEOUT_SECONDS = 60


class FakeWorker:
    """A substitute for `WorkerProcess`. A request is a function, which is called with the worker."""

    def __init__(self):
        self.session = None
        self.sessions = []  # The session of each request.
        self.timeouts = []
        self.killed = threading.Event()
        self.is_closed = False

    def get_handshake(self):
        return "handshake"

    def send_request(self, session, envelope):
        self.session = session
        self.sessions.append(session)
        self.timeouts.append(envelope.timeout)
        return envelope.request(self), f"output of {session}"

    def kill(self):
        self.killed.set()

    def close(self):
        self.is_closed = True


@pytest.fixture
def workers(monkeypatch):
    """The workers that pools have started during the test."""
    workers = []

    def start_worker(*_arguments):
        workers.append(FakeWorker())
        return workers[-1]

    monkeypatch.setattr("pallas_aot.compiler.scheduling.pool.WorkerProcess", start_worker)
    return workers


def make_pool(jobs, **options):
    return WorkerPool("python", "trace_session", env={}, jobs=jobs, **options)


def make_task(session, request=lambda worker: "reply", context=None):
    return Task(session, request, context)


def run_tasks(pool, *tasks):
    pool.add_tasks(tasks)
    return list(pool.iter_results())


def raise_error(_worker):
    raise RuntimeError("worker failed")


def test_pool_without_tasks_starts_no_worker(workers):
    assert run_tasks(make_pool(jobs=4)) == []
    assert workers == []


@pytest.mark.parametrize(("task_count", "expected_count"), [(1, 1), (2, 1), (3, 2), (100, 4)])
def test_start_workers_starts_one_per_two_tasks_up_to_limit(workers, task_count, expected_count):
    make_pool(jobs=4).start_workers(task_count)
    assert len(workers) == expected_count


def test_get_handshake_called_twice_starts_one_worker(workers):
    pool = make_pool(jobs=4)
    assert [pool.get_handshake(), pool.get_handshake()] == ["handshake", "handshake"]
    assert len(workers) == 1


@pytest.mark.usefixtures("workers")
def test_iter_results_returns_context_reply_and_output():
    results = run_tasks(make_pool(jobs=1), make_task("a", context="context"))
    assert results == [TaskResult("context", "reply", "output of a")]


def test_iter_results_sends_timeout_with_request(workers):
    run_tasks(make_pool(jobs=1, timeout=7), make_task("a"))
    assert workers[0].timeouts == [7]


@pytest.mark.usefixtures("workers")
def test_iter_results_with_single_task_runs_in_calling_thread():
    (result,) = run_tasks(make_pool(jobs=4), make_task("a", lambda worker: threading.current_thread()))
    assert result.reply is threading.current_thread()


def test_iter_results_with_interleaved_sessions_finishes_longest_queue_first(workers):
    run_tasks(make_pool(jobs=1), *map(make_task, "ababb"))
    assert workers[0].sessions == list("bbbaa")


def test_iter_results_with_two_workers_runs_tasks_concurrently(workers):
    barrier = threading.Barrier(2, timeout=DEADLOCK_TIMEOUT_SECONDS)
    results = run_tasks(make_pool(jobs=2), *[make_task("a", lambda worker: barrier.wait())] * 4)
    assert len(results) == 4
    assert [len(worker.sessions) for worker in workers] == [2, 2]


@pytest.mark.usefixtures("workers")
def test_iter_results_runs_task_added_during_iteration():
    pool = make_pool(jobs=1)
    pool.add_tasks([make_task("a", context="first")])
    results = pool.iter_results()
    next(results)
    pool.add_tasks([make_task("b", context="second")])
    assert [result.context for result in results] == ["second"]


@pytest.mark.usefixtures("workers")
@pytest.mark.parametrize("task_count", [1, 2], ids=["inline", "threaded"])
def test_iter_results_when_worker_raises_propagates_error(task_count):
    with make_pool(jobs=1) as pool, pytest.raises(RuntimeError, match="worker failed"):
        run_tasks(pool, *[make_task("a", raise_error)] * task_count)


@pytest.mark.parametrize(
    ("keeps_sessions", "jobs", "expected_sessions"),
    [(True, 4, ["abbb", "aaa"]), (True, 1, ["abababa"]), (False, 4, ["abababa"])],
)
def test_alternating_sessions_start_extra_worker_only_if_keeps_sessions_is_set(
    workers, keeps_sessions, jobs, expected_sessions
):
    pool = make_pool(jobs, keeps_sessions=keeps_sessions)
    for session in "abababa":
        run_tasks(pool, make_task(session))
    assert ["".join(worker.sessions) for worker in workers] == expected_sessions


def test_exit_with_busy_worker_kills_and_closes_all_workers(workers):
    kill_results = []

    def wait_for_kill(worker):
        kill_results.append(worker.killed.wait(DEADLOCK_TIMEOUT_SECONDS))

    with make_pool(jobs=2) as pool:
        pool.add_tasks([make_task("a", wait_for_kill), make_task("a"), make_task("a")])
        next(pool.iter_results())
    assert kill_results == [True]
    assert [worker.is_closed for worker in workers] == [True, True]


def test_limit_workers_closes_excess_workers_and_starts_no_more(workers):
    pool = make_pool(jobs=3)
    pool.start_workers(6)
    pool.limit_workers(1)
    run_tasks(pool, *[make_task("a")] * 6)
    assert [(worker.is_closed, len(worker.sessions)) for worker in workers] == [(False, 6), (True, 0), (True, 0)]


@pytest.mark.parametrize(("quota", "expected_count"), [(-1, 8), (150_000, 2)])
def test_default_worker_count_with_cgroup_v1_rounds_quota_up(tmp_path, monkeypatch, quota, expected_count):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr("pallas_aot.compiler.scheduling.pool._BYTES_PER_WORKER", 1)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text(str(quota))
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000")
    assert get_default_worker_count(tmp_path) == expected_count
