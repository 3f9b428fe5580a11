"""JSON serialization of records.

A record is a NamedTuple whose fields define its format, so the encoder and the decoder cannot diverge. A record with a
`parse` method is stored as its `str`. A record with `to_json` or `from_json` defines a custom form.
"""

from __future__ import annotations

import functools
import json
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from pallas_aot.payloads.errors import DamagedRegistryError

Json = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
T = TypeVar("T")
Source = TypeVar("Source")
_PRIMITIVE_TYPES = frozenset({bool, int, float, str, type(None)})


def encode_json(value: object) -> bytes:
    """Encode `value` as canonical JSON, so that equal values have equal digests."""
    return json.dumps(to_json(value), sort_keys=True, separators=(",", ":")).encode()


def to_json(value: object) -> Json:
    """Convert a record, container or primitive to JSON-compatible values, or raise TypeError."""
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "parse"):
        return str(value)
    if hasattr(value, "to_json"):
        return value.to_json()
    if hasattr(value, "_asdict"):
        return to_json(value._asdict())
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    raise TypeError(f"Cannot serialize {value!r} as JSON. Expected a record, a container or a primitive value.")


def to_json_without_defaults(record: NamedTuple, *names: str) -> Json:
    """Convert `record` to JSON, omitting each field in `names` that has its default value.

    A record that does not use the fields added after release 0.1.0 thereby keeps the bytes that 0.1.0 wrote.
    """
    omitted = [name for name in names if getattr(record, name) == record._field_defaults[name]]
    return to_json({name: value for name, value in record._asdict().items() if name not in omitted})


def decode_json(record_type: type[T], data: bytes | str) -> T:
    """Decode the JSON text `data` as a record. Raise ValueError, TypeError or LookupError if it does not match."""
    return get_decoder(record_type)(json.loads(data))


def get_decoder(record_type: type[T]) -> Callable[[Json], T]:
    """Return a function that converts parsed JSON to the record type, and raises as `decode_json` does."""
    annotation: type = record_type
    return _build_decoder(annotation)


def parse_registry_data(parse: Callable[[Source], T], data: Source, description: str) -> T:
    """Return `parse(data)`, and convert any parsing failure into a DamagedRegistryError that names the data."""
    try:
        return parse(data)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedRegistryError(f"{description} was not written by pallas-aot: {error!r}.") from None


@functools.cache
def _build_decoder(value_type: Any) -> Callable[[Any], Any]:
    """Return a function that converts parsed JSON to a value of the annotation `value_type`."""
    if value_type in _PRIMITIVE_TYPES:
        return lambda data: data if isinstance(data, value_type) else _raise_type_error(data, value_type)
    origin = get_origin(value_type)
    type_args = get_args(value_type)
    if origin is Literal:
        return lambda data: data if data in type_args else _raise_type_error(data, value_type)
    if origin in (Union, types.UnionType):
        return _build_union_decoder(value_type)
    decoders = [_build_decoder(type_arg) for type_arg in type_args if type_arg is not ...]
    if origin is Mapping:
        decode_key, decode_value = decoders
        return lambda data: {decode_key(key): decode_value(item) for key, item in data.items()}
    if origin is tuple and ... in type_args:
        return lambda data: (
            tuple(map(decoders[0], data)) if isinstance(data, list) else _raise_type_error(data, value_type)
        )
    if origin is tuple:
        return lambda data: tuple(decode(item) for decode, item in zip(decoders, data, strict=True))
    if custom_decoder := getattr(value_type, "parse", None) or getattr(value_type, "from_json", None):
        return custom_decoder
    fields = [(name, _build_decoder(annotation)) for name, annotation in value_type.__annotations__.items()]
    # Older JSON lacks the fields that were added after release 0.1.0, so each of those has a default.
    defaults = value_type._field_defaults
    return lambda data: value_type._make(
        [decode(data[name]) if name in data else defaults[name] for name, decode in fields]
    )


def _build_union_decoder(union_type: Any) -> Callable[[Any], Any]:
    """Return the decoder of a union of primitive types and at most one record or container type."""
    primitives = tuple(member for member in get_args(union_type) if member in _PRIMITIVE_TYPES)
    compound_types = [member for member in get_args(union_type) if member not in _PRIMITIVE_TYPES]
    if not compound_types:
        return lambda data: data if isinstance(data, primitives) else _raise_type_error(data, union_type)
    (decode_compound,) = map(_build_decoder, compound_types)
    return lambda data: data if isinstance(data, primitives) else decode_compound(data)


def _raise_type_error(data: Json, expected_type: type) -> None:
    raise TypeError(f"Expected {expected_type}, got {str(data)[:100]}")
