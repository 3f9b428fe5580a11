"""Package indexes on loopback, and the wheels that they serve. No request of these fixtures leaves the machine."""

import os
import zipfile

import pytest

from pallas_aot.compiler.environment.discovery import resolve_builder
from pallas_aot.compiler.manifest.loader import read_manifest
from pallas_aot.payloads.blobs import BlobRef
from pallas_aot.registry.pointers import RevisionPointer
from support import OLDEST_JAX, make_manifest, run_command
from support.servers import make_responder, serve_directory

PRIVATE_PACKAGE = "pallas_aot_test_private"


def write_wheel(directory, name, version, source="", metadata="", tag="py3-none-any"):
    """Write a wheel whose one module has the name of the package, and return its path."""
    dist_info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": source,
        f"{dist_info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{dist_info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{dist_info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{dist_info}/RECORD"])
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
    return path


def publish_wheel(index_directory, name, *args, **kwargs):
    """Add a wheel to a directory in the layout of a simple index."""
    directory = index_directory / name.replace("_", "-")
    path = write_wheel(directory, name, *args, **kwargs)
    links = [f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in sorted(directory.glob("*.whl"))]
    (directory / "index.html").write_text("\n".join(links))
    return path


def remove_installer_settings(monkeypatch):
    """Unset pip's and uv's variables, and disable pip's configuration files."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)


def serve_index(directory, origin):
    """Serve PRIVATE_PACKAGE, whose `ORIGIN` names the index, and an empty placeholder for jax."""
    publish_wheel(directory / "simple", "jax", OLDEST_JAX)
    publish_wheel(directory / "simple", PRIVATE_PACKAGE, "1.0", f"ORIGIN = {origin!r}")
    with serve_directory(directory) as server:
        server.directory, server.url = directory / "simple", f"http://{server.host}/simple"
        yield server


@pytest.fixture
def public_index(tmp_path, monkeypatch):
    """The index that uv falls back to. As the proxy, it also receives and rejects every request for another host."""
    for server in serve_index(tmp_path / "public", "public"):
        server.answer = lambda handler: handler.command == "CONNECT" and make_responder(403)(handler)
        server.user_config = tmp_path / "config" / "uv" / "uv.toml"
        server.user_config.parent.mkdir(parents=True)
        server.user_config.write_text(f'[[index]]\nurl = "{server.url}"\ndefault = true\n')
        remove_installer_settings(monkeypatch)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        variables = {"ALL_PROXY": f"http://{server.host}", "NO_PROXY": "127.0.0.1", "UV_HTTP_RETRIES": "0"}
        variables |= {"XDG_CONFIG_HOME": tmp_path / "config", "XDG_CONFIG_DIRS": tmp_path / "system"}
        variables |= {"UV_CACHE_DIR": tmp_path / "uv-cache", "PALLAS_AOT_CACHE": tmp_path / "cache"}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        yield server


@pytest.fixture
def private_index(tmp_path, public_index):
    """A second index, which uv uses only if a test configures it."""
    yield from serve_index(tmp_path / "private", "private")


def get_requested_paths(server):
    """Return the path of each request that `server` has received."""
    return [path for _, path, _ in server.requests]


def install_builder(project, *requirements, log=print, **options):
    """Write a manifest with these requirements, and return its installed builder."""
    path = project.path / "kernels.yaml"
    text = f"builder: [{', '.join([f'jax=={OLDEST_JAX}', *requirements])}]\n{make_manifest()}"
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return resolve_builder(read_manifest(path), None, log, **options)


def write_lockfile(project, pins):
    """Write a lockfile that has only the builder versions `pins`."""
    project.lock.write_bytes(
        RevisionPointer(BlobRef.from_content(b""), "\n".join([*pins.format_lines(), ""])).to_bytes()
    )


def get_origin(builder, module=PRIVATE_PACKAGE):
    """Return the `ORIGIN` of `module` in the builder, which identifies where the package came from."""
    return run_command(builder.python, "-c", f"import {module}; print({module}.ORIGIN)").stdout.strip()
