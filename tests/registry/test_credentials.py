"""No credential reaches an error, a log, a pickle or the cache."""

import base64
import functools
import logging
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import requires_backend, servers
from support.servers import make_responder
from support.small_registries import invoke_cli, make_registry, write_revision_lockfile

import pallas_aot
from pallas_aot.registry.pointers import read_lockfile
from pallas_aot.registry.redaction import redact_location
from pallas_aot.registry.revisions import open_revision
from pallas_aot.registry.stores import open_store

site = servers.site
# fmt: off
URLS = [
    "http://user:SECRET@HOST/PATH", "http://SECRET@HOST/PATH", "HTTP://user:SECRET@HOST/PATH",
    " http://user:SECRET@HOST/PATH", "http://user:a@SECRET@HOST/PATH", "http://user:a::SECRET@HOST/PATH",
    "http://HOST/PATH?X-Amz-Credential=a%2Fb&X-Amz-Signature=SECRET", "http://HOST/PATH?who=a@b&sig=SECRET",
    "http://HOST/PATH#SECRET", "http://HOST/PATH?sig=SECRET" + "x" * 300,
    "simplecache::http://user:SECRET@HOST/PATH", "filecache::simplecache::http://HOST/PATH?sig=SECRET",
]
# Each of these URLs fails before a connection is opened.
MALFORMED_URLS = [
    "http://user:pa/SECRET@HOST/PATH", "http://user:pa?SECRET@HOST/PATH", "http://user:pa#SECRET@HOST/PATH",
    "http://user:SECRET/PATH", "http://user:SECRET%40HOST/PATH", "http:/user:SECRET@HOST/PATH",
    "zip://a/b::http://user:SECRET@HOST/PATH", "zip::http://user:SECRET@HOST/PATH",
    "nosuch://user:SECRET@HOST/PATH", "file://user:SECRET@HOST/PATH",
]
# fmt: on


@pytest.fixture
def log_lines():
    lines = []
    root = logging.getLogger()
    handler = logging.Handler()
    level = root.level
    handler.emit = lambda record: lines.append(handler.format(record))
    root.addHandler(handler)
    root.setLevel(logging.DEBUG)
    yield lines
    root.removeHandler(handler)
    root.setLevel(level)


def get_error_chain_text(action):
    """Run `action`, and return the text of every exception in its error's chain, including suppressed contexts."""
    with pytest.raises(pallas_aot.PallasAotError) as caught:
        action()
    texts = []
    errors = [caught.value]
    while errors:
        error = errors.pop()
        texts += [str(error), repr(error)]
        errors += filter(None, {error.__cause__, error.__context__})
    return "\n".join(texts)


@pytest.mark.parametrize("url_template", URLS + MALFORMED_URLS, ids=lambda url_template: url_template[:70])
def test_errors_and_logs_omit_url_credentials(site, log_lines, url_template):
    lock = write_revision_lockfile(make_registry("ra"))
    texts = []
    for location, responder in ("nope", make_responder(404)), ("a.zip", make_responder(403)), ("loop.zip", None):
        url = url_template.replace("HOST", site.host).replace("PATH", location)
        site.answer = responder or (lambda handler: make_responder(302, Location=handler.path)(handler))
        texts.append(get_error_chain_text(lambda url=url: open_revision(open_store(url))))
    for read in read_lockfile, open_store:
        texts.append(get_error_chain_text(lambda read=read: read(Path(url))))
    for args in (
        ["list", url, "--lock", lock],
        ["list", "ra", "--lock", url],
        ["copy", "ra", url],
        ["diff", url, "ra"],
        ["diff", "ra", url.replace(".zip", ".lock")],
        ["gc", "ra", "--lock", url],
    ):
        texts.append(invoke_cli(*args, status=1))
    texts += [invoke_cli("build", url, status=2), invoke_cli("inspect", url, "ra", status=2)]
    assert [text for text in texts + log_lines if "SECRET" in text] == []


def test_invalid_url_argument_error_states_expected_value(site):
    make_registry("ra")
    assert "expected a local file, got a URL" in invoke_cli(
        "list", "ra", "--lock", f"http://{site.host}/a.lock", status=1
    )
    assert "got a URL, expected a local file" in invoke_cli("verify", f"http://{site.host}/a.yaml", status=2)
    assert "Percent-encode" in invoke_cli("list", f"http://user:pa/ss@{site.host}/ra", status=1)
    assert f"http://{site.host}/nope is not a registry" in invoke_cli(
        "list", f"simplecache::http://u:p@{site.host}/nope", status=1
    )


@pytest.mark.parametrize("password", ["pa%2Fss", "a::b"])
def test_request_includes_url_credentials(site, password):
    make_registry("ra")
    invoke_cli("list", f"simplecache::http://user:{password}@{site.host}/ra?sig=1")
    _, path, headers = site.requests[0]
    sent_credentials = base64.b64decode(headers["Authorization"].split()[1]).decode()
    assert (path, sent_credentials) == ("/ra/CURRENT?sig=1", f"user:{password.replace('%2F', '/')}")


def test_errors_omit_credentials_from_redirects_and_options(site):
    url = f"http://{site.host}/ra"
    texts = []
    for location in f"{url}?sig=SECRET", f"ftp://user:SECRET@{site.host}/":  # aiohttp does not follow an FTP redirect.
        site.answer = make_responder(302, Location=location)
        texts.append(get_error_chain_text(lambda: open_revision(open_store(url))))
    for options in {"headers": {"X-Key": b"SECRET\n"}}, {"proxy": f"http://user:pa/SECRET@{site.host}"}:
        texts.append(get_error_chain_text(lambda options=options: open_revision(open_store(url, options))))
    assert "TooManyRedirects" in texts[0]
    assert "SECRET" not in "".join(texts)
    assert "argument 'tokn'" in get_error_chain_text(lambda: open_revision(open_store(url, {"tokn": "SECRET"})))


@pytest.mark.parametrize("url", ["s3://KEY:SEC/RET@bucket/k", "s3://bucket/k?sig=SECRET", "gs://SECRET@bucket/k"])
def test_bucket_url_with_credentials_is_rejected(url):
    text = get_error_chain_text(lambda: open_store(url))
    assert "must not have a user" in text
    assert "RET" not in text


@pytest.mark.parametrize("value", ["http://user:SECRET@HOST/r", "['http://user:SECRET@HOST/r']"])
def test_manifest_error_omits_registry_url_credentials(site, value):
    Path("kernels.yaml").write_text(f"registry: {value.replace('HOST', site.host)}\ntargets: cpu\nkernels: {{}}")
    for args in ["build"], ["verify"], ["record", "--", "true"]:
        text = invoke_cli(*args, status=2)
        assert "kernels.yaml:1:" in text
        assert "SECRET" not in text


@requires_backend
@pytest.mark.parametrize("path", ["ra", "ra.zip"])
def test_pickles_and_cache_omit_credentials(site, log_lines, tmp_path, path):
    lock = write_revision_lockfile(make_registry("ra"))
    invoke_cli("copy", "ra", "ra.zip")
    # The malformed URLs come last, so their loads use the blobs that the valid URLs have cached.
    for url_template in URLS + MALFORMED_URLS[:5]:
        url = url_template.replace("HOST", site.host).replace("PATH", path)
        data = pickle.dumps(pallas_aot.load(url, lock=None if url_template in URLS else lock).preload()["ra"])
        assert b"SECRET" not in data, url_template
        assert pickle.loads(data).preload(), url_template
    cached = [str(file).encode() + file.read_bytes() for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    assert cached
    assert b"SECRET" not in b"".join(cached)
    assert "SECRET" not in "".join(log_lines)


def test_bucket_pickle_keeps_endpoint_without_credentials():
    options = {"endpoint_url": "http://user:SECRET@127.0.0.1:1/?a=SECRET", "key": "SECRET", "anon": "SECRET"}
    data = pickle.dumps(open_store("s3://bucket/k.zip", options))
    assert b"SECRET" not in data
    assert b"http://127.0.0.1:1/" in data


url_punctuation = st.text("a1:/?#@%&=.[]\\ \n\N{ACCOUNT OF}", max_size=4) | st.sampled_from(
    ["::", "://", "%2F", ".zip", "80/"]
)
secrets = st.tuples(url_punctuation, url_punctuation).map("SECRET".join)


@given(
    chain=st.sampled_from(["", "simplecache::", "zip://a/b::", "tar::filecache::", " "]),
    scheme=st.sampled_from(["http", "HTTPS", "s3", "gs", "sftp", "nosuch"]),
    user=st.just("") | st.just("SECRET@") | secrets.map("user:{}@".format) | secrets.map("me@corp:{}@".format),
    path=st.sampled_from(["host", "host:80/a", "[::1]:80/a.zip", "host/a@1/b.zip", "host/a:b/"]),
    tail=st.just("") | secrets.map("?sig={}".format) | secrets.map("#{}".format),
)
def test_generated_urls_leak_no_secret_in_name_or_pickle(chain, scheme, user, path, tail):
    url = f"{chain}{scheme}://{user}{path}{tail}"
    assert "SECRET" not in redact_location(url) + redact_location(str(Path(url)))
    try:
        store = open_store(url)  # `open_store` makes no network request, so the generated URL is never contacted.
    except pallas_aot.RegistryError:
        assert "SECRET" not in get_error_chain_text(lambda: open_store(url))
    else:
        assert "SECRET" not in store.name
        assert b"SECRET" not in pickle.dumps(store)


@pytest.mark.parametrize(
    "name", ["a/b@c:d", "https://cdn/pkg@1.0/r", "http://[::1]:80/r", "s3://arn:aws:s3:region:1:accesspoint/a/r"]
)
def test_redact_location_preserves_name_without_credentials(name):
    assert redact_location(name) == name


@pytest.mark.parametrize(
    "arguments", ["URL", "list a URL", "build --jobs URL", "build --jobs=URL", "build --python URL"]
)
def test_usage_error_omits_url_credentials(site, arguments):
    make_registry("payloads")
    Path("kernels.yaml").write_text("targets: cpu")
    arguments = arguments.replace("URL", f"http://user:SECRET@{site.host}/r").split()
    assert "SECRET" not in invoke_cli(*arguments, status=2)


@requires_backend
def test_load_rejects_manifest_url_without_leaking_credentials(site):
    load = functools.partial(pallas_aot.load, on_miss="build", manifest=f"http://user:SECRET@{site.host}/kernels.yaml")
    assert "SECRET" not in str(get_error_chain_text(load))
