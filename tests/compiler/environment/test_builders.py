"""Tests for the manifest's `builder`, and for the JAX that is installed when none is available."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CALL_SCRIPT_TEMPLATE,
    NEWEST_JAX,
    OLDEST_JAX,
    Project,
    format_tpu_target,
    get_builder_python,
    make_add_kernel_source,
    make_manifest,
    make_slow_case,
    requires_backend,
)
from support.package_servers import publish_wheel, write_wheel

from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.registry.lockfile import BuilderRequirement, LocalPin, LockedEnvironment, parse_locked_environment
from pallas_aot.registry.pointers import RevisionPointer

OFFLINE = {"UV_OFFLINE": "1", "UV_NO_CACHE": "1"}
BUILDER = f"builder: [jax=={OLDEST_JAX}, Pallas_AOT_test_amounts, {{no_deps: pallas_aot_test_needy}}]\n"


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    """Build a project with version 1 of `pallas_aot_test_amounts`, and then publish version 2."""
    project, index = Project(tmp_path_factory.mktemp("builder")), tmp_path_factory.mktemp("index")
    publish_wheel(index, "pallas_aot_test_amounts", "1.0", "N = 1")
    publish_wheel(index, "pallas_aot_test_needy", "1.0", metadata="Requires-Dist: pallas-aot-tests-lack-this\n")
    project.write(
        "kernel.py", make_add_kernel_source("N", "from pallas_aot_test_amounts import N\nimport pallas_aot_test_needy")
    ).write("kernels.yaml", BUILDER + make_manifest())
    project.write("pyproject.toml", '[tool.uv]\noverride-dependencies = ["numpy==1.0"]')
    with pytest.MonkeyPatch.context() as patch:
        # uv requests the packages in UV_INDEX from no other index, so the test packages never reach PyPI.
        patch.setenv("UV_INDEX", str(index))
        project.output = project.build().stderr
        publish_wheel(index, "pallas_aot_test_amounts", "2.0", "N = 2")
        yield project


@pytest.fixture
def project(built_project, tmp_path):
    return Project(shutil.copytree(built_project.path, tmp_path / "copy"))


def test_lockfile_has_versions_and_no_local_paths(built_project):
    lockfile = built_project.lock.read_text()
    assert "Installing" in built_project.output
    for line in (
        "asks pallas-aot-test-amounts",
        "asks pallas-aot-test-needy --no-deps",
        "needs python 3.11",
        "has pallas-aot-test-amounts==1.0",
        f"has jaxlib=={OLDEST_JAX}",
    ):
        assert f"\nbuilder {line}\n" in lockfile
    assert "/" not in lockfile
    assert "lack-this" not in lockfile


def test_lockfile_keeps_versions_until_manifest_excludes_them(project, tmp_path):
    lockfile = project.lock.read_text()
    assert "matches the lock" in project.build("--locked", env={"PALLAS_AOT_CACHE": str(tmp_path / "new")}).stdout
    project.build(env=OFFLINE)
    assert project.lock.read_text() == lockfile
    project.write(
        "kernels.yaml", BUILDER.replace("Pallas_AOT_test_amounts", "pallas_aot_test_amounts>1") + make_manifest()
    )
    assert "has no versions for this `builder`" in project.build("--locked", status=1).stderr
    assert "Cannot resolve" in project.build(env=OFFLINE, status=1).stderr
    digests = project.get_digests()
    project.build()
    assert "has pallas-aot-test-amounts==2.0" in project.lock.read_text()
    assert project.get_digests() != digests


def test_offline_build_reports_missing_builder(project, tmp_path):
    files_before = project.read_files()
    stderr = project.build(env=OFFLINE | {"PALLAS_AOT_CACHE": str(tmp_path / "new")}, status=1).stderr
    assert "Cannot install" in stderr
    assert "network" in stderr
    assert project.read_files() == files_before


def test_builder_uses_older_python_if_package_has_no_wheel_for_running_python(tmp_path):
    publish_wheel(tmp_path / "index", "pallas_aot_test_dated", "1.0", "N = 1", tag="cp311-none-any")
    project = Project(tmp_path / "project").write(
        "kernel.py", make_add_kernel_source("N", "from pallas_aot_test_dated import N")
    )
    project.write("kernels.yaml", f"builder: [jax=={OLDEST_JAX}, pallas_aot_test_dated]\n" + make_manifest())
    env = {"UV_INDEX": str(tmp_path / "index")}
    project.build(env=env)
    assert "Installing" not in project.build("--locked", env=OFFLINE | env).stderr


@pytest.mark.parametrize("source", ["process", make_slow_case("manifest")])
def test_pythonpath_cannot_override_locked_packages(project, source):
    (newer_packages,) = Path(get_builder_python(NEWEST_JAX)).parents[1].glob("lib/*/site-packages")
    project.write("src/pallas_aot_test_amounts.py", "N = 7").write("src/helper.py", "")
    (project.path / "src/jax").symlink_to(newer_packages / "jax")
    project.write("kernel.py", "import helper\n" + (project.path / "kernel.py").read_text())
    env = {"PYTHONPATH": str(project.path / "src")}
    if source == "manifest":
        project.write("kernels.yaml", f"env: {json.dumps(env)}\n{BUILDER}{make_manifest()}")

    stdout = project.build("--locked", env=env if source == "process" else {}).stdout

    assert "matches the lock" in stdout


@pytest.mark.slow
def test_pythonhome_does_not_reach_installed_builder(project):
    """The running interpreter's PYTHONHOME is wrong for a builder on another Python."""
    project.write("kernels.yaml", f"env: {{PYTHONHOME: /missing}}\n{BUILDER}{make_manifest()}")

    assert "matches the lock" in project.build("--locked").stdout


@pytest.mark.slow
def test_pythonpath_cannot_override_jaxlib_that_verify_installs(project):
    project.write("src/jaxlib/__init__.py", "raise ImportError('This is not the pinned jaxlib.')")
    project.write("kernels.yaml", BUILDER + make_manifest(targets=format_tpu_target("v6e"))).build()

    assert "1 passed" in project.run_cli("verify", env={"PYTHONPATH": str(project.path / "src")}).stdout


@pytest.mark.parametrize(
    ("function", "source"),
    [
        ("pytest:main", ""),
        ("kernel:f", "import pytest"),
        make_slow_case("kernel:f", "def f(x):\n    import pytest"),
    ],
)
def test_build_error_names_package_that_is_installed_only_outside_builder(project, function, source):
    project.write("kernel.py", source).write("kernels.yaml", BUILDER + make_manifest(function))

    stderr = project.build(status=1 if source else 2).stderr

    assert "The builder does not have the module pytest" in stderr
    assert "`builder`" in stderr


@pytest.mark.slow
def test_kernel_from_local_wheel_builds_with_lockfile(project):
    wheel = write_wheel(project.path / "wheels", "pallas_aot_test_kernels", "1.0", make_add_kernel_source(5))
    manifest = f"builder: [jax=={OLDEST_JAX}, wheels/{wheel.name}]\n" + make_manifest("pallas_aot_test_kernels:f")
    project.write("kernels.yaml", manifest).build()

    assert "matches the lock" in project.build("--locked", env=OFFLINE).stdout
    assert str(project.path) not in project.lock.read_text()


def test_python_option_overrides_manifest_builder(project):
    assert (
        "No module named 'pallas_aot_test_amounts'"
        in project.build("--python", get_builder_python(OLDEST_JAX), status=1).stderr
    )


@requires_backend
@pytest.mark.slow
def test_record_and_build_on_miss_use_manifest_builder(project):
    project.write("main.py", CALL_SCRIPT_TEMPLATE.format("", [8, 16]).replace("\n    ", "\n"))
    assert "1 of them new" in project.run_cli("record", "--", sys.executable, "main.py", env=OFFLINE).stderr
    project.run_python(CALL_SCRIPT_TEMPLATE.format(', on_miss="build", manifest="kernels.yaml"', [24]), env=OFFLINE)


@pytest.mark.parametrize(
    ("target", "jax"),
    [(format_tpu_target("v6e"), OLDEST_JAX), make_slow_case('{libtpu: "0.0.43", tpu: v6e}', "0.10.2")],
)
def test_build_without_jax_installs_release_for_targets(tmp_path, monkeypatch, target, jax):
    monkeypatch.delenv("PALLAS_AOT_PYTHON")
    monkeypatch.setenv("PALLAS_AOT_CACHE", str(tmp_path / "cache"))
    project = Project(tmp_path / "project").write_default_project(targets=target)
    assert f"JAX was not found. Installing jax=={jax}" in project.build().stderr
    assert f"jax={jax}" in project.lock.read_text()
    assert "builder" not in project.lock.read_text()
    assert "arith.addf" in project.run_cli("inspect", "k", "--mlir", env=OFFLINE).stdout


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("jax==0.99", "the newest is 0.12"),
        ("jax 0.12.1", "Invalid requirement"),
        ("--index-url=x", "Invalid requirement"),
        ("'mine @ https://me:secret@example.com/mine.zip'", "cannot store a URL requirement"),
        ("{nodeps: mine}", "Expected a requirement"),
    ],
)
def test_build_rejects_invalid_requirement_before_installing(tmp_path, item, cause):
    stderr = (
        Project(tmp_path)
        .write_default_project()
        .write("kernels.yaml", f"builder: [{item}]\n" + make_manifest())
        .build(status=2)
        .stderr
    )
    assert "kernels.yaml:1:11" in stderr
    assert cause in stderr
    assert "secret" not in stderr


NAMES = st.sampled_from(["jax", "tpu-inference", "no-deps", "a1"])
MARKERS = st.sampled_from(["", " ; sys_platform == 'win32'", " ; python_full_version < '3.13' and os_name != 'nt'"])
PINS = st.builds("{}=={}{}".format, NAMES, st.sampled_from(["1", "0.35.0.dev20261225", "2!1.0+cpu"]), MARKERS)
PATHS = st.text().filter(str.isprintable).map("./{}".format)
LOCAL_PINS = st.builds(LocalPin, PATHS, st.binary(min_size=32, max_size=32).map(bytes.hex))
REQUIREMENTS = st.builds(BuilderRequirement, PINS | NAMES | PATHS, st.booleans())


@given(st.lists(REQUIREMENTS), st.integers(10, 20), st.lists(PINS), st.lists(LOCAL_PINS))
def test_locked_environment_round_trips_through_lockfile(requirements, python, versions, local):
    pins = LockedEnvironment(tuple(requirements), python, tuple(versions), tuple(local))
    lockfile = RevisionPointer(BlobRef.from_content(b""), "\n".join([*pins.format_lines(), ""]))
    assert parse_locked_environment(RevisionPointer.from_bytes(lockfile.to_bytes(), "")) == pins


@pytest.mark.slow
def test_torch_xla_sources_are_downloaded_once_if_not_installed(tmp_path):
    signature = '{args: {x: "bf16[16, 256]", w: "i8[128, 256]", scalar: "f32[128]"}}'
    manifest = make_manifest(
        "pallas_aot.stock:quantized_matmul_int8", targets=format_tpu_target("v6e"), signatures=signature
    )
    project = Project(tmp_path / "project").write("kernels.yaml", manifest)
    program = "import sys; sys.modules['torch_xla'] = None; from pallas_aot.cli import main; main({})".format
    env = {"PALLAS_AOT_CACHE": str(tmp_path / "cache"), "PALLAS_AOT_PYTHON": get_builder_python(OLDEST_JAX)}
    assert "Installing torch_xla" in project.run_python(program(["build"]), env=env).stderr
    assert "Installing" not in project.run_python(program(["build", "--locked"]), env=env).stderr
