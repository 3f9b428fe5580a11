"""Registries behind real servers on loopback."""

import functools
import http.server
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import Project, get_added_constant, requires_backend, servers

import pallas_aot

pytestmark = requires_backend
s3_server, s3 = servers.s3_server, servers.s3
ADDED_CONSTANT = 7  # The kernel of `source_project` adds this to its input.


@pytest.fixture(scope="module")
def source_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("source"))
    project.write_default_project(ADDED_CONSTANT).build()
    project.run_cli("copy", "payloads", "payloads.zip")
    return project


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PALLAS_AOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return tmp_path / "cache"


class FaultInjectingHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.fault(self.path)
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault:
            self.send_response(200)
            self.send_header("Content-Length", str(2**16))
            self.end_headers()
            self.wfile.write(b"x" * (10 if fault == "drop" else 2**16))
        else:
            super().do_GET()

    def log_message(self, *args):
        pass


@pytest.fixture
def http_server(source_project):
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(FaultInjectingHandler, directory=source_project.path)
    )
    server.requests = []
    server.fault = lambda path: None
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["payloads", "payloads/", "payloads.zip", "payloads.zip?token=1"])
def test_cached_pinned_load_works_offline(source_project, http_server, name):
    pallas_aot.load(f"{http_server.url}/{name}").preload()
    http_server.shutdown()
    http_server.server_close()
    assert get_added_constant(f"{http_server.url}/{name}", lock=source_project.lock) == ADDED_CONSTANT
    with pytest.raises(pallas_aot.RegistryError, match="Cannot read"):
        pallas_aot.load(f"{http_server.url}/{name}")


@pytest.mark.parametrize("can_cache", [True, False])
def test_preload_downloads_blobs_concurrently_and_once(source_project, http_server, cache, can_cache):
    entry = "  k%d: {function: 'kernel:f', signatures: {matrix: {n: [%d, %d]}, args: {x: 'f32[n, 128]'}}}\n"
    kernels = "".join(entry % (rows, rows, rows + 8) for rows in (8, 24, 40))
    source_project.write("many.yaml", f"registry: many\ntargets: cpu\nkernels:\n{kernels}").build("many.yaml")
    shutil.rmtree(cache)
    if not can_cache:
        cache.write_text("a file where the directory would be")
    loaded = pallas_aot.load(f"{http_server.url}/many")
    signature_count = 6
    barrier = threading.Barrier(signature_count, timeout=20)
    http_server.fault = lambda path: None if barrier.wait() < signature_count else 500
    http_server.requests = []
    loaded.preload()
    # Each signature needs two downloads: its artifact record and its module.
    assert len(set(http_server.requests)) == len(http_server.requests) == 2 * signature_count


def test_corrupt_cached_blobs_are_downloaded_again(http_server, cache):
    get_added_constant(f"{http_server.url}/payloads")
    for file in (cache / "blobs").iterdir():
        file.write_bytes(b"damaged")
    assert get_added_constant(f"{http_server.url}/payloads") == ADDED_CONSTANT


def test_processes_share_one_cache(source_project, http_server, cache):
    code = f"""
        from pallas_aot.registry.stores.url import CachedStore
        from pallas_aot.registry.traversal import list_revision_blobs
        from pallas_aot.registry.revisions import open_revision
        from pallas_aot.registry.stores import open_store
        revision = open_revision(CachedStore(open_store("{http_server.url}/payloads")))
        assert all(map(revision.store.is_blob_valid, list_revision_blobs(revision)))
    """
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(source_project.run_python, [code] * 6))
    assert sorted(os.listdir(cache / "blobs")) == sorted(os.listdir(source_project.registry / "blobs"))


def test_dropped_connection_is_retried(http_server, project):
    http_server.fault = lambda path: "drop" if http_server.requests.count(path) % 2 else None
    assert get_added_constant(f"{http_server.url}/payloads") == ADDED_CONSTANT
    project.run_cli("copy", f"{http_server.url}/payloads", "payloads")
    assert get_added_constant(project.registry) == ADDED_CONSTANT


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("drop", "Cannot read blobs/"),
        (404, "is missing blobs/"),
        (403, "HTTP status 403"),
        ("flood", "is corrupt"),
    ],
)
def test_persistent_http_failure_fails_load_and_copy_without_writing_current_file(http_server, project, fault, message):
    http_server.fault = lambda path: fault if "blobs" in path else None
    url = http_server.url.replace("//", "//user:hunter2@") + "/payloads?key=hunter2"
    with pytest.raises(pallas_aot.RegistryError, match=message) as caught:
        pallas_aot.load(url)
    stderr = project.run_cli("copy", url, "payloads", status=1).stderr
    assert message in stderr
    assert "hunter2" not in stderr + str(caught.value)
    assert not (project.registry / "CURRENT").exists()


@pytest.mark.parametrize("name", ["payloads", "payloads.zip"])
def test_pickle_omits_credentials(http_server, name):
    url = http_server.url.replace("//", "//user:hunter2@") + f"/{name}?key=hunter2"
    data = pickle.dumps(pallas_aot.load(url, storage_options={"headers": {"X-Key": "hunter2"}}))
    assert b"hunter2" not in data
    assert get_added_constant(pickle.loads(data)) == ADDED_CONSTANT


def test_copy_rejects_http_destination(source_project, http_server):
    assert "read-only" in source_project.run_cli("copy", "payloads", f"{http_server.url}/new", status=1).stderr


@pytest.mark.parametrize("url", ["s3://kernels/team/payloads", "s3://kernels/team/payloads.zip"])
def test_copy_to_s3_and_back_preserves_every_revision(source_project, s3, project, url):
    assert "sent 4 of 4" in source_project.run_cli("copy", "payloads", url).stdout
    assert "sent 0 of 4" in source_project.run_cli("copy", "payloads", url).stdout
    assert get_added_constant(url, lock=source_project.lock) == get_added_constant(url) == ADDED_CONSTANT
    project.write_default_project(ADDED_CONSTANT + 1).build()
    project.run_cli("copy", "payloads", url)
    assert (get_added_constant(url), get_added_constant(url, lock=source_project.lock)) == (
        ADDED_CONSTANT + 1,
        ADDED_CONSTANT,
    )
    project.run_cli("copy", url, "back", "--lock", source_project.lock)
    assert project.list_rows("back") == source_project.list_rows()
    assert "only local directories" in project.run_cli("gc", url, status=2).stderr


def test_copy_repairs_missing_or_corrupt_s3_object(source_project, s3, cache):
    url = "s3://kernels/faulty"
    source_project.run_cli("copy", "payloads", url)
    key = f"faulty/blobs/{source_project.list_rows()[0]['digest']}"
    for corrupt_object, message, options in (
        (s3.delete_object, "is missing blobs/", []),
        (functools.partial(s3.put_object, Body=b"damaged"), "is corrupt", ["--repair"]),
    ):
        shutil.rmtree(cache, ignore_errors=True)
        corrupt_object(Bucket="kernels", Key=key)
        with pytest.raises(pallas_aot.DamagedRegistryError, match=message):
            get_added_constant(url)
        assert "sent 1 of 4" in source_project.run_cli("copy", "payloads", url, *options).stdout
        assert get_added_constant(url) == ADDED_CONSTANT


def test_s3_dropped_connection_raises_registry_error(source_project, s3, http_server):
    http_server.fault = lambda path: "drop"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": http_server.url}
    FaultInjectingHandler.do_HEAD = lambda self: None  # The handler closes the connection without a response.
    try:
        with pytest.raises(pallas_aot.RegistryError, match="Cannot read s3://kernels/any"):
            pallas_aot.load("s3://kernels/any", storage_options=options)
    finally:
        del FaultInjectingHandler.do_HEAD


def test_copy_rejects_s3_prefix_with_unrelated_files(source_project, s3):
    s3.put_object(Bucket="kernels", Key="photos/cat.jpg", Body=b"")
    assert (
        "contains unrelated files" in source_project.run_cli("copy", "payloads", "s3://kernels/photos", status=1).stderr
    )
