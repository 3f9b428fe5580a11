"""Tests of fingerprints, and of the sets that compare them."""

import os
import subprocess

import pytest

from pallas_aot.compiler.cache.dependencies import (
    MISSING,
    UNTRACKED,
    ChangeDetector,
    DependencySet,
    compute_fingerprint,
)
from pallas_aot.ipc.dependency import Dependency

SETUP_SCRIPT = "echo 1 > file; touch -d 2001-01-01 file; mkdir directory; touch directory/entry; ln -s file link"
SAME_SIZE_AND_MTIME_EDIT = "echo 2 > file; touch -d 2001-01-01 file"


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """A function that runs a shell script in the working directory, which has the files of `SETUP_SCRIPT`."""

    def run_script(script):
        subprocess.run(["sh", "-ec", script], check=True)

    monkeypatch.chdir(tmp_path)
    run_script(SETUP_SCRIPT)
    return run_script


@pytest.mark.parametrize(
    ("dependency", "script"),
    [
        (Dependency("read", "file"), SAME_SIZE_AND_MTIME_EDIT),
        (Dependency("read", "link"), "echo 2 > file"),
        (Dependency("exists", "new"), "touch new"),
        (Dependency("exists", "file"), "rm file; mkdir file"),
        (Dependency("exists", "file"), "rm file; mkfifo file"),
        (Dependency("link", "link"), "ln -sf ./file link"),
        (Dependency("list", "directory"), "touch directory/new"),
        (Dependency("list", "directory"), "rm directory/entry; mkfifo directory/entry"),
        (Dependency("packages", "."), "mkdir new-1.0.dist-info"),
        (Dependency("size", "file"), "echo 10 > file"),
        (Dependency("stat", "file"), "echo 10 > file; touch -d 2001-01-01 file"),
        (Dependency("inode", "link"), "ln -sf directory link"),
        (Dependency("stat", "file"), "chmod +x file"),
        (Dependency("stat", "file"), "ln file hard_link"),
        (Dependency("stat", "link"), "touch file"),
        (Dependency("lstat", "link"), "ln -sf directory link"),
        (Dependency("access", "file", os.X_OK), "chmod +x file"),
    ],
    ids=str,
)
def test_fingerprint_after_relevant_change_differs(run_script, dependency, script):
    original_fingerprint = compute_fingerprint(dependency)
    run_script(script)
    assert compute_fingerprint(dependency) != original_fingerprint


@pytest.mark.parametrize(
    ("dependency", "script"),
    [
        (Dependency("read", "file"), "cp file copy; mv copy file"),
        (Dependency("exists", "file"), "echo 10 > file; chmod +x file"),
        (Dependency("list", "directory"), "echo 1 > directory/entry; mkdir directory/__pycache__"),
        (Dependency("packages", "."), "touch module.py"),
        (Dependency("size", "file"), "touch file"),
        (Dependency("inode", "directory"), "touch directory/new"),
        (Dependency("stat", "file"), "cat file > /dev/null"),
        (Dependency("lstat", "link"), "touch file"),
    ],
    ids=str,
)
def test_fingerprint_after_irrelevant_change_is_equal(run_script, dependency, script):
    original_fingerprint = compute_fingerprint(dependency)
    run_script(script)
    assert compute_fingerprint(dependency) == original_fingerprint


def test_stat_fingerprint_of_installed_directory_ignores_bytecode(run_script):
    run_script("mkdir -p site-packages/library; touch -d 2001-01-01 site-packages/library")
    dependency = Dependency("stat", os.path.abspath("site-packages/library"))
    original_fingerprint = compute_fingerprint(dependency)
    run_script("mkdir site-packages/library/__pycache__")
    assert compute_fingerprint(dependency) == original_fingerprint


@pytest.mark.parametrize("kind", ["read", "stat", "lstat"])
def test_fingerprint_of_device_is_untracked(kind):
    assert compute_fingerprint(Dependency(kind, os.devnull)) == UNTRACKED


@pytest.mark.parametrize("name", ["missing", "null\0byte"])
def test_fingerprint_of_inaccessible_path_is_missing(tmp_path, name):
    assert compute_fingerprint(Dependency("read", str(tmp_path / name))) == MISSING


def test_is_up_to_date_with_untracked_dependency_is_false():
    assert not DependencySet.from_paths("untracked", ["a subprocess"]).is_up_to_date(compute_fingerprint)


def test_find_modified_paths_after_edit_returns_edited_path(run_script):
    dependencies = DependencySet.from_paths("read", ["file", "directory/entry"])
    run_script(SAME_SIZE_AND_MTIME_EDIT)
    assert dependencies.find_modified_paths(compute_fingerprint) == {"file"}


def test_find_modified_paths_after_reverted_edit_returns_path_that_was_read_twice(run_script):
    dependencies = DependencySet.from_paths("read", ["file"])
    run_script("echo 2 > file")
    dependencies.merge(DependencySet.from_paths("read", ["file"]).fingerprints)
    run_script("echo 1 > file")
    assert dependencies.find_modified_paths(compute_fingerprint) == {"file"}


def test_find_modified_paths_with_subprocess_ignores_created_file(run_script):
    dependencies = DependencySet.from_paths("read", ["file", "new"])
    dependencies.merge({Dependency("untracked", "a subprocess"): UNTRACKED})
    run_script("echo 2 > file; touch new")
    assert dependencies.find_modified_paths(compute_fingerprint) == {"file"}


def test_directory_mtime_change_is_cache_miss_but_not_modification(run_script):
    dependencies = DependencySet.from_paths("stat", ["directory", "file"])
    run_script("touch -d 2002-01-01 directory file")
    current_fingerprints = DependencySet.from_paths("stat", ["directory", "file"]).fingerprints
    assert Dependency("stat", "directory") in dependencies.find_outdated_dependencies(compute_fingerprint)
    assert dependencies.find_modified_paths(compute_fingerprint) == {"file"}
    assert dependencies.find_conflicting_paths(current_fingerprints) == {"file"}


def test_find_conflicting_paths_ignores_equal_new_and_untracked_fingerprints():
    def make_fingerprints(**fingerprints):
        return {Dependency("read", path): fingerprint for path, fingerprint in fingerprints.items()}

    recorded = DependencySet(make_fingerprints(equal="1", different="1", was_untracked=UNTRACKED, is_untracked="1"))
    observed = make_fingerprints(equal="1", different="2", was_untracked="2", is_untracked=UNTRACKED, new="2")
    assert recorded.find_conflicting_paths(observed) == {"different"}


def test_change_detector_on_second_check_skips_installed_files(run_script):
    run_script("mkdir site-packages; touch site-packages/library.py")
    dependencies = DependencySet.from_paths("read", ["file", os.path.abspath("site-packages/library.py")])
    detector = ChangeDetector()
    assert detector.find_modified_paths(dependencies) == set()
    run_script("echo 2 | tee file > site-packages/library.py")
    assert detector.find_modified_paths(dependencies) == {"file"}
