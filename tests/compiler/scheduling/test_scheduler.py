"""Unit tests of the job scheduler, the manifest inspection and the failure report. A stub replaces the worker pool."""

import collections
import sys

import pytest
from support import JAX_VERSION, V5E, V6E, format_tpu_target, make_manifest
from support.small_registries import FORMAT_1_DIRECTORY

from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.protocol import (
    Failure,
    Handshake,
    InspectRequest,
    Job,
    KernelInfo,
    KernelTarget,
    MissingFunctions,
    TracedEntry,
    TraceReply,
    TraceRequest,
    TranslateRequest,
)
from pallas_aot.compiler.scheduling.failures import SourceModifiedError, raise_failures
from pallas_aot.compiler.scheduling.inspection import inspect_manifest
from pallas_aot.compiler.scheduling.pool import TaskResult
from pallas_aot.compiler.scheduling.scheduler import Scheduler, SchedulerOptions
from pallas_aot.payloads.errors import BuildError, ManifestError, RegistryError
from pallas_aot.payloads.parameters import Parameter
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import CacheStore, open_store
from pallas_aot.registry.traversal import iter_signature_rows, list_revision_blobs

KEY = Signature({"x": "f32[8, 128]"}, {}).key
V5E_JOB = Job("k", Target.parse(V5E), KEY)
# v6e is the manifest's first TPU target, so the cpu target is translated from its trace.
V6E_JOB = Job("k", Target.parse(V6E), KEY)
CPU_JOB = Job("k", CPU, KEY)
KERNEL_TARGET = KernelTarget("k", V6E_JOB.target)
KERNEL_INFO = KernelInfo(
    parameters=(Parameter("x", "POSITIONAL_OR_KEYWORD"),),
    stock=None,
    jax=JAX_VERSION,
    frame=("kernel.py", 5),
    roles=("function",),
    grad=(),
    tolerance=None,
)
FAILURE = Failure("ValueError: invalid block size", ("kernel.py", 7))


class StubPool:
    """A `WorkerPool` that replies to each request with `results[type(request)]`, and records the requests."""

    def __init__(self, traced_entry):
        self.results = {InspectRequest: KERNEL_INFO, TraceRequest: traced_entry, TranslateRequest: traced_entry}
        self.depends_on_chip = False
        self.warnings = ()
        self.requests = []
        self.chips = []
        self._tasks = collections.deque()

    def start_workers(self, task_count):
        pass

    def get_handshake(self):
        return Handshake(JAX_VERSION, JAX_VERSION)

    def add_tasks(self, tasks):
        self._tasks.extend(tasks)

    def iter_results(self):
        while self._tasks:
            task = self._tasks.popleft()
            self.requests.append(task.request)
            self.chips.append(task.session.chip)
            reply = TraceReply(self.results[type(task.request)], {}, self.depends_on_chip, self.warnings)
            yield TaskResult(task.context, reply, "")

    def __exit__(self, *error):
        pass


class RecordingListener:
    def __init__(self):
        self.job_counts = []
        self.completions = []
        self.messages = []

    def on_start(self, job_count):
        self.job_counts.append(job_count)

    def on_job_done(self, job, has_failed):
        self.completions.append((job, has_failed))

    def on_message(self, text):
        self.messages.append(text)


@pytest.fixture
def traced_entry(monkeypatch, tmp_path):
    """An entry of the frozen registry, whose blobs are in an otherwise empty cache."""
    monkeypatch.setenv("PALLAS_AOT_CACHE", str(tmp_path / "cache"))
    revision = open_revision(open_store(FORMAT_1_DIRECTORY / "payloads"))
    for ref in list_revision_blobs(revision):
        CacheStore().write_blob(revision.store.read_blob(ref))
    return TracedEntry(next(iter(iter_signature_rows(revision))).entry, "mosaic")


@pytest.fixture
def pool(monkeypatch, traced_entry):
    stub = StubPool(traced_entry)
    monkeypatch.setattr("pallas_aot.compiler.scheduling.scheduler.WorkerPool", lambda *args, **options: stub)
    return stub


@pytest.fixture
def listener():
    return RecordingListener()


@pytest.fixture
def manifest(project):
    project.write("kernels.yaml", make_manifest(targets=f"cpu, {format_tpu_target('v6e', 'v5e')}"))
    return read_manifest(project.path / "kernels.yaml")


@pytest.fixture
def scheduler(manifest, pool, listener):
    with Scheduler(manifest, SchedulerOptions(sys.executable), listener) as scheduler:
        yield scheduler


def test_inspect_kernels_sends_inspect_request_once(scheduler, pool):
    results = [scheduler.inspect_kernels([KERNEL_TARGET]) for _ in range(2)]

    assert results == [{KERNEL_TARGET: KERNEL_INFO}] * 2
    assert list(map(type, pool.requests)) == [InspectRequest]


def test_inspect_kernels_failure_is_returned_and_does_not_affect_next_batch(scheduler, pool):
    pool.results[InspectRequest] = FAILURE

    assert scheduler.inspect_kernels([KERNEL_TARGET]) == {KERNEL_TARGET: FAILURE}
    assert scheduler.trace_jobs([V6E_JOB]).failures == {}


def test_trace_jobs_traces_duplicate_job_once(scheduler, listener, traced_entry):
    batch = scheduler.trace_jobs([V6E_JOB, V6E_JOB])

    assert batch.entries == {V6E_JOB: traced_entry}
    assert listener.job_counts == [1]
    assert listener.completions == [(V6E_JOB, False)]


@pytest.mark.parametrize(("fresh", "expected_misses"), [(False, []), (True, [V6E_JOB])])
def test_trace_jobs_uses_cache_of_earlier_scheduler_unless_fresh(manifest, pool, fresh, expected_misses):
    with Scheduler(manifest, SchedulerOptions(sys.executable)) as scheduler:
        scheduler.trace_jobs([V6E_JOB])

    with Scheduler(manifest, SchedulerOptions(sys.executable, fresh=fresh)) as scheduler:
        assert scheduler.trace_jobs([V6E_JOB]).cache_misses == expected_misses


def test_trace_jobs_failure_is_returned_and_not_cached(scheduler, pool, traced_entry):
    pool.results[TraceRequest] = FAILURE
    failed_batch = scheduler.trace_jobs([V6E_JOB])
    pool.results[TraceRequest] = traced_entry
    retried_batch = scheduler.trace_jobs([V6E_JOB])

    assert failed_batch.failures == {V6E_JOB: FAILURE}
    assert retried_batch.failures == {}
    assert retried_batch.cache_misses == [V6E_JOB]


def test_trace_jobs_failure_without_frame_gets_location_of_definition(scheduler, pool):
    scheduler.inspect_kernels([KERNEL_TARGET])
    pool.results[TraceRequest] = FAILURE._replace(frame=None)

    assert scheduler.trace_jobs([V6E_JOB]).failures[V6E_JOB].frame == KERNEL_INFO.frame


def test_trace_jobs_missing_function_is_failure(scheduler, pool):
    pool.results[TraceRequest] = MissingFunctions({"function": "No function f"}, None)

    assert scheduler.trace_jobs([V6E_JOB]).failures == {V6E_JOB: Failure("No function f")}


def test_trace_jobs_raises_registry_error_of_worker(scheduler, pool):
    pool.results[TraceRequest] = RegistryError("No space left on device")

    with pytest.raises(RegistryError, match="No space left"):
        scheduler.trace_jobs([V6E_JOB])


def test_trace_jobs_raises_if_source_was_modified(scheduler, monkeypatch):
    monkeypatch.setattr(scheduler.build_cache, "find_modified_paths", lambda: {"kernel.py"})

    with pytest.raises(SourceModifiedError, match=r"kernel\.py changed during the build"):
        scheduler.trace_jobs([V6E_JOB])


@pytest.mark.parametrize(("depends_on_chip", "expected_chips"), [(False, ["v6e"]), (True, ["v6e", "v5e"])])
def test_trace_jobs_shares_trace_between_chips_unless_it_depends_on_chip(
    scheduler, pool, depends_on_chip, expected_chips
):
    pool.depends_on_chip = depends_on_chip

    batch = scheduler.trace_jobs([V6E_JOB, V5E_JOB])

    assert batch.entries.keys() == {V6E_JOB, V5E_JOB}
    assert pool.chips == expected_chips


def test_trace_jobs_cpu_job_translates_new_tpu_trace(scheduler, pool, listener, traced_entry):
    scheduler.trace_jobs([CPU_JOB])

    assert pool.requests == [TraceRequest(KEY), TranslateRequest(KEY, traced_entry, use_reference=False)]
    assert listener.completions == [(CPU_JOB, False)]


def test_trace_jobs_cpu_job_reuses_cached_tpu_trace(scheduler, pool):
    scheduler.trace_jobs([V6E_JOB])
    scheduler.trace_jobs([CPU_JOB])

    assert list(map(type, pool.requests)) == [TraceRequest, TranslateRequest]


@pytest.mark.parametrize("jobs", [[CPU_JOB], [CPU_JOB, V6E_JOB]], ids=["cpu", "cpu and v6e"])
def test_trace_jobs_failed_tpu_trace_fails_only_requested_jobs(scheduler, pool, jobs):
    pool.results[TraceRequest] = FAILURE

    assert scheduler.trace_jobs(jobs).failures == dict.fromkeys(jobs, FAILURE)


def test_scheduler_logs_repeated_warning_once(scheduler, pool, listener):
    pool.warnings = ("UserWarning: deprecated",)

    scheduler.trace_jobs([CPU_JOB])

    assert listener.messages == ["UserWarning: deprecated"]


def test_inspect_manifest_returns_import_failure(scheduler, pool):
    pool.results[InspectRequest] = FAILURE

    assert inspect_manifest(scheduler, [KERNEL_TARGET]).failures == {KERNEL_TARGET: FAILURE}


def test_inspect_manifest_reports_missing_function_with_parameter_errors(scheduler, pool):
    parameters = (Parameter("other_name", "POSITIONAL_OR_KEYWORD"),)
    pool.results[InspectRequest] = MissingFunctions({"reference": "No function g"}, parameters)

    with pytest.raises(ManifestError, match="No function g") as caught:
        inspect_manifest(scheduler, [KERNEL_TARGET])

    assert "other_name" in str(caught.value)


def test_raise_failures_without_failures_returns():
    raise_failures({}, {})


def test_raise_failures_groups_targets_with_equal_failure():
    trace_failures = dict.fromkeys([V6E_JOB, V5E_JOB], Failure("Trace error"))

    with pytest.raises(BuildError) as caught:
        raise_failures({KernelTarget("other", CPU): Failure("Import error")}, trace_failures)

    assert str(caught.value).split("\n\n") == [
        f"k failed for {V5E} and {V6E}\n  x: f32[8, 128]\n  Trace error",
        "other failed for cpu\n  Import error",
        "3 builds failed. Nothing was changed.",
    ]
