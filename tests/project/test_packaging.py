"""Tests of the package as users install it, outside the checkout."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from support import HAS_WHEEL, ROOT, format_tpu_target, get_builder_python, make_slow_case, run_command
from uv import find_uv_bin

import pallas_aot
from pallas_aot.compiler.environment.uv_client import provision_environment

UV = find_uv_bin()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel, an sdist and a git repository, each made from the working tree."""
    directory = tmp_path_factory.mktemp("sources")
    tree = directory / "tree"
    shutil.copytree(ROOT / "pallas_aot", tree / "pallas_aot", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, tree)
    for command in "init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test":
        run_command("git", *command.split(), cwd=tree)
    run_command(UV, "build", "--python", sys.executable, "--out-dir", directory, tree)
    return {
        "wheel": next(directory.glob("*.whl")),
        "sdist": next(directory.glob("*.tar.gz")),
        "git": f"git+{tree.as_uri()}",
    }


def install_package(directory, python, requirement):
    run_command(UV, "venv", "--python", python, directory)
    run_command(UV, "pip", "install", "--python", directory / "bin/python", requirement)
    return directory / "bin"


def test_wheel_has_one_typed_top_level_package(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert "pallas_aot/py.typed" in names
    assert {name.split("/")[0] for name in names} == {
        "pallas_aot",
        f"pallas_aot-{pallas_aot.__version__}.dist-info",
    }


@pytest.mark.parametrize("source_type", ["wheel", make_slow_case("sdist"), make_slow_case("git")])
def test_installed_package_builds_and_loads_starter_project(sources, source_type, tmp_path, project):
    source = sources[source_type] if source_type == "git" else sources[source_type].as_uri()
    build = install_package(tmp_path / "build", get_builder_python("0.7.1"), f"pallas-aot[build] @ {source}")
    runtime = install_package(tmp_path / "runtime", sys.executable, f"pallas-aot @ {source}")
    options = {"cwd": project.path, "env": {"PALLAS_AOT_PYTHON": "", "PYTHONDONTWRITEBYTECODE": ""}}
    assert "torch" not in run_command(UV, "pip", "list", "--python", build / "python").stdout
    assert "jax" not in run_command(UV, "pip", "list", "--python", runtime / "python").stdout
    for command in "init", "build":  # The build installs JAX into the cache.
        run_command(runtime / "pallas-aot", command, **options)
    run_command(build / "pallas-aot", "build", "--locked", **options)
    load = "import pallas_aot; add = pallas_aot.load('payloads')['add']"
    assert "pip install 'pallas-aot[xla]'" in run_command(runtime / "python", "-c", load, status=1, **options).stderr
    if HAS_WHEEL:  # The runtime environment uses this environment's torch, which is too large to install again.
        packages = Path(pytest.__file__).parent.parent
        call = f"import sys; sys.path.append({str(packages)!r}); {load}; import torch; x = torch.ones(8, 128).to('xla')"
        stdout = run_command(
            runtime / "python", "-c", f"{call}; print(add(x, x).sum().item(), pallas_aot.__file__)", **options
        ).stdout
        assert stdout.startswith(f"2048.0 {runtime.parent}")


def test_build_on_newest_python_installs_jax_for_older_python(sources, tmp_path, project):
    wheel = f"pallas-aot[build] @ {sources['wheel'].as_uri()}"
    python = Path(provision_environment(tmp_path / "newest", "3.15", [wheel], print))
    options = {"cwd": project.path, "env": {"PALLAS_AOT_PYTHON": "", "PALLAS_AOT_CACHE": str(tmp_path / "cache")}}
    project.write_default_project(targets=format_tpu_target("v6e"))
    assert "Installing jax==0.7.1" in run_command(python.with_name("pallas-aot"), "build", **options).stderr
    assert "matches the lock" in project.build("--locked", "--python", get_builder_python("0.7.1")).stdout
    load = "import pallas_aot; pallas_aot.load('payloads')"
    assert "on Python 3.10 to 3.13" in run_command(python, "-c", load, status=1, **options).stderr


def test_version_option_prints_package_version(project):
    assert project.run_cli("--version").stdout == f"pallas-aot, version {pallas_aot.__version__}\n"


def test_shell_completion_completes_option(project):
    env = {"_PALLAS_AOT_COMPLETE": "bash_complete", "COMP_WORDS": "pallas-aot build --lo", "COMP_CWORD": "2"}
    assert project.run_cli(env=env).stdout == "plain,--locked\n"
