"""A minimal protobuf wire-format encoder and decoder. Neither jaxlib nor torch_xla ships HLO's message classes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

FieldValue = int | str | bytes  # A nested message is passed as its encoded bytes.
# A field starts with a tag: its number, and in the low three bits one of these wire types.
_VARINT = 0
_FIXED_64 = 1
_LENGTH_DELIMITED = 2
_FIXED_32 = 5


class _FieldSpan(NamedTuple):
    """The offsets of one field in an encoded message."""

    number: int
    start: int
    value_start: int
    end: int


class MessageEncoder:
    """An encoder for one message type, defined by its field numbers. Concatenating two encodings merges them."""

    def __init__(self, **field_numbers: int) -> None:
        self._field_numbers = field_numbers

    def __call__(self, **values: FieldValue | Sequence[FieldValue]) -> bytes:
        """Encode a message from field values by name. A list or tuple is a repeated field."""
        repeated = {name: [value] if isinstance(value, FieldValue) else value for name, value in values.items()}
        return b"".join(
            encode_field(self._field_numbers[name], item) for name, items in repeated.items() for item in items
        )


def encode_field(number: int, value: FieldValue) -> bytes:
    """Encode one field with its tag. An encoded message is the concatenation of its fields."""
    if isinstance(value, int):
        return _encode_varint(number << 3 | _VARINT) + _encode_varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _encode_varint(number << 3 | _LENGTH_DELIMITED) + _encode_varint(len(data)) + data


def remove_field(message: bytes, number: int) -> bytes:
    """Return the encoded `message` without any occurrence of the field `number`."""
    return b"".join(message[span.start : span.end] for span in _split_fields(message) if span.number != number)


def read_fields(message: bytes, number: int) -> list[bytes]:
    """Return the encoded value of each occurrence of the field `number` in `message`, without a length prefix."""
    return [message[span.value_start : span.end] for span in _split_fields(message) if span.number == number]


def _split_fields(message: bytes) -> Iterator[_FieldSpan]:
    start = 0
    while start < len(message):
        tag, value_start = _read_varint(message, start)
        wire_type = tag & 7
        if wire_type == _VARINT:
            _, end = _read_varint(message, value_start)
        elif wire_type == _LENGTH_DELIMITED:
            size, value_start = _read_varint(message, value_start)
            end = value_start + size
        else:
            end = value_start + {_FIXED_64: 8, _FIXED_32: 4}[wire_type]
        yield _FieldSpan(tag >> 3, start, value_start, end)
        start = end


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _read_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the varint at `offset` and the offset just past it."""
    if message[offset] < 0x80:
        return message[offset], offset + 1
    high_bits, end = _read_varint(message, offset + 1)
    return message[offset] & 0x7F | high_bits << 7, end
