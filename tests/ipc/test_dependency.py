"""Tests of the serialized form of a `Dependency`."""

from collections.abc import Mapping
from typing import get_args

import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from pallas_aot.ipc.dependency import Dependency, DependencyKind
from pallas_aot.payloads.serialization import decode_json, encode_json

# The paths include the separators of the serialized form, and bytes that are not valid UTF-8.
paths = st.text(":./a1\n") | st.binary().map(lambda data: data.decode(errors="surrogateescape"))
kinds_without_mode = st.sampled_from([kind for kind in get_args(DependencyKind) if kind != "access"])
dependencies = st.one_of(
    st.builds(Dependency, kinds_without_mode, paths, st.none()),
    st.builds(Dependency, st.just("access"), paths, st.integers(0, 7)),
)


@seed(0)
@settings(max_examples=100)
@given(st.dictionaries(dependencies, st.text(max_size=2), max_size=3))
@example({Dependency("access", "/a.1:b", 0): "True"})
def test_dependency_keys_round_trip_through_json(fingerprints):
    assert decode_json(Mapping[Dependency, str], encode_json(fingerprints)) == fingerprints


@pytest.mark.parametrize("text", ["", "read", "unknown:os.fork", "stat.st_size:/a", "access:/a", "access.x:/a"])
def test_parse_with_invalid_or_obsolete_text_raises_value_error(text):
    with pytest.raises(ValueError, match=r"(?i)invalid"):
        Dependency.parse(text)
