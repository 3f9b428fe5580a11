"""Fixtures for HTTP and S3 servers on the loopback interface."""

import contextlib
import functools
import http.server
import os
import threading
from urllib.parse import urlsplit

import boto3
import pytest
import s3fs
from moto.server import ThreadedMotoServer


class FileRequestHandler(http.server.SimpleHTTPRequestHandler):
    """A handler that serves a directory, also for proxy requests, unless `server.answer(handler)` returns true."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        if not self.server.answer(self):
            self.path = urlsplit(self.path).path
            super().do_GET()

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serve_directory(directory):
    """Serve a directory on a free loopback port, and yield the server, which logs each request in `requests`."""
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(FileRequestHandler, directory=directory)
    )
    server.requests, server.answer, server.host = [], lambda handler: False, f"127.0.0.1:{server.server_port}"
    server.closing = threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serve a new working directory, with an empty cache and without this machine's proxy settings."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PALLAS_AOT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "netrc").touch()
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr("pallas_aot.registry.stores.url._RETRY_DELAYS", (0, 0))
    monkeypatch.chdir(tmp_path)
    with serve_directory(tmp_path) as server:
        yield server


def make_responder(status, **headers):
    """Return a callback for `server.answer` that responds with `status` and `headers`."""

    def respond(handler):
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        return True

    return respond


@pytest.fixture(scope="module")
def s3_server():
    """Yield a mock S3 server."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """Point the AWS environment variables at the mock server, create the bucket `kernels`, and return a client."""
    settings = {
        "ENDPOINT_URL": f"http://127.0.0.1:{s3_server.get_host_and_port()[1]}",
        "DEFAULT_REGION": "us-east-1",
    }
    settings |= {
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "EC2_METADATA_DISABLED": "true",
        "MAX_ATTEMPTS": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem.clear_instance_cache()  # A cached `S3FileSystem` would keep an earlier endpoint URL.
    client = boto3.client(
        "s3", endpoint_url=settings["ENDPOINT_URL"], aws_access_key_id="dummy", aws_secret_access_key="dummy"
    )
    client.create_bucket(Bucket="kernels")
    return client
