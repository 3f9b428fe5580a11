"""Parsers for the MLIR attributes and types whose contents jaxlib's Python bindings expose only as printed text.

Each function takes an attribute or its text. A `parse_*` function raises `AttributeSyntaxError` for a form that it
does not know, so that a change of MLIR's printer cannot silently drop an alias, a sharding or a memory space.
"""

import json
import re
from typing import NamedTuple

from pallas_aot.payloads.errors import PallasAotError

_STRING = r'"(?:[^"\\]|\\.)*"'  # A string literal, including its quotes.
_ENUM_CASE = r"#[\w.]+<(\w+)(?:, *\w+)*>"
_INTEGER_LISTS = r"\[[-\d\[\], ]*"
_AFFINE_MAP = r"(?:affine_map<)?\([^)]*\)(?:\[[^]]*\])? -> \((.*)\)>?"
_OPERAND_ALIAS = (
    r"#\w+\.output_operand_alias<\s*output_tuple_indices = \[(\d*)\],\s*operand_index = (\d+),"
    r"\s*operand_tuple_indices = \[\]\s*>"
)
_MESH_BODY = rf"<\[(?:{_STRING}|[^\]\"])*\](?:, device_ids=\[[\d, ]*\])?>"
_SHARDING = rf"<(@\w+|mesh{_MESH_BODY}), \[((?:{_STRING}|[^\]\"])*)\]((?:{_STRING}|[^>\"])*)>"
# The axes of one dimension of a Shardy sharding, with an optional priority suffix such as `p0`.
_SHARDING_DIMENSION = rf"\{{((?:{_STRING}|[^}}\"])*)\}}(?:p\d+)?"
_TYPE_OR_ATTRIBUTE_NAME = re.compile(r"([#!]\w+\.\w+|affine_map|strided|(?<![a-wyz_])b?f\d\w*)(<[\w, ]+>)?")
_STRING_OR_SYMBOL = re.compile(rf"{_STRING}|@\w+")
_MAX_QUOTED_LENGTH = 300


class AttributeSyntaxError(PallasAotError):
    """The printed form of an MLIR attribute or type does not have the expected syntax."""


class OperandAlias(NamedTuple):
    """An operand of a custom call, and the output that shares its memory."""

    operand_index: int
    output_index: int


class ShardySharding(NamedTuple):
    """A tensor's sharding in the Shardy dialect. Axis names keep their quotes.

    Attributes:
        mesh: The mesh's symbol, such as `@mesh`, or the text of an inline mesh.
        dimension_axes: For each tensor dimension, the mesh axes that split it.
        is_unreduced: Whether the tensor holds partial sums along some mesh axis.
    """

    mesh: str
    dimension_axes: tuple[tuple[str, ...], ...]
    is_unreduced: bool


def parse_enum_case(attribute: object) -> str:
    """Return the case of an enum attribute, such as `vmem` for `#tpu.memory_space<vmem>`."""
    return _match_text(_ENUM_CASE, attribute, "an enum attribute")[1]


def parse_integer_lists(attribute: object) -> list[list[int]]:
    """Return the parameters of an attribute such as `#tpu.element_window<[3, 0], [0, 0]>`."""
    parameters = _match_text(rf"#[\w.]+<({_INTEGER_LISTS})>", attribute, "an attribute with lists of integers")[1]
    return json.loads(f"[{parameters}]")


def parse_dialect_attribute(attribute: object) -> str | tuple[tuple[int, ...], ...]:
    """Return the parameters of any dialect attribute: as tuples if they are integer lists, and otherwise as text.

    An attribute without parameters is returned as text. Callers compare a text with the cases that they support.
    """
    text = str(attribute)
    parameters = text.partition("<")[2].removesuffix(">")
    if re.fullmatch(_INTEGER_LISTS, parameters):
        return tuple(map(tuple, parse_integer_lists(text)))
    return parameters or text


def parse_bit_width(scalar_type: object) -> int:
    """Return the width of an integer or floating-point type, such as 8 for `f8E4M3FN`."""
    return int(_match_text(r"(?:bf|f|[su]?i)(\d+)\w*", scalar_type, "an integer or floating-point type")[1])


def parse_affine_map_results(attribute: object) -> list[str]:
    """Return the result expressions of an affine map, such as `["d0", "0"]` for `affine_map<(d0) -> (d0, 0)>`."""
    results = _match_text(_AFFINE_MAP, attribute, "an affine map")[1]
    return results.split(", ") if results else []


def is_map_to_zeros(index_map: str) -> bool:
    """Return whether `index_map` is the text of an affine map whose results are all 0."""
    return bool(re.fullmatch(_AFFINE_MAP, index_map)) and set(parse_affine_map_results(index_map)) <= {"0"}


def parse_operand_aliases(attribute: object) -> tuple[OperandAlias, ...]:
    """Return the entries of the `output_operand_aliases` of a custom call."""
    items = _match_text(r"\[(.*)\]", attribute, "a list of operand aliases")[1]
    matches = _match_items(_OPERAND_ALIAS, items, "operand aliases")
    return tuple(OperandAlias(int(match[2]), int(match[1] or 0)) for match in matches)


def parse_ragged_dot_dimensions(attribute: object) -> list[str]:
    """Return the fields of `#mhlo.ragged_dot` without their nesting, each as in `lhs_ragged_dimensions = [0]`."""
    fields = _match_text(r"#mhlo\.ragged_dot<(.*)>", attribute, "the dimension numbers of a ragged dot")[1]
    flat_fields = re.sub(r"dot_dimension_numbers = (?:#mhlo\.dot)?<([^<>]*)>", r"\1", fields)
    return [match[0] for match in _match_items(r"\w+_dimensions = \[[\d, ]*\]", flat_fields, "dimension lists")]


def parse_shardings(attribute: object) -> list[ShardySharding]:
    """Return the sharding in an `#sdy.sharding`, or the shardings in an `#sdy.sharding_per_value`."""
    match = _match_text(r"#sdy\.sharding(<.*>)|#sdy\.sharding_per_value<\[(.*)\]>", attribute, "a Shardy sharding")
    shardings = []
    for sharding in _match_items(_SHARDING, match[1] or match[2], "Shardy shardings"):
        mesh, dimension_list, suffix = sharding.groups()
        dimensions = _match_items(_SHARDING_DIMENSION, dimension_list, "the dimensions of a sharding")
        dimension_axes = tuple(_parse_axis_names(dimension[1]) for dimension in dimensions)
        shardings.append(ShardySharding(mesh, dimension_axes, "unreduced" in strip_strings_and_symbols(suffix)))
    return shardings


def parse_mesh_axes(attribute: object) -> dict[str, int]:
    """Return the size of each axis of an `#sdy.mesh` or an inline mesh, by the axis's quoted name."""
    pattern = r"(?:#sdy\.)?mesh<\[(.*?)\](?:, device_ids=\[[\d, ]*\])?>"
    axes = _match_text(pattern, attribute, "a Shardy mesh")[1]
    return {match[1]: int(match[2]) for match in _match_items(rf"({_STRING})=(\d+)", axes, "mesh axes")}


def parse_manual_axes(attribute: object) -> tuple[str, ...]:
    """Return the quoted axis names in the `manual_axes` of an `sdy.manual_computation`."""
    return _parse_axis_names(_match_text(r"#sdy[.<]manual_axes ?<?\{(.*)\}>", attribute, "Shardy's manual axes")[1])


def strip_strings_and_symbols(attribute: object) -> str:
    """Return the text of `attribute` without string literals and symbol references, which contain user-chosen names."""
    return _STRING_OR_SYMBOL.sub("", str(attribute))


def find_type_and_attribute_names(text: str) -> list[tuple[str, str]]:
    """Return each dialect attribute, dialect type, layout and float type in `text`, with its `<case>` or ""."""
    return _TYPE_OR_ATTRIBUTE_NAME.findall(text)


def _parse_axis_names(text: str) -> tuple[str, ...]:
    """Return the quoted names in a list of axes. A `?`, which lets the partitioner add more axes, is skipped."""
    return tuple(match[0] for match in _match_items(rf"{_STRING}|\?", text, "axis names") if match[0] != "?")


def _match_text(pattern: str, attribute: object, expected_form: str) -> re.Match[str]:
    """Match `pattern` against the entire text of `attribute`."""
    match = re.fullmatch(pattern, str(attribute), re.DOTALL)
    if match is None:
        raise _make_syntax_error(str(attribute), expected_form)
    return match


def _match_items(pattern: str, text: str, expected_form: str) -> list[re.Match[str]]:
    """Match `pattern` against each item of the comma-separated list `text`, which must contain nothing else."""
    if re.sub(pattern, "", text).strip(", \n"):
        raise _make_syntax_error(text, expected_form)
    return list(re.finditer(pattern, text))


def _make_syntax_error(text: str, expected_form: str) -> AttributeSyntaxError:
    return AttributeSyntaxError(
        f"Cannot parse the MLIR text `{text[:_MAX_QUOTED_LENGTH]}`: expected {expected_form}. "
        "Build with another JAX release, and report this as a bug in pallas-aot."
    )
