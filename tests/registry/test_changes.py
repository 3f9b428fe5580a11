"""The listing differences that `diff` and `build --locked` report."""

import pytest

from pallas_aot.registry.lockfile import LockfileSection, SignatureDigests, diff_listings

BEFORE = LockfileSection("0.7.1", "7", "aaaa", {"x: f32[8]": SignatureDigests("bbbb", "cccc")})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"mosaic": "8"}, ["changed k on cpu: Mosaic version 7 -> 8"]),
        ({"parameters": "dddd"}, ["changed k on cpu: the function's parameters or defaults"]),
        ({"signatures": {"x: f32[8]": SignatureDigests("dddd", "cccc")}}, ["changed payload of k on cpu: x: f32[8]"]),
        (
            {"signatures": {"x: f32[8]": SignatureDigests("bbbb", None)}},
            ["changed reference or sample of k on cpu: x: f32[8]"],
        ),
    ],
    ids=["nothing", "mosaic", "parameters", "payload", "check"],
)
def test_diff_listings_reports_changed_field(change, expected):
    assert list(map(str, diff_listings({("k", "cpu"): BEFORE}, {("k", "cpu"): BEFORE._replace(**change)}))) == expected


@pytest.mark.parametrize(
    ("digests", "expected"), [(SignatureDigests("dddd", "cccc"), True), (SignatureDigests("bbbb", None), False)]
)
def test_diff_listings_sets_is_artifact_changed_only_if_artifact_digest_differs(digests, expected):
    after = BEFORE._replace(signatures={"x: f32[8]": digests})
    (change,) = diff_listings({("k", "cpu"): BEFORE}, {("k", "cpu"): after})
    assert change.is_artifact_changed == expected
