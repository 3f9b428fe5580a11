"""Tests for the environments that uv provisions."""

import sys
import zipfile

import pytest

from pallas_aot import MissingDependencyError
from pallas_aot.compiler.environment.uv_client import provision_environment


class TestProvision:
    """Tests that use two versions of a test package in a local directory."""

    @pytest.fixture(autouse=True)
    def _wheels(self, project, monkeypatch):
        for version in "1.0", "2.0":
            with zipfile.ZipFile(project.path / f"reader-{version}-py3-none-any.whl", "w") as wheel:
                dist_info = f"reader-{version}.dist-info"
                wheel.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: reader\nVersion: {version}\n")
                wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
                wheel.writestr(
                    f"{dist_info}/RECORD",
                    "".join(f"{dist_info}/{filename},,\n" for filename in ("METADATA", "WHEEL", "RECORD")),
                )
        monkeypatch.setenv("UV_FIND_LINKS", str(project.path))
        monkeypatch.setenv("UV_OFFLINE", "1")
        # A test edits an installed file, which would otherwise be a link into uv's shared cache.
        monkeypatch.setenv("UV_NO_CACHE", "1")
        monkeypatch.chdir(project.path)

    def install_package(self, project):
        provision_environment(project.path / ".cache" / "env", sys.executable, ["reader==1.0"], print)
        return [path.name for path in project.path.glob(".cache/env/lib/*/site-packages/reader-*")]

    @pytest.mark.parametrize(("file", "section"), [("uv.toml", ""), ("pyproject.toml", "[tool.uv]\n")])
    def test_provision_ignores_uv_dependency_overrides_of_project(self, project, monkeypatch, file, section):
        project.write(file, f'{section}override-dependencies = ["reader==2.0"]').write("override.txt", "reader==2.0")
        monkeypatch.setenv("UV_OVERRIDE", str(project.path / "override.txt"))
        assert self.install_package(project) == ["reader-1.0.dist-info"]

    def test_provision_reports_version_forced_by_user_override(self, project, monkeypatch):
        (installed,) = self.install_package(project)
        (path,) = project.path.glob(f".cache/env/lib/*/site-packages/{installed}")
        (path / "METADATA").write_text("Name: reader\nVersion: 2.0\n")
        project.write("home/uv/uv.toml", 'override-dependencies = ["reader==2.0"]')
        monkeypatch.setenv("XDG_CONFIG_HOME", str(project.path / "home"))
        with pytest.raises(MissingDependencyError, match=r"Cannot install reader==1\.0: uv selected reader 2\.0"):
            self.install_package(project)
