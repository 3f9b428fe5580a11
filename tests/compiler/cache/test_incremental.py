"""Tests that a build traces only the signatures whose dependencies have changed."""

import os
import re
import shutil
from pathlib import Path

import pytest
from support import (
    JAX_VERSION,
    Project,
    get_builder_python,
    make_add_kernel_source,
    make_manifest,
    make_slow_case,
    run_command,
)

TWO_KERNEL_MANIFEST = make_manifest() + """  other: {function: 'other:f', signatures: [{args: {x: "f32[8, 128]"}}]}\n"""


def count_traces(project, **options):
    """Build `project`, and return the number of signatures that were traced."""
    return int(re.search(r"(\d+) traced,", project.build(**options).stdout)[1])


def edit_preserving_size_and_mtime(path):
    original_status = path.stat()
    path.write_text(path.read_text().replace("1", "2"))
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))


def copy_native_module(directory):
    """Copy `_operand_flag_tests`, a small native module of NumPy, to `directory`."""
    environment = Path(get_builder_python(JAX_VERSION)).parents[1]
    (native_module,) = environment.glob("lib/*/site-packages/numpy/_core/_operand_flag_tests.*")
    shutil.copy(native_module, directory)


@pytest.mark.parametrize(
    ("preamble", "amount"), [("import helper", "helper.N"), make_slow_case("", "__import__('helper').N")]
)
def test_edit_with_same_size_and_mtime_retraces_only_importing_kernel(project, preamble, amount):
    project.write("kernel.py", make_add_kernel_source(amount, preamble)).write("helper.py", "N = 1")
    project.write("other.py", make_add_kernel_source(5)).write("kernels.yaml", TWO_KERNEL_MANIFEST)
    run_command(os.environ["PALLAS_AOT_PYTHON"], "-m", "compileall", "-q", project.path)
    assert count_traces(project) == 2
    assert count_traces(project) == 0
    original_digests = project.get_digests()

    edit_preserving_size_and_mtime(project.path / "helper.py")

    assert count_traces(project) == 1
    assert project.get_digests()["k", "cpu"] != original_digests["k", "cpu"]
    project.build("--locked")


@pytest.fixture(scope="module")
def trace_counts_by_change(tmp_path_factory):
    """The number of traced signatures after each of a series of changes to one project's configuration."""
    project = Project(tmp_path_factory.mktemp("configuration"))
    manifest = "env: A\n" + make_manifest()
    project.write_default_project().write("kernels.yaml", manifest).write("site/other-1.0.dist-info/METADATA", "")
    env = {"PYTHONPATH": str(project.path / "site"), "A": "1"}
    counts = {"first_build": count_traces(project, env=env)}
    counts["nothing"] = count_traces(project, env=env)
    counts["env"] = count_traces(project, env=env | {"A": "2"})
    (project.path / "site/other-1.0.dist-info").rename(project.path / "site/other-1.1.dist-info")
    counts["package_version"] = count_traces(project, env=env)
    project.write("kernels.yaml", manifest.replace("signatures: [", 'signatures: [{args: {x: "f32[16, 128]"}}, '))
    counts["added_signature"] = count_traces(project, env=env)
    project.write("kernels.yaml", "env: A\n" + make_manifest(extra="precision: high"))
    counts["settings"] = count_traces(project, env=env)
    return counts


@pytest.mark.parametrize("change", ["first_build", "env", "package_version", "added_signature", "settings"])
def test_build_after_configuration_change_traces_one_signature(trace_counts_by_change, change):
    assert trace_counts_by_change[change] == 1


def test_build_with_unchanged_configuration_traces_nothing(trace_counts_by_change):
    assert trace_counts_by_change["nothing"] == 0


def test_kernel_with_user_native_module_is_always_retraced(project):
    """A copy of a NumPy module acts as the user's native module. Inside NumPy, the same module is trusted."""
    copy_native_module(project.path)
    project.write("kernel.py", make_add_kernel_source(1, "import _operand_flag_tests"))
    project.write("other.py", make_add_kernel_source(1, "import numpy._core._operand_flag_tests"))
    project.write("kernels.yaml", TWO_KERNEL_MANIFEST)
    assert re.search(r"k is traced at every build.*the native module _operand_flag_tests", project.build().stdout)
    assert count_traces(project) == 1


@pytest.fixture(scope="module")
def native_library_outputs(tmp_path_factory):
    """The output of a build after each change to a project whose installed kernel uses native code."""
    project = Project(tmp_path_factory.mktemp("native"))
    native_calls = "import _operand_flag_tests, ctypes, os\nctypes.CDLL(None), os.path.exists('table.bin')"
    project.write("site-packages/native_wrapper.py", native_calls).write("site-packages/native-1.dist-info/a", "")
    project.write("site-packages/library.py", make_add_kernel_source(1, "import native_wrapper"))
    copy_native_module(project.path / "site-packages")
    project.write_default_project().write("kernel.py", "from library import f").write("table.bin", "1")
    env = {"PYTHONPATH": str(project.path / "site-packages")}
    outputs = {"first_build": project.build(env=env).stdout}
    outputs["nothing"] = project.build(env=env).stdout
    (project.path / "site-packages/native-1.dist-info").rename(project.path / "site-packages/native-2.dist-info")
    outputs["package_version"] = project.build(env=env).stdout
    outputs["queried_file"] = project.write("table.bin", "2").build(env=env).stdout
    project.write("kernel.py", "from library import f\nimport _operand_flag_tests")
    outputs["direct_import"] = project.build(env=env).stdout
    return outputs


def test_installed_native_module_without_change_stays_cached(native_library_outputs):
    assert "1 traced" in native_library_outputs["first_build"]
    assert "0 traced" in native_library_outputs["nothing"]


@pytest.mark.parametrize("change", ["package_version", "queried_file"])
def test_installed_native_module_after_change_is_retraced(native_library_outputs, change):
    assert "1 traced" in native_library_outputs[change]


def test_installed_native_module_imported_by_project_is_untracked(native_library_outputs):
    assert "traced at every build" in native_library_outputs["direct_import"]


@pytest.fixture(scope="module")
def private_cache_project(tmp_path_factory):
    """A built project with a cache of its own. Its interpreter appends a line to `starts.log` whenever it starts."""
    project = Project(tmp_path_factory.mktemp("private-cache"))
    script = f'#!/bin/sh\necho >> {project.path}/starts.log\nexec {get_builder_python(JAX_VERSION)} "$@"\n'
    project.write_default_project().write("python", script)
    (project.path / "python").chmod(0o755)
    project.cache_directory = tmp_path_factory.mktemp("cache")
    project.env = {"PALLAS_AOT_PYTHON": str(project.path / "python"), "PALLAS_AOT_CACHE": str(project.cache_directory)}
    project.build(env=project.env)
    return project


def test_cached_build_without_registry_restores_files_and_starts_no_worker(private_cache_project):
    project = private_cache_project
    original_files = project.read_files()
    shutil.rmtree(project.registry)
    (project.path / "starts.log").unlink()

    project.build(env=project.env)

    assert not (project.path / "starts.log").exists()
    assert project.read_files() == original_files


def test_build_with_corrupt_cached_blobs_retraces_to_same_files(private_cache_project):
    project = private_cache_project
    original_files = project.read_files()
    for blob_path in (project.cache_directory / "blobs").iterdir():
        blob_path.write_bytes(b"corrupt")
    (project.path / "starts.log").unlink(missing_ok=True)

    assert count_traces(project, env=project.env) == 1
    assert (project.path / "starts.log").read_text() == "\n"
    assert project.read_files() == original_files


def test_only_option_keeps_entries_of_other_kernels(project):
    project.write_default_project().write("other.py", make_add_kernel_source(5))
    project.write("kernels.yaml", TWO_KERNEL_MANIFEST).build()
    original_digests = project.get_digests()

    project.write("kernel.py", make_add_kernel_source(2)).write("other.py", "broken").build("--only", "k")

    digests = project.get_digests()
    assert digests["k", "cpu"] != original_digests["k", "cpu"]
    assert digests["other", "cpu"] == original_digests["other", "cpu"]


def test_only_option_with_misspelled_kernel_suggests_name(project):
    project.write("kernels.yaml", TWO_KERNEL_MANIFEST)
    assert "Did you mean other?" in project.build("--only", "othr", status=2).stderr
