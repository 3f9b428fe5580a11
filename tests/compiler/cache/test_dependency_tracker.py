"""Tests of the dependencies that `DependencyTracker` records for calls of the standard library."""

import json
import os
import sys
import types

import pytest
from support import JAX_VERSION, NEWEST_JAX, ROOT, Project, get_builder_python, run_command

from pallas_aot.compiler.worker.isolation import dependency_tracker
from pallas_aot.compiler.worker.isolation.dependency_tracker import list_environment_dependencies
from pallas_aot.ipc.dependency import Dependency

# A tracker cannot be uninstalled, so the script imports each module that `sys.argv` names in a fork of its own.
TRACKING_SCRIPT = """
    import glob, importlib.metadata, json, linecache, os, pathlib, shutil, sys
    from pallas_aot.compiler.worker.isolation.dependency_tracker import DependencyTracker

    # `os.statx` needs Python 3.15 and a recent C library, so other interpreters get a stub.
    vars(os).setdefault("statx", lambda path, mask: None)
    for module in sys.argv[1:]:
        if not os.fork():
            tracker = DependencyTracker()
            __import__(module)
            fingerprints = tracker.take_new_dependencies()
            print(json.dumps([[item.kind, item.path, fingerprint] for item, fingerprint in fingerprints.items()]))
            sys.stdout.flush()
            os._exit(0)
        assert os.wait()[1] == 0, module
"""
IMPORTS = "import glob, importlib.metadata, linecache, os, shutil\nfrom pathlib import Path\n"
FILE_TYPE_QUERIES = [
    "import data.module",
    "os.path.exists('data/file'), os.path.isfile('data/file'), os.path.isdir('data')",
    "os.path.islink('data/link'), os.path.lexists('data/link'), os.path.realpath('data/link')",
    "Path('data/file').exists(), Path('data/file').is_file(), Path('data').is_dir(), Path('data').is_fifo()",
    "Path('data/link').is_symlink(), Path('data/link').resolve()",
    "Path('data/file').read_text(), list(Path('data').iterdir()), os.listdir('data')",
    "[list(Path('data').glob(pattern)) for pattern in ('*', 'file', '**/*', '*/')], list(Path('.').rglob('file'))",
    "list(os.walk('data'))",
    "glob.glob('data/**', recursive=True), glob.glob('data/file'), glob.glob('data/')",
    "linecache.getlines('data/file'), linecache.checkcache(), list(importlib.metadata.distributions())",
    "os.makedirs('data', exist_ok=True), Path('data').mkdir(exist_ok=True), shutil.which('data/file')",
]
METADATA_QUERIES = [
    "assert type(os.stat('data/file')) is os.stat_result",
    "assert type(os.lstat('data/file')) is os.stat_result",
    "with open('data/file') as file: assert type(os.fstat(file.fileno())) is os.stat_result",
    "assert {type(entry) for entry in os.scandir('data')} == {os.DirEntry}",
    "os.stat('data/file').st_size",
    "os.path.getsize('data/file')",
    "os.path.getmtime('data/file')",
    "os.path.getctime('data/file')",
    "Path('data/file').stat()",
    "Path('data/file').lstat()",
    "def exists(path): return os.stat(path)\nexists('data/file')",
]
INODE_QUERIES = ["os.path.samefile('data/file', 'data')", "Path('data/file').samefile('data')"]
UNTRACKED_QUERIES = [
    "os.statx('data/file', 0)",
    "os.path.getatime('data/file')",
    "def get_time(status): return status.st_atime\nget_time(os.stat('data/file'))",
    "os.stat('output'), Path('output/file').write_text('')",
    "Path('output/file').write_text(''), os.listdir('output')",
]


@pytest.fixture(scope="module", params=["runtime", JAX_VERSION, pytest.param(NEWEST_JAX, marks=pytest.mark.slow)])
def dependencies_by_query(request, tmp_path_factory):
    """The kind, path and fingerprint of each query's dependencies. pathlib and glob differ between Python versions."""
    python = sys.executable if request.param == "runtime" else get_builder_python(request.param)
    if python == sys.executable and sys.version_info < (3, 11):
        pytest.skip("No supported JAX runs on this Python")
    project = Project(tmp_path_factory.mktemp("tracker").resolve())
    for name in "data/file", "data/module.py", "output/file":
        project.write(name, "")
    (project.path / "data/link").symlink_to("file")
    queries = [*FILE_TYPE_QUERIES, *METADATA_QUERIES, *INODE_QUERIES, *UNTRACKED_QUERIES]
    modules = [f"query_{index}" for index in range(len(queries))]
    for module, query in zip(modules, queries):
        project.write(f"{module}.py", IMPORTS + query)
    project.write("main.py", TRACKING_SCRIPT)
    output = run_command(python, "main.py", *modules, cwd=project.path, env={"PYTHONPATH": str(ROOT)}).stdout
    return dict(zip(queries, map(json.loads, output.splitlines()), strict=True))


def get_metadata_file_names(dependencies):
    return {os.path.basename(path) for kind, path, _ in dependencies if kind in ("stat", "lstat")}


def get_untracked_paths(dependencies):
    return [path for _, path, fingerprint in dependencies if fingerprint == "untracked"]


@pytest.mark.parametrize("query", FILE_TYPE_QUERIES)
def test_tracker_for_file_type_query_records_no_metadata(dependencies_by_query, query):
    assert get_metadata_file_names(dependencies_by_query[query]) == set()


@pytest.mark.parametrize("query", METADATA_QUERIES)
def test_tracker_for_metadata_query_records_metadata(dependencies_by_query, query):
    if "fstat" in query and sys.platform != "linux":
        pytest.skip("Only Linux resolves a file descriptor")
    assert "file" in get_metadata_file_names(dependencies_by_query[query])
    assert get_untracked_paths(dependencies_by_query[query]) == []


@pytest.mark.parametrize("query", INODE_QUERIES)
def test_tracker_for_samefile_records_inodes_instead_of_metadata(dependencies_by_query, query):
    dependencies = dependencies_by_query[query]
    assert {os.path.basename(path) for kind, path, _ in dependencies if kind == "inode"} == {"file", "data"}
    assert get_metadata_file_names(dependencies) == set()


@pytest.mark.parametrize("query", UNTRACKED_QUERIES)
def test_tracker_for_query_without_stable_fingerprint_records_untracked_dependency(dependencies_by_query, query):
    assert get_untracked_paths(dependencies_by_query[query])


@pytest.mark.parametrize("name", ["hook.pth", "hook.start"])
def test_environment_dependencies_include_content_of_startup_file(tmp_path, monkeypatch, name):
    (tmp_path / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    # The modules of the test process are hidden, because reading an attribute of a lazy module would import it.
    monkeypatch.setattr(dependency_tracker, "sys", types.SimpleNamespace(**vars(sys) | {"modules": {}}))
    assert Dependency("read", str(tmp_path / name)) in list_environment_dependencies()
