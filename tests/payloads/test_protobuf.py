"""The protobuf wire format."""

from hypothesis import given
from hypothesis import strategies as st

from pallas_aot.payloads.protobuf import encode_field, remove_field


def test_encode_field_matches_wire_format():
    assert encode_field(1, 150) + encode_field(2, "hi") == b"\x08\x96\x01\x12\x02hi"


@given(fields=st.lists(st.tuples(st.sampled_from([1, 5, 300]), st.integers(0, 2**64 - 1) | st.binary(max_size=300))))
def test_remove_field_drops_every_occurrence(fields):
    message = b"".join(encode_field(*item) for item in fields)
    assert remove_field(message, 5) == b"".join(encode_field(number, value) for number, value in fields if number != 5)
