"""A builder's packages come from the index that the project, uv or pip is configured with."""

import sys

import pytest
from support import Project, package_servers, run_command
from support.package_servers import (
    PRIVATE_PACKAGE,
    get_origin,
    get_requested_paths,
    install_builder,
    publish_wheel,
    write_lockfile,
)
from support.servers import make_responder

from pallas_aot import MissingDependencyError
from pallas_aot.compiler.environment.uv_client import provision_environment

public_index, private_index = package_servers.public_index, package_servers.private_index
SLOW = pytest.mark.slow
DEFAULT_INDEX = '[[index]]\nurl = "URL"\ndefault = true'
DEFAULT_INDEX_IN_PYPROJECT = DEFAULT_INDEX.replace("[[", "[[tool.uv.")
EXPLICIT_INDEX = f"""
    [tool.uv]
    index = [{{name = "company", url = "URL", explicit = true}}]
    sources.{PRIVATE_PACKAGE} = {{index = "company"}}
"""


def write_files(project, files, url):
    for name, text in files.items():
        project.write(name, text.replace("URL", url))


def get_requests_for_package(server):
    return [path for path in get_requested_paths(server) if PRIVATE_PACKAGE.replace("_", "-") in path]


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({"uv.toml": DEFAULT_INDEX}, id="uv.toml"),
        pytest.param({"pyproject.toml": DEFAULT_INDEX_IN_PYPROJECT}, id="pyproject.toml"),
        pytest.param({"uv.toml": 'index-url = "URL"'}, id="index-url", marks=SLOW),
        pytest.param({"pyproject.toml": '[tool.uv.pip]\nindex-url = "URL"'}, id="pip-table", marks=SLOW),
        pytest.param({"uv.toml": DEFAULT_INDEX.replace("URL", "../private/simple")}, id="relative-path", marks=SLOW),
        pytest.param(
            {"../uv.toml": DEFAULT_INDEX, "pyproject.toml": "[tool.uv]\npackage = false"}, id="parent", marks=SLOW
        ),
        pytest.param(
            {"pyproject.toml": '[[tool.poetry.source]]\nname = "company"\nurl = "URL"'}, id="poetry", marks=SLOW
        ),
        pytest.param({"pyproject.toml": '[[tool.pdm.source]]\nname = "pypi"\nurl = "URL"'}, id="pdm", marks=SLOW),
    ],
)
def test_builder_uses_default_index_of_project(project, public_index, private_index, files):
    write_files(project, files, private_index.url)

    assert get_origin(install_builder(project, PRIVATE_PACKAGE)) == "private"
    assert get_requested_paths(public_index) == []


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({"uv.toml": '[[index]]\nurl = "URL"'}, id="extra-index"),
        pytest.param({"pyproject.toml": EXPLICIT_INDEX}, id="explicit-index"),
        pytest.param(
            {"pyproject.toml": "[tool.uv]\nindex = [{url = 'URL/other'}]"}
            | {"../pyproject.toml": EXPLICIT_INDEX + "workspace.members = ['project']"},
            id="workspace-root",
            marks=SLOW,
        ),
    ],
)
def test_builder_never_requests_private_package_from_default_index(project, public_index, private_index, files):
    write_files(project, files, private_index.url)

    assert get_origin(install_builder(project, PRIVATE_PACKAGE)) == "private"
    assert get_requests_for_package(public_index) == []


def test_builder_applies_tool_uv_sources_to_indirect_requirement(project, public_index, private_index):
    write_files(project, {"pyproject.toml": EXPLICIT_INDEX}, private_index.url)
    publish_wheel(public_index.directory, "pallas_aot_test_user", "1.0", metadata=f"Requires-Dist: {PRIVATE_PACKAGE}\n")

    assert get_origin(install_builder(project, "pallas_aot_test_user")) == "private"
    assert get_requests_for_package(public_index) == []


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"])
def test_builder_uses_index_in_pip_variable(project, public_index, private_index, monkeypatch, variable):
    monkeypatch.setenv(variable, private_index.url)

    assert get_origin(install_builder(project, PRIVATE_PACKAGE)) == "private"
    assert get_requested_paths(public_index) == []


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("[global]\nindex-url = URL", id="index-url"),
        pytest.param("[global]\nindex-url = URL/other\n[install]\nindex_url = URL", id="install-section", marks=SLOW),
        pytest.param(
            "[global]\nno-index = yes\nfind-links =\n  URL/jax/\n  /missing\n  "
            f"URL/{PRIVATE_PACKAGE.replace('_', '-')}/",
            id="find-links",
            marks=SLOW,
        ),
    ],
)
def test_builder_uses_index_in_pip_configuration(project, public_index, private_index, monkeypatch, text):
    public_index.user_config.unlink()
    write_files(project, {"pip.conf": text}, private_index.url)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(project.path / "pip.conf"))

    assert get_origin(install_builder(project, PRIVATE_PACKAGE)) == "private"
    assert get_requested_paths(public_index) == []


@pytest.mark.parametrize("value", ["./private/simple", pytest.param("company=private/simple", marks=SLOW)])
def test_relative_path_in_uv_variable_starts_at_working_directory(
    project, public_index, private_index, monkeypatch, value
):
    monkeypatch.chdir(project.path.parent)
    monkeypatch.setenv("UV_INDEX", value)

    assert get_origin(install_builder(project, PRIVATE_PACKAGE)) == "private"
    assert get_requested_paths(public_index) == []


def test_project_index_has_precedence_over_pip(project, public_index, private_index, monkeypatch):
    write_files(project, {"uv.toml": DEFAULT_INDEX}, private_index.url)
    monkeypatch.setenv("PIP_INDEX_URL", public_index.url)
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", public_index.url)

    assert get_origin(install_builder(project, PRIVATE_PACKAGE)) == "private"
    assert get_requested_paths(public_index) == []


def test_extra_index_of_pip_may_lack_required_version(project, public_index, private_index, monkeypatch):
    publish_wheel(public_index.directory, PRIVATE_PACKAGE, "2.0", "ORIGIN = 'public'")
    publish_wheel(private_index.directory, "pallas_aot_test_other", "1.0", "ORIGIN = 'private'")
    publish_wheel(public_index.directory, "pallas_aot_test_other", "2.0", "ORIGIN = 'public'")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private_index.url)

    builder = install_builder(project, f"{PRIVATE_PACKAGE}>1", "pallas_aot_test_other")

    assert (get_origin(builder), get_origin(builder, "pallas_aot_test_other")) == ("public", "private")


def test_extra_index_of_pip_may_lack_wheel_for_this_python(project, public_index, private_index, monkeypatch):
    publish_wheel(private_index.directory, "pallas_aot_test_other", "1.0", tag="cp311-cp311-win_amd64")
    publish_wheel(public_index.directory, "pallas_aot_test_other", "1.0", "ORIGIN = 'public'")
    publish_wheel(public_index.directory, PRIVATE_PACKAGE, "1.0", "ORIGIN = 'public'", tag="py311-none-any")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private_index.url)

    builder = install_builder(project, PRIVATE_PACKAGE, "pallas_aot_test_other")

    assert (get_origin(builder), get_origin(builder, "pallas_aot_test_other")) == ("private", "public")


def test_local_extra_index_of_pip_does_not_shadow_newer_version(project, public_index, private_index, monkeypatch):
    publish_wheel(public_index.directory, PRIVATE_PACKAGE, "2.0", "ORIGIN = 'public'")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private_index.directory.as_uri())

    assert get_origin(install_builder(project, PRIVATE_PACKAGE)) == "public"


@SLOW
def test_provision_skips_extra_index_of_pip_that_lacks_wheel(tmp_path, public_index, private_index, monkeypatch):
    publish_wheel(private_index.directory, "pallas_aot_test_other", "1.0", tag="cp311-cp311-win_amd64")
    publish_wheel(public_index.directory, "pallas_aot_test_other", "1.0")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", private_index.url)

    python = provision_environment(tmp_path / "environment", sys.executable, ["pallas_aot_test_other==1.0"], print)

    run_command(python, "-c", "import pallas_aot_test_other")


def test_pip_extra_index_does_not_expose_private_package_to_default_index(
    project, public_index, private_index, monkeypatch
):
    write_files(project, {"uv.toml": '[[index]]\nurl = "URL"'}, private_index.url)
    publish_wheel(public_index.directory, PRIVATE_PACKAGE, "2.0")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{private_index.url}/other")

    with pytest.raises(MissingDependencyError, match="No solution found"):
        install_builder(project, f"{PRIVATE_PACKAGE}>1")
    assert get_requests_for_package(public_index) == []


@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"])
def test_index_that_denies_access_fails_the_build(project, public_index, private_index, monkeypatch, variable):
    private_index.answer = make_responder(401)
    monkeypatch.setenv(variable, private_index.url)

    with pytest.raises(MissingDependencyError, match="401"):
        install_builder(project, PRIVATE_PACKAGE)
    assert get_requested_paths(public_index) == []


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("uv.toml", '[[index]\nurl = "URL/secret"', r"uv\.toml: invalid TOML at line"),
        ("pyproject.toml", '[tool.uv]\nindex = "URL/secret"', r"pyproject\.toml"),
        ("pyproject.toml", '[[tool.uv.index]]\nurl = "URL"\nformat = "other"', "unknown variant `other`"),
        ("pyproject.toml", f"[tool.uv.sources]\n{PRIVATE_PACKAGE} = {{path = 'lib'}}", "does not come from an index"),
    ],
)
def test_unusable_project_settings_fail_the_build(project, public_index, private_index, name, text, expected):
    write_files(project, {name: text}, private_index.url)

    with pytest.raises(MissingDependencyError, match=expected) as raised:
        install_builder(project, PRIVATE_PACKAGE)
    assert "secret" not in str(raised.value)
    assert get_requested_paths(public_index) == []


def test_builder_from_another_index_is_not_reused(tmp_path, public_index, private_index):
    public_project, private_project = Project(tmp_path / "first"), Project(tmp_path / "second")
    write_files(private_project, {"uv.toml": DEFAULT_INDEX}, private_index.url)

    assert get_origin(install_builder(public_project, PRIVATE_PACKAGE)) == "public"
    assert get_origin(install_builder(private_project, PRIVATE_PACKAGE)) == "private"
    assert get_origin(install_builder(public_project, PRIVATE_PACKAGE)) == "public"


def test_builder_installed_with_pip_index_url_is_reused_when_variable_is_unset(
    project, public_index, private_index, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("PIP_INDEX_URL", private_index.url)
        pins = install_builder(project, PRIVATE_PACKAGE).locked_environment
    write_lockfile(project, pins)

    assert get_origin(install_builder(project, PRIVATE_PACKAGE, locked=True)) == "private"
    assert get_requested_paths(public_index) == []


def test_jax_installation_without_builder_uses_index_of_project(project, public_index, private_index):
    write_files(project.write_default_project(), {"uv.toml": DEFAULT_INDEX}, private_index.url)
    elsewhere = Project(project.path.parent / "elsewhere")

    stderr = elsewhere.build(project.path / "kernels.yaml", env={"PALLAS_AOT_PYTHON": ""}, status=1).stderr

    assert "Cannot install" in stderr
    assert "/simple/jaxlib/" in get_requested_paths(private_index)
    assert get_requested_paths(public_index) == []
