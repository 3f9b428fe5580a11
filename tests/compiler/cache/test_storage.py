"""Tests for checksummed records and cache keys."""

import shutil
from collections.abc import Mapping

import pytest
from support import ROOT

from pallas_aot.compiler.cache.storage import load_checksummed, save_checksummed
from pallas_aot.ipc.dependency import Dependency
from pallas_aot.payloads.signatures import TensorSpec
from pallas_aot.registry.stores import CacheStore

RECORD = TensorSpec("f32", (8,))


@pytest.fixture
def store(tmp_path):
    """A store whose file "name" contains `RECORD`."""
    store = CacheStore(tmp_path)
    save_checksummed(store, "name", RECORD)
    return store


def test_load_checksummed_with_intact_file_returns_record(store):
    assert load_checksummed(store, "name", TensorSpec) == RECORD


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data.replace(b"[8]", b"[9]"), lambda data: data[:-1], lambda data: b""],
    ids=["edited", "truncated", "empty"],
)
def test_load_checksummed_with_corrupt_file_returns_none(store, corrupt):
    path = store.path / "name"
    path.write_bytes(corrupt(path.read_bytes()))
    assert load_checksummed(store, "name", TensorSpec) is None


@pytest.mark.parametrize("old_record", [{"stat.st_size:/python": "1"}, {"read:/file": 1}, ["read:/file"]])
def test_load_checksummed_with_record_in_other_format_returns_none(store, old_record):
    save_checksummed(store, "name", old_record)
    assert load_checksummed(store, "name", Mapping[Dependency, str]) is None


def test_cache_key_depends_on_package_source_code(project):
    def get_cache_key():
        return project.run_python(
            "from pallas_aot.compiler.cache.storage import *; print(compute_cache_key('builds'))"
        ).stdout

    installed_key = get_cache_key()
    shutil.copytree(ROOT / "pallas_aot", project.path / "pallas_aot")
    assert get_cache_key() == installed_key
    project.write("pallas_aot/compiler/worker/lowering/pipeline.py", "")
    assert get_cache_key() != installed_key
