"""Tests for the errors of a failed builder installation, and for the repair of a corrupt builder."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import NEWEST_JAX, make_manifest, package_servers, run_command
from support.package_servers import PRIVATE_PACKAGE, get_origin, install_builder, publish_wheel
from support.servers import make_responder

from pallas_aot import MissingDependencyError
from pallas_aot.compiler.environment.uv_client import provision_environment

public_index, private_index = package_servers.public_index, package_servers.private_index


@pytest.mark.parametrize(
    ("status", "is_denied"),
    [
        pytest.param(403, lambda path: True, id="forbidden"),
        pytest.param(500, lambda path: True, id="server-error", marks=pytest.mark.slow),
        pytest.param(403, lambda path: path.endswith(".whl"), id="wheel", marks=pytest.mark.slow),
    ],
)
def test_install_error_omits_token_in_index_path(project, private_index, monkeypatch, status, is_denied):
    token = "SECRET-" * 30  # The token is long enough that uv would wrap it across lines of its error.
    shutil.copytree(private_index.directory, private_index.directory.parent / token / "simple")
    private_index.answer = lambda handler: is_denied(handler.path) and make_responder(status)(handler)
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://{private_index.host}/{token}/simple")

    with pytest.raises(MissingDependencyError, match=str(status)) as raised:
        install_builder(project, PRIVATE_PACKAGE)

    assert "SECRET" not in str(raised.value)
    assert private_index.host in str(raised.value)


def test_resolution_retries_with_newer_python_that_package_requires(project, public_index):
    publish_wheel(public_index.directory, "pallas_aot_test_recent", "1.0", metadata="Requires-Python: >=3.12\n")

    assert install_builder(project, "pallas_aot_test_recent").locked_environment.min_python_minor == 12


def test_resolution_rejects_conflicting_jax_requirements(project, public_index):
    with pytest.raises(MissingDependencyError, match="No supported JAX release satisfies all jax requirements"):
        install_builder(project, f"jax=={NEWEST_JAX}")


def test_install_error_reports_full_disk(project, public_index, tmp_path):
    cache = tmp_path.joinpath(*["directory-with-a-long-name" * 4] * 4)
    cache.mkdir(parents=True)
    # Mount a 256 KiB tmpfs on the cache, in a mount namespace that ends with this command.
    command = "unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=256k tmpfs "$0" && exec "$@"', cache
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    publish_wheel(public_index.directory, PRIVATE_PACKAGE, "2.0", "#" * 2**20)
    project.write("kernels.yaml", f"builder: [{PRIVATE_PACKAGE}, jax==0.7.1]\n{make_manifest()}")

    build = sys.executable, "-m", "pallas_aot", "build"
    stderr = run_command(*command, *build, cwd=project.path, env={"PALLAS_AOT_CACHE": str(cache)}, status=1).stderr

    assert "No space left on device" in stderr
    assert "PALLAS_AOT_CACHE" in stderr


@pytest.mark.parametrize("pattern", [f"{PRIVATE_PACKAGE}*", f"{PRIVATE_PACKAGE}.py", f"{PRIVATE_PACKAGE}-*/METADATA"])
def test_builder_that_lost_files_is_reinstalled(project, public_index, pattern):
    environment = Path(install_builder(project, PRIVATE_PACKAGE).python).parents[1]
    for path in list(environment.glob(f"lib/*/site-packages/{pattern}")):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    messages = []

    assert get_origin(install_builder(project, PRIVATE_PACKAGE, log=messages.append)) == "public"
    assert len(messages) == 1
    install_builder(project, PRIVATE_PACKAGE, log=messages.append)
    assert len(messages) == 1


def test_environment_that_lost_indirect_requirement_is_reinstalled(tmp_path, public_index):
    publish_wheel(public_index.directory, "pallas_aot_test_user", "1.0", metadata=f"Requires-Dist: {PRIVATE_PACKAGE}\n")
    arguments = tmp_path / "environment", sys.executable, ["pallas_aot_test_user"], print
    python = provision_environment(*arguments)
    run_command(sys.executable, "-m", "uv", "pip", "uninstall", "--python", python, PRIVATE_PACKAGE)

    run_command(provision_environment(*arguments), "-c", f"import {PRIVATE_PACKAGE}")


def test_builder_is_reinstalled_after_extra_package_is_added(project, public_index):
    python = install_builder(project).python
    run_command(sys.executable, "-m", "uv", "pip", "install", "--python", python, PRIVATE_PACKAGE)

    run_command(install_builder(project).python, "-c", f"import {PRIVATE_PACKAGE}", status=1)
