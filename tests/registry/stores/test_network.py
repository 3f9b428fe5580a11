"""Timeouts, proxies, cache headers and concurrent copies, tested against loopback servers."""

import re
import socket
import sys
import time
from pathlib import Path

import fsspec
import pytest
from packaging.requirements import Requirement
from support import ROOT, requires_backend, run_command, servers
from support.servers import make_responder, serve_directory
from support.small_registries import invoke_cli, make_registry, write_revision_lockfile

import pallas_aot
from pallas_aot.registry.pointers import read_head
from pallas_aot.registry.publishing import open_store_for_writing, publish_revision
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import archive as archives
from pallas_aot.registry.stores import open_store, providers

site, s3_server, s3 = servers.site, servers.s3_server, servers.s3


@pytest.fixture(autouse=True)
def revisions(site):
    return make_registry("ra"), make_registry("rb")


@pytest.fixture
def closed_port():
    """Yield an address that refuses connections. The socket stays bound, so no other process can listen on it."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def make_s3_options(host):
    return {"key": "dummy", "secret": "dummy", "endpoint_url": f"http://{host}"}


class TestTimeouts:
    @pytest.fixture(autouse=True)
    def _unresponsive_server(self, site, monkeypatch):
        assert providers.READ_TIMEOUT_SECONDS < 90
        monkeypatch.setattr(providers, "READ_TIMEOUT_SECONDS", 0.6)
        site.answer = lambda handler: site.closing.wait(10) or True

    def test_http_timeout_is_not_retried(self, site):
        assert "the request timed out" in invoke_cli("list", f"http://{site.host}/ra", status=1)
        assert len(site.requests) == 1

    def test_http_read_times_out_after_headers(self, site):
        site.answer = lambda handler: make_responder(200)(handler) and (site.closing.wait(10) or True)
        assert "the request timed out" in invoke_cli("list", f"http://{site.host}/ra", status=1)

    def test_unresponsive_proxy_tunnel_times_out(self, site, closed_port, monkeypatch):
        monkeypatch.setenv("https_proxy", f"http://{site.host}")
        assert "the request timed out" in invoke_cli("list", f"https://{closed_port}/ra", status=1)

    def test_s3_timeout_makes_three_attempts(self, site):
        with pytest.raises(pallas_aot.RegistryError, match="the request timed out"):
            open_revision(open_store("s3://kernels/ra", make_s3_options(site.host)))
        assert len(site.requests) == 3

    @pytest.mark.parametrize(
        ("cause_name", "code", "expected"),
        [("DeadlineExceeded", 504, "the request timed out"), ("ServiceUnavailable", 503, "HTTP status 503")],
    )
    def test_exhausted_grpc_retries_of_gcsfs_are_not_repeated(self, monkeypatch, cause_name, code, expected):
        """The real gcsfs would contact Google, so this file system raises the errors of `google.api_core`."""
        opened_paths = []

        class UnreachableGcs(fsspec.AbstractFileSystem):
            protocol, cachable = "gs", False

            def _open(self, path, **options):
                opened_paths.append(path)
                cause = type(cause_name, (Exception,), {"code": code})()
                raise type("RetryError", (Exception,), {})("Timeout of 60.0s exceeded") from cause

        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", UnreachableGcs)

        assert expected in invoke_cli("list", "gs://bucket/ra", status=1)
        assert len(opened_paths) == 1

    def test_slow_download_may_exceed_read_timeout(self, site, revisions):
        def respond_slowly(handler):
            make_responder(200)(handler)
            data = Path("ra/CURRENT").read_bytes()
            for start in range(0, len(data), 10):
                handler.wfile.write(data[start : start + 10])
                time.sleep(0.05)
            return True

        site.answer = respond_slowly
        assert read_head(open_store(f"http://{site.host}/ra")).revision == revisions[0].ref


class TestProxies:
    def test_http_request_uses_proxy_from_environment(self, site, closed_port, monkeypatch):
        monkeypatch.setenv("http_proxy", f"http://{site.host}")
        assert invoke_cli("list", f"http://{closed_port}/ra") == invoke_cli("list", "ra")

    def test_rejected_https_tunnel_error_omits_proxy_password(self, site, closed_port, monkeypatch):
        monkeypatch.setenv("https_proxy", f"http://user:SECRET@{site.host}")
        site.answer = make_responder(407)
        text = invoke_cli("list", f"https://{closed_port}/ra", status=1)
        method, path, headers = site.requests[0]
        assert (method, path, "Proxy-Authorization" in headers) == ("CONNECT", closed_port, True)
        assert "HTTP status 407" in text
        assert "SECRET" not in text

    @pytest.mark.parametrize("password", ["SECRET", "pa/SECRET"])
    def test_unreachable_proxy_error_omits_password(self, site, closed_port, monkeypatch, password):
        monkeypatch.setenv("http_proxy", f"http://user:{password}@{closed_port}")
        assert "SECRET" not in invoke_cli("list", f"http://{site.host}/ra", status=1)

    def test_hosts_in_no_proxy_bypass_proxy(self, site, tmp_path, monkeypatch):
        with serve_directory(tmp_path) as proxy:
            monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
            monkeypatch.setenv("no_proxy", "127.0.0.1")
            invoke_cli("list", f"http://{site.host}/ra")
        assert site.requests
        assert not proxy.requests

    def test_s3_request_uses_proxy_from_environment(self, site, closed_port, monkeypatch):
        monkeypatch.setenv("http_proxy", f"http://user:SECRET@{site.host}")
        site.answer = make_responder(403)
        with pytest.raises(pallas_aot.RegistryError, match="PermissionError"):
            open_revision(open_store("s3://kernels/ra", make_s3_options(closed_port)))
        assert site.requests[0][1] == f"http://{closed_port}/kernels/ra/CURRENT"


class TestCaching:
    def test_requests_for_current_file_and_zip_send_no_cache_and_user_headers(self, site):
        invoke_cli("copy", "ra", "ra.zip")
        for location in "ra", "ra.zip":
            open_revision(open_store(f"http://{site.host}/{location}", {"headers": {"X-Key": "mine"}}))
        requests = [(path[:9], headers["Cache-Control"], headers["X-Key"]) for _, path, headers in site.requests]
        assert requests == [
            ("/ra/CURRE", "no-cache", "mine"),
            ("/ra/blobs", None, "mine"),
            ("/ra.zip", "no-cache", "mine"),
        ]

    def test_mutable_files_are_uploaded_with_no_cache(self, s3, revisions):
        for location in "fresh", "fresh.zip":
            invoke_cli("copy", "ra", f"s3://kernels/{location}")
        keys = "fresh/CURRENT", "fresh.zip", f"fresh/blobs/{revisions[0].ref.digest}"
        cache_controls = [s3.head_object(Bucket="kernels", Key=key).get("CacheControl") for key in keys]
        assert cache_controls == ["no-cache", "no-cache", None]

    def test_fsspec_cache_does_not_serve_stale_head(self, site, revisions, tmp_path):
        url, options = f"filecache::http://{site.host}/ra", {"cache_storage": str(tmp_path / "fsspec-cache")}
        open_revision(open_store(url, options))
        invoke_cli("copy", "rb", "ra")
        assert open_revision(open_store(url, options)).ref == revisions[1].ref

    @requires_backend
    def test_cached_pinned_load_makes_no_request(self, site, revisions):
        for _ in range(2):
            site.requests.clear()
            pallas_aot.load(f"http://{site.host}/ra", lock=write_revision_lockfile(revisions[0])).preload()
        assert site.requests == []


class TestConditionalWrites:
    @pytest.mark.parametrize("exists", [False, True])
    def test_write_file_with_outdated_version_fails(self, s3, exists):
        store = open_store(f"s3://kernels/versions-{exists}")
        if exists:
            store.write_file("file", b"first")
        version = store.get_version("file")
        store.write_file("file", b"second", if_version=version)
        with pytest.raises(FileExistsError):
            store.write_file("file", b"third", if_version=version)
        assert store.read_file("file", 100) == b"second"

    def test_get_version_does_not_affect_later_write(self, s3):
        store = open_store("s3://kernels/unconditional")
        store.get_version("file")
        open_store("s3://kernels/unconditional").write_file("file", b"first")
        store.write_file("file", b"second")
        assert store.read_file("file", 100) == b"second"

    @pytest.mark.parametrize("exists", [False, True])
    def test_copy_to_remote_zip_fails_after_concurrent_write(self, s3, revisions, exists):
        url = f"s3://kernels/race-{exists}.zip"
        if exists:
            make_registry("first")
            invoke_cli("copy", "first", url)
        store = open_store(url)
        with (
            pytest.raises(pallas_aot.RegistryError, match="a concurrent writer changed the file"),
            open_store_for_writing(store),
        ):
            publish_revision(revisions[0], store, revisions[0].targets, repair=False)
            invoke_cli("copy", "rb", url)
        invoke_cli("copy", "ra", url)
        for revision in revisions:
            invoke_cli("list", url, "--lock", write_revision_lockfile(revision))

    def test_concurrent_copies_of_different_targets_keep_all_targets(self, s3, revisions, monkeypatch):
        url = "s3://kernels/by-target"
        store = open_store(url)
        concurrent_commands = [["copy", "ra", url, "--target", "v6e"]]
        write = store.write_file

        def write_after_concurrent_copy(name, data, **options):
            if name == "CURRENT" and concurrent_commands:
                invoke_cli(*concurrent_commands.pop())
            write(name, data, **options)

        monkeypatch.setattr(store, "write_file", write_after_concurrent_copy)
        with open_store_for_writing(store):
            publish_revision(revisions[0], store, revisions[0].targets[:1], repair=False)
        assert invoke_cli("list", url) == invoke_cli("list", "ra")

    def test_zip_is_not_replaced_without_conditional_write(self, tmp_path):
        url = f"memory://{tmp_path}/z.zip"
        invoke_cli("copy", "ra", url)
        invoke_cli("copy", "ra", url)  # Copying the same revision writes nothing.
        assert "Copy to a new zip" in invoke_cli("copy", "rb", url, status=1)
        assert invoke_cli("list", url) == invoke_cli("list", "ra")

    def test_copy_rejects_remote_zip_over_size_limit(self, s3, monkeypatch):
        url = "s3://kernels/full.zip"
        invoke_cli("copy", "ra", url)
        size = s3.head_object(Bucket="kernels", Key="full.zip")["ContentLength"]
        monkeypatch.setattr(archives, "MAX_BLOB_SIZE", size)
        assert "would be larger" in invoke_cli("copy", "rb", url, status=1)
        assert invoke_cli("list", url) == invoke_cli("list", "ra")


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("s3://nobucket/k", "the bucket nobucket does not exist"),
        ("s3://nobucket/k.zip", "the bucket nobucket does not exist"),
        ("s3://kernels/nope", "it has no CURRENT file"),
        ("s3://kernels/nope.zip", "the zip file does not exist"),
        ("nope", "nope does not exist"),
        ("ra/CURRENT", "ra/CURRENT does not exist"),
        ("nope.zip", "the zip file does not exist"),
        ("nope/a.zip", "nope does not exist"),
    ],
)
def test_error_identifies_missing_location(s3, revisions, location, cause):
    for options in [], ["--lock", write_revision_lockfile(revisions[0])]:
        text = invoke_cli("list", location, *options, status=1)
        assert cause in text
        assert "lock" not in text
    if "nobucket" in location:
        assert cause in invoke_cli("copy", "ra", location, status=1)


def test_forked_process_can_read_url_store(site):
    code = f"""if True:
        import os, signal
        from pallas_aot.registry.revisions import open_revision
        from pallas_aot.registry.stores import open_store
        store = open_store("http://{site.host}/ra")
        open_revision(store)
        if os.fork():
            exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(20)
        open_revision(store)
        os._exit(0)
    """
    run_command(sys.executable, "-c", code)


def test_fsspec_requirement_excludes_release_that_hangs_after_fork():
    allowed = Requirement(re.search(r'"(fsspec\[.*?)"', (ROOT / "pyproject.toml").read_text())[1]).specifier
    assert "2025.3.0" not in allowed
