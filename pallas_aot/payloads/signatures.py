"""Signatures: the shapes, dtypes and static values of one call.

Values are plain data, laid out as in the manifest. Under `args` a string is a tensor
(`"bf16[8, 128]"`) and lists and dicts nest. Under `static` a dict is a dtype (`{"dtype": "bf16"}`) or a mesh
(`{"mesh": {"data": 2}}`).
"""

import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

from pallas_aot.payloads.formatting import quote_name, quote_yaml_string
from pallas_aot.payloads.serialization import Json

T = TypeVar("T")
U = TypeVar("U")
Nested: TypeAlias = "T | list[Nested[T]] | dict[str, Nested[T]] | None"  # A leaf, or nested lists and dicts of leaves.
StaticValue = Json


class TensorSpec(NamedTuple):
    """The type of a tensor, stored as text such as "bf16[8, 128]".

    Attributes:
        dtype: A key of `DTYPES`.
        shape: The size of each dimension.
    """

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"

    @classmethod
    def parse(cls, text: str) -> "TensorSpec":
        """Parse the text that `str` returns, such as "bf16[8, 128]"."""
        dtype, _, dims = text[:-1].partition("[")
        return cls(dtype, tuple(map(int, dims.split(","))) if dims else ())


class Signature(NamedTuple):
    """The tensor types and static values of one call.

    Attributes:
        args: The tensor arguments by name. Each is the text of a `TensorSpec`, or nested lists and dicts of such texts.
        static: The compile-time constant arguments by name.
    """

    args: dict[str, "Nested[str]"]
    static: dict[str, StaticValue]

    @property
    def key(self) -> str:
        """The lookup key: one ASCII line that is equal exactly for equal calls. `True`, `1` and `1.0` differ."""
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_key(cls, key: str) -> "Signature":
        """Parse the text that the `key` property returns."""
        return cls(*json.loads(key))

    def get_tensor_specs(self) -> dict[str, TensorSpec]:
        """Return the type of each tensor by its path, in the order of the built module's inputs."""
        return {
            path: TensorSpec.parse(leaf) for name, value in self.args.items() for path, leaf in iter_leaves(value, name)
        }

    def get_tensor_argument_names(self) -> list[str]:
        """Return the name of the argument that contains each tensor, in the order of `get_tensor_specs`."""
        return [name for name, value in self.args.items() for _ in iter_leaves(value)]

    def map_tensors(self, transform: Callable[[TensorSpec], TensorSpec]) -> "Signature":
        """Return a copy in which `transform` has been applied to each tensor type."""

        def transform_leaf(leaf: str) -> str:
            return str(transform(TensorSpec.parse(leaf)))

        return Signature({name: map_leaves(value, transform_leaf) for name, value in self.args.items()}, self.static)

    def __str__(self) -> str:
        args = [f"{quote_name(name)}: {_format_flow_style(value, str)}" for name, value in self.args.items()]
        static = [f"{quote_name(name)}={format_static_value(value)}" for name, value in self.static.items()]
        return ", ".join(args + static) or "()"

    def to_yaml(self) -> str:
        """Format the signature as an item of a manifest's `signatures` list."""
        lines = ["- args:" if self.args else "- args: {}"]
        for name, value in self.args.items():
            text = value if isinstance(value, str) else _format_flow_style(value, quote_yaml_string)
            lines.append(f"    {quote_name(name)}: {text}")
        if self.static:
            lines.append("  static:")
        for name, static_value in self.static.items():
            lines.append(f"    {quote_name(name)}: {format_manifest_value(static_value)}")
        return "\n".join(lines)


def iter_leaves(value: "Nested[T]", path: str = "") -> Iterator[tuple[str, T]]:
    """Yield the path and value of each leaf in nested lists and dicts, skipping None."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from iter_leaves(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from iter_leaves(item, f"{path}.{quote_name(name)}")
    elif value is not None:
        yield path, value


def map_leaves(value: "Nested[T]", transform: Callable[[T], U]) -> "Nested[U]":
    """Return `value` with `transform` applied to each leaf other than None."""
    if isinstance(value, list):
        return [map_leaves(item, transform) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(item, transform) for name, item in value.items()}
    return None if value is None else transform(value)


def is_same_value(a: StaticValue, b: StaticValue) -> bool:
    """Return whether two static values have the same JSON, so that `True`, `1` and `1.0` differ."""
    return json.dumps(a) == json.dumps(b)


def format_static_value(value: StaticValue) -> str:
    """Format a static value for messages and lockfiles, in YAML's flow style."""
    return _format_flow_style(value, quote_yaml_string, str)


def format_manifest_value(value: StaticValue) -> str:
    """Format a static value in manifest syntax, where a string's leading `$` is escaped as `$$`."""
    return _format_flow_style(value, _quote_manifest_string, str)


def format_yaml_value(value: Json) -> str:
    """Return `value` in YAML's flow style, with every string quoted."""
    return _format_flow_style(value, quote_yaml_string)


def _quote_manifest_string(text: str) -> str:
    return quote_yaml_string("$" + text if text.startswith("$") else text)


def _format_flow_style(
    value: StaticValue, format_string: Callable[[str], str], format_dict_string: Callable[[str], str] | None = None
) -> str:
    """Format `value` in YAML's flow style. Strings inside a dict use `format_dict_string` if it is set."""
    if isinstance(value, str):
        return format_string(value)
    if isinstance(value, list):
        return f"[{', '.join(_format_flow_style(item, format_string, format_dict_string) for item in value)}]"
    if isinstance(value, dict):
        format_nested_string = format_dict_string or format_string
        entries = [
            f"{quote_name(key)}: {_format_flow_style(item, format_nested_string)}" for key, item in value.items()
        ]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return {"nan": ".nan", "inf": ".inf", "-inf": "-.inf"}[repr(value)]
    return json.dumps(value)
