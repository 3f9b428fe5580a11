"""Wheels and project directories in the manifest's `builder`."""

import hashlib
import shutil

import pytest
from support import Project, package_servers
from support.package_servers import (
    PRIVATE_PACKAGE,
    get_origin,
    get_requested_paths,
    install_builder,
    write_lockfile,
    write_wheel,
)

from pallas_aot import LockError, ManifestError, MissingDependencyError

public_index, private_index = package_servers.public_index, package_servers.private_index
LOCAL_PACKAGE = "pallas_aot_test_local"
WHEEL = f"wheels/{LOCAL_PACKAGE}-1.0-py3-none-any.whl"
# A build backend with no requirements. Its wheels differ in their time stamps and in the name of their generator.
BACKEND = f"""
    import os, pathlib, tarfile, zipfile

    def build_sdist(directory, config_settings=None):
        with tarfile.open(f"{{directory}}/{LOCAL_PACKAGE}-1.0.tar.gz", "w:gz") as archive:
            archive.add(".", "{LOCAL_PACKAGE}-1.0")
        return "{LOCAL_PACKAGE}-1.0.tar.gz"

    def build_wheel(directory, config_settings=None, metadata_directory=None):
        name, info = "{LOCAL_PACKAGE}-1.0-py3-none-any.whl", "{LOCAL_PACKAGE}-1.0.dist-info"
        requirements = "".join(f"Requires-Dist: {{line}}\\n" for line in open("requirements.txt").read().split())
        with zipfile.ZipFile(f"{{directory}}/{{name}}", "w") as wheel:
            for path in filter(os.path.isfile, pathlib.Path("src").rglob("*")):
                wheel.write(path, path.relative_to("src"))
            metadata = f"Metadata-Version: 2.1\\nName: {LOCAL_PACKAGE}\\nVersion: 1.0\\n{{requirements}}"
            wheel.writestr(f"{{info}}/METADATA", metadata)
            header = f"Wheel-Version: 1.0\\nGenerator: {{os.getpid()}}\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n"
            wheel.writestr(f"{{info}}/WHEEL", header)
            wheel.writestr(f"{{info}}/RECORD", "")
        return name
"""


def write_library(directory, origin="first", requirements=""):
    library = Project(directory).write("backend.py", BACKEND).write("requirements.txt", requirements)
    library.write("pyproject.toml", '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]')
    return library.write(f"src/{LOCAL_PACKAGE}/__init__.py", f"ORIGIN = {origin!r}")


def test_wheel_is_locked_by_relative_path_and_digest(project, public_index):
    wheel = write_wheel(
        project.path / "wheels", LOCAL_PACKAGE, "1.0", "ORIGIN = 'wheel'", f"Requires-Dist: {PRIVATE_PACKAGE}\n"
    )

    builder = install_builder(project, WHEEL)

    assert (get_origin(builder, LOCAL_PACKAGE), get_origin(builder)) == ("wheel", "public")
    assert builder.locked_environment.format_lines() == [
        f"builder asks ./{WHEEL}",
        "builder asks jax==0.7.1",
        "builder needs python 3.11",
        "builder has jax==0.7.1",
        "builder has pallas-aot-test-private==1.0",
        f"builder local sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()} ./{WHEEL}",
    ]
    assert not any("local" in path for path in get_requested_paths(public_index))


@pytest.mark.parametrize("kind", ["wheel", "directory"])
def test_edit_of_local_package_fails_locked_build_and_updates_normal_build(project, public_index, kind):
    def write_package(origin):
        if kind == "wheel":
            write_wheel(project.path / "wheels", LOCAL_PACKAGE, "1.0", f"ORIGIN = {origin!r}")
            return f"./{WHEEL}"
        write_library(project.path / "my lib#1", origin)
        return "./my lib#1"

    path = write_package("first")
    write_lockfile(project, install_builder(project, path).locked_environment)
    assert get_origin(install_builder(project, path, locked=True), LOCAL_PACKAGE) == "first"

    write_package("other")

    with pytest.raises(LockError, match=f"{path} has changed"):
        install_builder(project, path, locked=True)
    assert get_origin(install_builder(project, path), LOCAL_PACKAGE) == "other"


def test_directory_has_same_digest_in_another_checkout(project, public_index, tmp_path, monkeypatch):
    write_library(project.path / "lib")
    write_lockfile(project, install_builder(project, "lib/").locked_environment)
    clone = Project(shutil.copytree(project.path, tmp_path / "clone", copy_function=shutil.copy))
    clone.write("lib/notes.txt", "Not part of the package.")
    monkeypatch.setenv("PALLAS_AOT_CACHE", str(tmp_path / "other-cache"))

    assert get_origin(install_builder(clone, "./lib", locked=True), LOCAL_PACKAGE) == "first"


def test_unchanged_directory_is_not_built_again(project, public_index):
    write_library(project.path)
    write_lockfile(project, install_builder(project, ".").locked_environment)
    messages = []

    install_builder(project.write("payloads/CURRENT", "output"), ".", log=messages.append)

    assert messages == []


@pytest.mark.slow
def test_directory_digest_omits_lockfile_and_registry_in_package_data(tmp_path, public_index):
    write_library(tmp_path / "library")
    project = Project(tmp_path / "library" / "src" / LOCAL_PACKAGE)
    write_lockfile(project, install_builder(project, "../..").locked_environment)
    project.write("payloads/CURRENT", "output").write("../../README.md", "An edit that builds the wheel again.")

    assert get_origin(install_builder(project, "../..", locked=True), LOCAL_PACKAGE) == "first"


@pytest.mark.slow
def test_requirement_added_to_local_project_is_installed(project, public_index):
    write_library(project.path / "lib")
    write_lockfile(project, install_builder(project, "./lib").locked_environment)
    write_library(project.path / "lib", requirements=PRIVATE_PACKAGE)

    assert get_origin(install_builder(project, "./lib")) == "public"


@pytest.mark.slow
def test_build_requirement_comes_from_index_of_project(tmp_path, project, public_index, private_index):
    pyproject = write_library(tmp_path / "lib").path / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace("[]", f'["{PRIVATE_PACKAGE}"]'))
    project.write("uv.toml", f'index-url = "{private_index.url}"')

    assert get_origin(install_builder(project, "../lib"), LOCAL_PACKAGE) == "first"
    assert get_requested_paths(public_index) == []


@pytest.mark.slow
def test_edited_local_project_is_reinstalled_offline(project, public_index, monkeypatch):
    write_library(project.path / "lib", requirements=PRIVATE_PACKAGE)
    write_lockfile(project, install_builder(project, "./lib").locked_environment)
    write_library(project.path / "lib", "other", requirements=PRIVATE_PACKAGE)
    monkeypatch.setenv("UV_OFFLINE", "1")

    assert get_origin(install_builder(project, "./lib"), LOCAL_PACKAGE) == "other"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("item", "expected"), [(f"'{WHEEL}[more]'", True), (WHEEL, False), (f"{{no_deps: '{WHEEL}[more]'}}", False)]
)
def test_local_package_takes_extras_and_no_deps(project, public_index, item, expected):
    metadata = f"Provides-Extra: more\nRequires-Dist: {PRIVATE_PACKAGE} ; extra == 'more'\n"
    write_wheel(project.path / "wheels", LOCAL_PACKAGE, "1.0", metadata=metadata)

    assert ("pallas-aot-test-private==1.0" in install_builder(project, item).locked_environment.versions) == expected


@pytest.mark.slow
@pytest.mark.parametrize("item", [WHEEL, f"{{no_deps: {WHEEL}}}"])
def test_local_package_satisfies_requirement_of_another(project, public_index, item):
    write_wheel(
        project.path / "wheels", LOCAL_PACKAGE, "1.0", "ORIGIN = 'wheel'", "Requires-Dist: pallas_aot_test_inner\n"
    )
    inner = write_wheel(project.path, "pallas_aot_test_inner", "1.0")
    outer = write_wheel(project.path, "pallas_aot_test_outer", "1.0", metadata=f"Requires-Dist: {LOCAL_PACKAGE}\n")

    assert get_origin(install_builder(project, item, inner.name, outer.name), LOCAL_PACKAGE) == "wheel"
    assert not any("pallas-aot-test" in path for path in get_requested_paths(public_index))


@pytest.mark.parametrize(
    ("item", "error", "expected"),
    [
        ("./missing", MissingDependencyError, r"\./missing does not exist"),
        ("./empty", MissingDependencyError, "has no pyproject.toml or setup.py"),
        ("./empty/file.txt", MissingDependencyError, "Expected a wheel or a project directory"),
        ("./empty/bad-1.0-py3-none-any.whl", MissingDependencyError, "not a valid wheel"),
        ("./broken", MissingDependencyError, "The backend has failed"),
        ("/opt/lib", ManifestError, "relative to the manifest"),
        ('"./a\\nb"', ManifestError, "control character"),
    ],
)
def test_invalid_local_package_error_states_cause(project, public_index, item, error, expected):
    project.write("empty/file.txt", "").write("empty/bad-1.0-py3-none-any.whl", "no zip")
    write_library(project.path / "broken").write("backend.py", "raise RuntimeError('The backend has failed')")

    with pytest.raises(error, match=expected):
        install_builder(project, item)


def test_two_paths_for_one_package_are_rejected(project, public_index):
    write_wheel(project.path / "wheels", LOCAL_PACKAGE, "1.0")
    other = write_wheel(project.path, LOCAL_PACKAGE, "2.0")

    with pytest.raises(MissingDependencyError, match="both provide pallas-aot-test-local"):
        install_builder(project, WHEEL, other.name)
