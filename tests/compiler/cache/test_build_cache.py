"""Tests of `BuildCache`: its hits, its misses and their logged reasons. No test starts a worker."""

import logging
import logging.handlers

import pytest
from support import format_tpu_target, make_manifest

from pallas_aot.compiler.cache import build_cache
from pallas_aot.compiler.cache.build_cache import BuildCache
from pallas_aot.compiler.cache.storage import compute_cache_key, save_checksummed
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.compiler.protocol import Job, TracedEntry
from pallas_aot.ipc.dependency import Dependency
from pallas_aot.payloads.artifacts import Artifact, MosaicCallList, Program
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.tables import Entry
from pallas_aot.payloads.targets import CPU
from pallas_aot.registry.stores import CacheStore

JOB = Job("k", CPU, Signature({"x": "f32[8, 128]"}, {}).key)
OTHER_JOB = JOB._replace(key=Signature({"x": "f32[16, 128]"}, {}).key)
MODULE_BYTES = b"module"
NEVER_BUILT = "the signature was never built from the current sources"


class CacheHarness:
    """A project and a store, with methods that use a `BuildCache` in the way that the scheduler does."""

    def __init__(self, project):
        self.project = project.write("kernel.py", "1").write(
            "kernels.yaml", "targets: cpu\nkernels: {k: {function: 'kernel:f'}}"
        )
        self.store = CacheStore(project.path / "cache")
        self.builder = "python"

    def read_manifest(self):
        return read_manifest(self.project.path / "kernels.yaml")

    def get_cache_key(self, kernel):
        return compute_cache_key("builds", self.read_manifest().kernels[kernel].settings, self.builder)

    def open_cache(self, *, fresh=False):
        return BuildCache(self.store, self.read_manifest(), self.get_cache_key, fresh=fresh)

    def put_entry(self, cache, job=JOB, extra_dependencies=()):
        """Add an entry that depends on kernel.py to `cache`, as if a worker had traced `job`."""
        cache.mark_dirty()
        cache.record_dependencies("k", [Dependency("read", str(self.project.path / "kernel.py")), *extra_dependencies])
        program = Program(self.store.write_blob(MODULE_BYTES), MosaicCallList([]))
        artifact = self.store.write_blob(encode_json(Artifact("plain", program, (), 0)))
        entry = TracedEntry(Entry(artifact, None), "plain")
        cache.put_traced_entry(job, entry)
        return entry

    def save_entry(self, job=JOB, extra_dependencies=()):
        cache = self.open_cache()
        entry = self.put_entry(cache, job, extra_dependencies)
        cache.save()
        return entry

    def corrupt_module_blob(self):
        (path,) = [path for path in (self.store.path / "blobs").iterdir() if path.read_bytes() == MODULE_BYTES]
        path.write_bytes(b"corrupt")


@pytest.fixture
def harness(project, monkeypatch):
    monkeypatch.chdir(project.path)  # Paths in messages are relative to the working directory.
    return CacheHarness(project)


@pytest.fixture
def log_records():
    """The records that the build cache logs at the INFO level during the test."""
    logger = logging.getLogger("pallas_aot.compiler.cache.build_cache")
    handler = logging.handlers.BufferingHandler(capacity=100)
    original_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield handler.buffer
    logger.setLevel(original_level)
    logger.removeHandler(handler)


@pytest.fixture
def assert_miss(harness, log_records):
    """A function that asserts that a job misses in a new cache, and that one line gives the expected reason."""

    def assert_miss(expected_reason, job=JOB, **options):
        assert harness.open_cache(**options).get_intact_entries([job]) == {}
        expected_message = f"Cache miss for k on cpu ({Signature.from_key(job.key)}): {expected_reason}."
        assert [record.getMessage() for record in log_records] == [expected_message]

    return assert_miss


def test_lookup_with_unchanged_sources_hits_and_logs_nothing(harness, log_records):
    entry = harness.save_entry()
    assert harness.open_cache().get_intact_entries([JOB]) == {JOB: entry}
    assert log_records == []


def test_lookup_of_subset_of_programs_hits_entry_with_all_programs(harness):
    entry = harness.save_entry()
    assert harness.open_cache().get_traced_entry(JOB._replace(scope="call")) == entry


def test_lookup_of_all_programs_misses_entry_with_subset_of_programs(harness, assert_miss):
    harness.save_entry(JOB._replace(scope="call"))
    assert_miss(NEVER_BUILT)


def test_lookup_in_empty_store_logs_never_built(assert_miss):
    assert_miss(NEVER_BUILT)


@pytest.mark.parametrize("source", ["1", "2"], ids=["unchanged", "edited"])
def test_lookup_of_new_signature_logs_never_built(harness, assert_miss, source):
    harness.save_entry()
    harness.project.write("kernel.py", source)
    assert_miss(NEVER_BUILT, OTHER_JOB)


def test_lookup_after_edit_logs_changed_file(harness, assert_miss):
    harness.save_entry()
    harness.project.write("kernel.py", "2")
    assert_miss("kernel.py changed")


def test_lookup_after_many_edits_logs_count_of_unlisted_files(harness, assert_miss):
    names = ["a", "b", "c", "d", "e"]
    harness.save_entry(extra_dependencies=[Dependency("exists", str(harness.project.path / name)) for name in names])
    for name in names:
        harness.project.write(name, "")
    assert_miss("a, b and c (and 2 more) changed")


def test_lookup_with_untracked_dependency_logs_dependency(harness, assert_miss):
    harness.save_entry(extra_dependencies=[Dependency("untracked", "a subprocess")])
    assert_miss("the kernel has an untracked dependency: a subprocess")


def test_cache_miss_after_settings_change_logs_that_settings_changed(harness, assert_miss):
    harness.save_entry()
    harness.project.write("kernels.yaml", "targets: cpu\nkernels: {k: {function: 'kernel:f', precision: high}}")
    assert_miss("the kernel's settings changed")


def test_cache_miss_after_interpreter_change_logs_that_builder_changed(harness, assert_miss):
    harness.save_entry()
    harness.builder = "other-python"
    assert_miss("the builder or its import path changed")


def test_cache_miss_after_upgrade_logs_that_pallas_aot_changed(harness, assert_miss, monkeypatch):
    harness.save_entry()
    monkeypatch.setattr(build_cache, "hash_package_sources", lambda: "upgraded")
    monkeypatch.setattr("pallas_aot.compiler.cache.storage.hash_package_sources", lambda: "upgraded")
    assert_miss("pallas-aot changed")


def test_cache_miss_logs_corrupt_blob_as_reason(harness, assert_miss):
    harness.save_entry()
    harness.corrupt_module_blob()
    assert_miss("a cached blob is missing or corrupt")


def test_cache_file_in_old_format_is_logged_as_missing_or_corrupt(harness, assert_miss):
    harness.save_entry()
    old_record = {"fingerprints": {"stat.st_size:/python": "1"}, "kernel_infos": {}, "traces": {}, "runs": {}}
    save_checksummed(harness.store, harness.get_cache_key("k"), old_record)
    assert_miss("the kernel's cache file is missing or corrupt")


def test_lookup_with_fresh_option_logs_that_cache_is_ignored(harness, assert_miss):
    harness.save_entry()
    assert_miss("a fresh build ignores the cache", fresh=True)


def test_repeated_lookup_logs_each_signature_once(harness, log_records):
    cache = harness.open_cache()
    for _ in range(2):
        cache.get_intact_entries([JOB, OTHER_JOB, JOB])
    assert [record.levelno for record in log_records] == [logging.INFO, logging.INFO]


def test_cache_miss_is_not_logged_for_tpu_target_traced_only_for_cpu(harness, log_records):
    harness.open_cache().get_intact_entries([JOB._replace(target=harness.read_manifest().cpu_model)])
    assert log_records == []


def test_cache_miss_is_logged_for_tpu_target_listed_with_cpu(harness, log_records):
    harness.project.write("kernels.yaml", make_manifest(targets=f"cpu, {format_tpu_target('v6e')}"))
    harness.open_cache().get_intact_entries([JOB._replace(target=harness.read_manifest().cpu_model)])
    assert len(log_records) == 1


def test_lookup_after_corrupt_blob_is_rewritten_hits(harness):
    harness.save_entry()
    harness.corrupt_module_blob()
    cache = harness.open_cache()
    assert cache.get_intact_entries([JOB]) == {}
    entry = harness.put_entry(cache)
    assert cache.get_intact_entries([JOB]) == {JOB: entry}


def test_save_after_edit_during_trace_writes_nothing(harness):
    cache = harness.open_cache()
    harness.put_entry(cache)
    harness.project.write("kernel.py", "2")
    cache.save()
    harness.project.write("kernel.py", "1")
    assert harness.open_cache().get_traced_entry(JOB) is None


def test_refresh_after_other_process_saves_merges_entry(harness):
    cache = harness.open_cache()
    assert cache.get_traced_entry(JOB) is None
    entry = harness.save_entry()
    cache.refresh("k")
    assert cache.get_traced_entry(JOB) == entry
