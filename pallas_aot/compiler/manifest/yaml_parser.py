"""A YAML parser that records the source position of every key and value, and limits the size of its input."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

import yaml

from pallas_aot.payloads.errors import ManifestError
from pallas_aot.payloads.formatting import escape_control_characters, format_byte_size, quote_name
from pallas_aot.payloads.signatures import format_static_value
from pallas_aot.registry.redaction import redact_location

MAX_FILE_SIZE = 16 * 2**20
MAX_DEPTH = 32
# The limit on values in a document. An alias counts as all the values it expands to, and a long string as several.
MAX_VALUES = 1_000_000
_MAX_REPAIRS = 20
_UNQUOTED_SHAPE_PATTERN = r"""(?<![\w.$"'])[\w.$]{1,40} ?\[[^][{}"']{0,400}\]"""
_DEPTH_LIMIT_MESSAGE = f"Values nest deeper than the limit of {MAX_DEPTH}."
_SURROGATE = re.compile("[\ud800-\udfff]")
# Strings under these keys may contain lone surrogates, because a kernel call can pass any Python string.
_SIGNATURE_KEYS = "args", "static"

YamlValue: TypeAlias = "bool | int | float | str | YamlSequence | YamlMapping | None"


class Position(NamedTuple):
    """A 1-based line and column in a file."""

    line: int
    column: int


FILE_START = Position(1, 1)


class Diagnostic(NamedTuple):
    """An error message with its file and position."""

    file: str
    position: Position
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.position.line}:{self.position.column}: {self.message}"


def make_manifest_error(diagnostics: list[Diagnostic]) -> ManifestError:
    """Return a ManifestError with one line for each distinct diagnostic, sorted by file and position."""
    return ManifestError("\n".join(map(str, sorted(set(diagnostics)))))


class YamlMapping(dict[str, YamlValue]):
    """A dict that records the source position of each key and value."""

    def __init__(self) -> None:
        self.key_positions: dict[str, Position] = {}
        self.value_positions: dict[str, Position] = {}

    def add_entry(self, name: str, value: YamlValue, key_position: Position, value_position: Position) -> None:
        """Set the entry `name`, and record its positions."""
        self[name] = value
        self.key_positions[name] = key_position
        self.value_positions[name] = value_position

    def copy_entry(self, name: str, source: "YamlMapping", key: str) -> None:
        """Copy the entry `key` of `source`, with its positions, to the entry `name`."""
        self.add_entry(name, source[key], source.key_positions[key], source.value_positions[key])


class YamlSequence(list[YamlValue]):
    """A list that records the source position of each item."""

    def __init__(self) -> None:
        self.value_positions: dict[int, Position] = {}


class YamlFloat(float):
    """A float that keeps its source text, which distinguishes version 2.10 from version 2.1."""

    text: str


class YamlNode(NamedTuple):
    """A YAML value with its source position.

    Attributes:
        value: The parsed value.
        file: The name of the file, for diagnostics.
        position: The position of the value.
        key_position: The position of the value's key, or of the value itself if it has no key.
        diagnostics: The list that collects the errors of the document.
        is_validated: Whether the document is already known to match the schema.
    """

    value: YamlValue
    file: str
    position: Position
    key_position: Position
    diagnostics: list[Diagnostic]
    is_validated: bool = False

    def get_child(self, key: str | int) -> "YamlNode":
        """Return the node at `key`. A missing child has the value None and the position of its parent."""
        value = self.value
        if isinstance(value, YamlMapping) and isinstance(key, str) and key in value:
            child = value[key]
            position = value.value_positions[key]
            key_position = value.key_positions[key]
        elif isinstance(value, YamlSequence) and isinstance(key, int):
            child = value[key]
            position = key_position = value.value_positions[key]
        else:
            return self._replace(value=None)
        return YamlNode(child, self.file, position, key_position, self.diagnostics, self.is_validated)

    def get_text(self) -> str | None:
        """Return a string or a number as text, and None for any other value. A float keeps its source text."""
        if isinstance(self.value, YamlFloat):
            return self.value.text
        return str(self.value) if type(self.value) in (str, int, float) else None

    def describe_value(self) -> str:
        """Return a scalar's text or a container's type, for a message. The credentials of a URL are omitted."""
        if isinstance(self.value, dict):
            return "a mapping" if self.value else "an empty mapping"
        if isinstance(self.value, list):
            return "a list" if self.value else "an empty list"
        return format_static_value(redact_location(self.value) if isinstance(self.value, str) else self.value)

    def iter_entries(self) -> Iterator[tuple[str, "YamlNode"]]:
        """Iterate over the keys and child nodes of a mapping. Any other value has no entries."""
        return ((key, self.get_child(key)) for key in (self.value if isinstance(self.value, dict) else ()))

    def get_items(self) -> list["YamlNode"]:
        """Return the child nodes of a list. Null counts as an empty list, and any other value as a list of one item."""
        if isinstance(self.value, list):
            return [self.get_child(index) for index in range(len(self.value))]
        return [] if self.value is None else [self]

    def report_error(self, message: object, *, at_key: bool = False) -> None:
        """Append a diagnostic at the position of this value or, with `at_key`, of its key."""
        self.diagnostics.append(Diagnostic(self.file, self.key_position if at_key else self.position, str(message)))


class _FatalParseError(Exception):
    """An error from which the parser cannot recover."""

    def __init__(self, position: Position, message: str) -> None:
        super().__init__(message)
        self.position = position


class _Anchor(NamedTuple):
    """An anchored value, with the number of values and of nesting levels that an alias of it adds."""

    value: YamlValue
    value_count: int
    height: int


def read_document(path: Path, diagnostics: list[Diagnostic]) -> YamlNode:
    """Parse the YAML file `path`. Append recoverable errors to `diagnostics`, and raise ManifestError for others."""
    file = escape_control_characters(str(path))
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_FILE_SIZE + 1)
        if len(data) > MAX_FILE_SIZE:
            raise _FatalParseError(
                FILE_START, f"The file is larger than the limit of {format_byte_size(MAX_FILE_SIZE)}."
            )
        value = _read_with_repairs(data.decode("utf-8-sig"), file, diagnostics)
        return YamlNode(value, file, FILE_START, FILE_START, diagnostics)
    except OSError as error:
        raise ManifestError(
            f"Cannot read {file}: {error.strerror}. Run `pallas-aot init` to create a manifest."
        ) from None
    except UnicodeDecodeError as error:
        position = Position(data.count(b"\n", 0, error.start) + 1, error.start - data.rfind(b"\n", 0, error.start))
        diagnostics.append(Diagnostic(file, position, "Invalid UTF-8 byte sequence. Save the file as UTF-8."))
    except _FatalParseError as error:
        diagnostics.append(Diagnostic(file, error.position, str(error)))
    raise make_manifest_error(diagnostics)


def _read_with_repairs(text: str, file: str, diagnostics: list[Diagnostic]) -> YamlValue:
    """Parse `text`, with error recovery for tab indentation and unquoted shapes.

    Both errors are reported and then corrected in memory, so that the errors after them are found too.
    """
    lines = text.split("\n")
    for _ in range(_MAX_REPAIRS):
        builder = _ValueBuilder("\n".join(lines), file)
        try:
            value = builder.parse_document()
        except yaml.reader.ReaderError as error:
            line = text.encode().count(b"\n", 0, error.position) + 1
            raise _FatalParseError(
                Position(line, 1), "This line contains a control character. Save the file as UTF-8 text."
            ) from None
        except yaml.MarkedYAMLError as error:
            diagnostics.append(_repair_syntax_error(error, lines, file))
        else:
            diagnostics += builder.diagnostics
            return value
    raise make_manifest_error(diagnostics)


def _repair_syntax_error(error: yaml.MarkedYAMLError, lines: list[str], file: str) -> Diagnostic:
    """Correct `error` in `lines` and return its diagnostic, or raise _FatalParseError if it has no known correction."""
    assert error.problem_mark is not None
    line_index = min(error.problem_mark.line, len(lines) - 1)
    column_index = error.problem_mark.column
    position = Position(line_index + 1, column_index + 1)
    line = lines[line_index]
    # libyaml reads ahead, so it can reach its own nesting limit before this parser checks MAX_DEPTH.
    if "nesting depth" in str(error.problem):
        raise _FatalParseError(position, _DEPTH_LIMIT_MESSAGE) from None
    if re.match(r"[ -]*\t", line):
        lines[line_index] = _replace_tab_indentation(lines, line_index)
        tab_position = position._replace(column=line.index("\t") + 1)
        return Diagnostic(file, tab_position, "YAML does not allow tabs in indentation. Use spaces.")
    shapes = re.finditer(_UNQUOTED_SHAPE_PATTERN, line[: column_index + 1000])
    shape = next((match for match in shapes if match.end() >= column_index), None)
    if shape and shape.start() <= column_index:
        lines[line_index] = f'{line[: shape.start()]}"{shape[0]}"{line[shape.end() :]}'
        message = f'Inside {{...}} or [...], YAML needs quotes around a shape: "{escape_control_characters(shape[0])}".'
        return Diagnostic(file, position._replace(column=shape.start() + 1), message)
    context = f" {error.context} on line {error.context_mark.line + 1}" if error.context_mark else ""
    hint = "Check the indentation, brackets and quotes."
    nbsp_line_numbers = [number for number, text in enumerate(lines[: line_index + 1], 1) if "\xa0" in text]
    if nbsp_line_numbers:
        hint = f"Line {nbsp_line_numbers[-1]} has a no-break space (U+00A0). Replace it with an ASCII space."
    raise _FatalParseError(position, f"Invalid YAML: {error.problem}{context}. {hint}") from None


def _replace_tab_indentation(lines: list[str], line_index: int) -> str:
    """Return line `line_index` with space indentation, inferred from the previous non-empty line."""
    previous_line = next((line for line in reversed(lines[:line_index]) if line.strip()), "")
    depth = len(previous_line) - len(previous_line.lstrip(" -"))
    if previous_line.rstrip().endswith(":"):
        depth += 2
    text = lines[line_index].lstrip()
    if text.startswith("-") and previous_line.lstrip().startswith("-"):
        depth = previous_line.index("-")
    return " " * depth + text.replace("\t", " ")


def _parse_events(text: str) -> Iterator[yaml.Event]:
    """Yield the parser's events for `text`.

    libyaml rejects the escape of a surrogate. From the first such escape on, PyYAML's slower parser continues.
    """
    event_count = 0
    try:
        for event in yaml.parse(text, Loader=yaml.CSafeLoader):
            event_count += 1
            yield event
    except yaml.scanner.ScannerError as libyaml_error:
        if "invalid Unicode character escape" not in str(libyaml_error.problem):
            raise
        try:
            yield from itertools.islice(yaml.parse(text, Loader=yaml.SafeLoader), event_count, None)
        except (ValueError, OverflowError):  # PyYAML raises these for a Unicode escape above U+10FFFF.
            raise libyaml_error from None


class _ValueBuilder:
    """A builder of values from parser events, which enforces the size and depth limits before expanding aliases."""

    def __init__(self, text: str, file: str) -> None:
        self._events = _parse_events(text)
        self._file = file
        self._anchors: dict[str, _Anchor] = {}
        self._value_count = 0
        self._max_depth = 0
        self._key_path: list[str] = []  # The mapping keys from the root to the current value.
        self.diagnostics: list[Diagnostic] = []

    def parse_document(self) -> YamlValue:
        """Return the root value of the only document, or None if the file is empty."""
        values: list[YamlValue] = []
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (value := self._parse_value(event, 0)) is not None:
                if values:
                    raise _FatalParseError(
                        _get_position(event), "A manifest must be one YAML document. Remove the `---` above."
                    )
                values.append(value)
        return values[0] if values else None

    def _parse_value(self, event: yaml.Event, depth: int) -> YamlValue:
        assert isinstance(event, yaml.NodeEvent)
        count_before = self._value_count
        max_depth_before = self._max_depth
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _FatalParseError(
                    _get_position(event), f"The anchor &{event.anchor} is not fully defined before this alias."
                )
            anchor = self._anchors[event.anchor]
            self._count_values(event, anchor.value_count, depth + anchor.height)
            return anchor.value
        self._max_depth = 0
        self._count_values(event, 1 + len(getattr(event, "value", "")) // 100, depth)
        if (tag := getattr(event, "tag", None)) not in (None, "!", "tag:yaml.org,2002:str"):
            raise _FatalParseError(_get_position(event), "YAML tags are not supported. Remove the tag.")
        value: YamlValue
        if isinstance(event, yaml.ScalarEvent):
            self._check_surrogates(event)
            value = event.value if event.style or tag else _parse_plain_scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = YamlSequence()
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.value_positions[len(value)] = _get_position(item)
                value.append(self._parse_value(item, depth + 1))
        else:
            value = self._parse_mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(value, self._value_count - count_before, self._max_depth - depth)
        self._max_depth = max(self._max_depth, max_depth_before)
        return value

    def _check_surrogates(self, event: yaml.ScalarEvent) -> None:
        if event.style == '"' and _SURROGATE.search(event.value) and set(self._key_path).isdisjoint(_SIGNATURE_KEYS):
            message = "This string has a lone surrogate, which only `args` and `static` may have. Remove its escape."
            raise _FatalParseError(_get_position(event), message)

    def _count_values(self, event: yaml.Event, count: int, depth: int) -> None:
        self._value_count += count
        self._max_depth = max(self._max_depth, depth)
        if depth > MAX_DEPTH:
            raise _FatalParseError(_get_position(event), _DEPTH_LIMIT_MESSAGE)
        if self._value_count > MAX_VALUES:
            raise _FatalParseError(
                _get_position(event), f"With aliases expanded, the file has over {MAX_VALUES:,} values."
            )

    def _parse_mapping(self, depth: int) -> YamlMapping:
        mapping = YamlMapping()
        merge_sources = []
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent):
                raise _FatalParseError(_get_position(key), "Invalid mapping key. Expected a scalar.")
            self._check_surrogates(key)
            self._key_path.append(key.value)
            event = next(self._events)
            value = self._parse_value(event, depth)
            name = self._key_path.pop()
            if name == "<<" and not key.style:
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, YamlMapping):
                        raise _FatalParseError(
                            _get_position(event), "Invalid value for `<<`. Expected a mapping or a list of mappings."
                        )
                    merge_sources.append(source)
            elif name in mapping:
                message = (
                    f"{quote_name(name)} is also on line {mapping.key_positions[name].line}. Remove or rename one."
                )
                self.diagnostics.append(Diagnostic(self._file, _get_position(key), f"Duplicate key: {message}"))
            else:
                mapping.add_entry(name, value, _get_position(key), _get_position(event))
        for source in merge_sources:
            for name in [name for name in source if name not in mapping]:
                mapping.copy_entry(name, source, name)
        return mapping


def _get_position(event: yaml.Event) -> Position:
    assert event.start_mark
    return Position(event.start_mark.line + 1, event.start_mark.column + 1)


_KEYWORD_VALUES: dict[str, bool | float | None] = {
    alias: value
    for keywords, value in (
        ("~ null", None),
        ("true yes on", True),
        ("false no off", False),
        (".inf +.inf", float("inf")),
        ("-.inf", float("-inf")),
        (".nan", float("nan")),
    )
    for keyword in keywords.split()
    for alias in (keyword, keyword.title(), keyword.upper())
} | {"": None, ".NaN": float("nan"), "None": None}


def _parse_plain_scalar(text: str) -> YamlValue:
    """Convert an unquoted scalar. PyYAML would read `1e-5` as a string, `010` as 8 and `1:30` as 90."""
    if text in _KEYWORD_VALUES:
        return _KEYWORD_VALUES[text]
    if re.fullmatch(r"[-+]?[0-9](_?[0-9]){0,400}", text):
        return int(text)
    if re.fullmatch(r"[-+]?0x[0-9a-fA-F]{1,400}", text):
        return int(text, 16)
    if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        number = YamlFloat(text)
        number.text = text
        return number
    return text
