"""Expands the matrix of a signature, and parses its static values."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

from pallas_aot.compiler.manifest.shape_expressions import ShapeExpression, make_unknown_name_error, resolve_dtype
from pallas_aot.compiler.manifest.validation import validate_mapping
from pallas_aot.compiler.manifest.yaml_parser import YamlNode
from pallas_aot.payloads.formatting import format_suggestion, quote_name
from pallas_aot.payloads.signatures import Nested, Signature, StaticValue, format_static_value, is_same_value

MAX_DEVICES = 2**14  # The maximum number of devices in a mesh.
# Replaces the values of an invalid matrix axis, so that the shapes that use the axis can still be checked.
_PLACEHOLDER_AXIS = (128,)

T = TypeVar("T")
Combination = dict[str, StaticValue]  # One value for each axis of the matrix.
Resolver = Callable[[Combination], T]


class ValueParser:
    """A parser of matrix axes and static values. A parsed value is a resolver: a function of a matrix combination."""

    def __init__(self) -> None:
        self._used_names: set[str] = set()  # The axis names that are referenced.
        self._reference_count = 0  # The number of `$name` references, each of which copies a matrix value.
        self._has_failed = False

    def _report_failure(self, node: YamlNode, message: object) -> None:
        self._has_failed = True
        node.report_error(message)

    def _wrap_resolver(self, node: YamlNode, resolve: Resolver[T]) -> Resolver[T | None]:
        """Return a resolver that reports a ValueError from `resolve` at `node`, and then returns None."""

        def resolve_or_report(values: Combination) -> T | None:
            try:
                return resolve(values)
            except ValueError as error:
                self._report_failure(node, error)
                return None

        return resolve_or_report

    def _parse_axis(self, node: YamlNode) -> Sequence[StaticValue]:
        """Return the values of an axis. An invalid axis gets one placeholder, so that the rest is still checked."""
        values: Sequence[StaticValue]
        if isinstance(node.value, dict) and not node.value.keys() & {"dtype", "mesh"}:
            values = self._expand_range(node) if validate_mapping("Range", node) else []
        else:
            values = [self._parse_static(item)({}) for item in node.get_items()]
            if not values:
                node.report_error("This list is empty, so there is nothing to build. Add a value.")
        self._has_failed |= not values
        return values or _PLACEHOLDER_AXIS

    def _expand_range(self, node: YamlNode) -> Sequence[int]:
        """Return the values of a mapping that matches the `Range` model, or an empty list after an error."""
        bounds = cast(dict[str, int], node.value)
        start = bounds["from"]
        end = bounds["to"]
        factor = bounds.get("times")
        step = bounds.get("step")
        if (factor is None) == (step is None):
            node.report_error("A range requires exactly one of `times` and `step`.")
        elif start > end:
            node.report_error(f"The range from {start} to {end} is empty. Swap `from` and `to`.")
        elif max(-start, end) >= 2**62:
            node.report_error("The range is too large. Expected `from` and `to` with a magnitude below 2**62.")
        elif step:
            return range(start, end + 1, step)
        elif start < 1:
            node.report_error(f"A range with `times` must start at 1 or more, but `from` is {start}.")
        elif factor:
            powers: Iterator[int] = (start * factor**index for index in itertools.count())
            return list(itertools.takewhile(lambda value: value <= end, powers))
        return []

    def _parse_static(self, node: YamlNode) -> Resolver[StaticValue]:
        value = node.value
        if isinstance(value, list):
            items = [self._parse_static(item) for item in node.get_items()]
            return lambda values: [item(values) for item in items]
        if isinstance(value, dict):
            if list(value) == ["mesh"]:
                return self._parse_mesh(node.get_child("mesh"))
            if list(value) != ["dtype"]:
                self._report_failure(
                    node,
                    "Invalid static mapping. Expected `{dtype: ...}` or `{mesh: ...}`. Create objects in a wrapper.",
                )
                return lambda values: None
            name = str(value["dtype"]).removeprefix("$")
            self._used_names.add(name)
            return self._wrap_resolver(node, lambda values: {"dtype": resolve_dtype(values.get(name, name))})
        if isinstance(value, str) and value.startswith("$"):
            name = value[1:]
            if name.startswith("$"):
                return lambda values: name
            self._used_names.add(name)
            self._reference_count += 1

            def look_up_name(values: Combination) -> StaticValue:
                if name not in values:
                    raise make_unknown_name_error(name, values)
                return values[name]

            return self._wrap_resolver(node, look_up_name)
        value = float(value) if isinstance(value, float) else value
        return lambda values: value

    def _parse_mesh(self, node: YamlNode) -> Resolver[StaticValue]:
        """Return the resolver of a `mesh` value, which keeps the axes in declaration order."""
        if not isinstance(node.value, dict) or not node.value:
            self._report_failure(node, "Expected axis names with their sizes, such as `{mesh: {data: 2, model: 2}}`.")
        axes = {name: self._parse_static(size) for name, size in node.iter_entries()}

        def resolve(values: Combination) -> StaticValue:
            sizes = {name: size(values) for name, size in axes.items()}
            counts = [size for size in sizes.values() if type(size) is int and size > 0]
            if len(counts) < len(sizes) or math.prod(counts) > MAX_DEVICES:
                raise ValueError(
                    f"Invalid mesh {format_static_value(sizes)}. "
                    f"Expected positive integer sizes, with at most {MAX_DEVICES:,} devices in total."
                )
            return {"mesh": sizes}

        return self._wrap_resolver(node, resolve)


class SignatureTemplate(ValueParser):
    """A parsed item of `signatures`. Its size is known before `expand`, so that limits can be checked first."""

    def __init__(self, node: YamlNode) -> None:
        super().__init__()
        self.node = node
        self._has_failed = not validate_mapping("SignatureEntry", node)
        self._axes = {name: self._parse_axis(axis) for name, axis in node.get_child("matrix").iter_entries()}
        self._args = {name: self._parse_tensors(value) for name, value in node.get_child("args").iter_entries()}
        self._static = {name: self._parse_static(value) for name, value in node.get_child("static").iter_entries()}
        for name in self._args.keys() & self._static.keys():
            self._report_failure(
                node.get_child("static").get_child(name),
                f"{quote_name(name)} is under both `args` and `static`. Remove one.",
            )
        # Report unused matrix names only if parsing succeeded, since an error may have skipped their uses.
        if not self._has_failed:
            for name in self._axes.keys() - self._used_names:
                node.get_child("matrix").get_child(name).report_error(
                    f"The matrix name {quote_name(name)} is unused. "
                    f"Use it in a shape or as ${quote_name(name)}, or remove it.",
                    at_key=True,
                )
        self.combination_count = math.prod(map(len, self._axes.values()))
        sections = [node.get_child(key).value for key in ("args", "static", "exclude")]
        list_axes = [axis for axis in self._axes.values() if isinstance(axis, list)]
        max_value_size = max((_estimate_value_count(value) for axis in list_axes for value in axis), default=1)
        self.expanded_value_count = self.combination_count * (
            len(self._axes) + _estimate_value_count(sections) + self._reference_count * max_value_size
        )

    def expand(self) -> list[Signature]:
        """Return the signature of each matrix combination that is not excluded, or an empty list after an error."""
        exclusions = [self._parse_exclusion(item) for item in self.node.get_child("exclude").get_items()]
        signatures = []
        # Combinations are identified by index, not by value, because True == 1 in Python.
        for indices in itertools.product(*(range(len(axis)) for axis in self._axes.values())):
            axis_indices = dict(zip(self._axes, indices))
            if any(
                all(axis_indices[name] in excluded_indices for name, excluded_indices in exclusion.items())
                for exclusion in exclusions
                if exclusion
            ):
                continue
            values = {name: self._axes[name][axis_index] for name, axis_index in axis_indices.items()}
            args = {name: resolve(values) for name, resolve in self._args.items()}
            signatures.append(Signature(args, {name: resolve(values) for name, resolve in self._static.items()}))
            if self._has_failed:
                return []
        if not signatures and not self._has_failed:
            self.node.get_child("exclude").report_error(
                "`exclude` matches every combination. Remove the signature instead."
            )
        return signatures

    def _parse_tensors(self, node: YamlNode) -> Resolver["Nested[str]"]:
        if isinstance(node.value, list):
            items = [self._parse_tensors(item) for item in node.get_items()]
            return lambda values: [item(values) for item in items]
        if isinstance(node.value, dict):
            entries = {name: self._parse_tensors(node.get_child(name)) for name in sorted(node.value)}
            return lambda values: {name: item(values) for name, item in entries.items()}
        if node.value is not None:
            try:
                shape = ShapeExpression(str(node.value))
            except ValueError as error:
                self._report_failure(node, error)
            else:
                self._used_names |= shape.names
                return self._wrap_resolver(node, lambda values: str(shape.resolve(values)))
        return lambda values: None

    def _parse_exclusion(self, node: YamlNode) -> dict[str, set[int]]:
        """Return, for each axis named in an `exclude` rule, the indices of the values that the rule matches."""
        if not isinstance(node.value, dict) or not node.value:
            node.report_error("Expected matrix names with values, such as `{dtype: f32, seq: 2048}`.")
        exclusion: dict[str, set[int]] = {}
        for name, child in node.iter_entries():
            if name not in self._axes:
                child.report_error(
                    f"{quote_name(name)} is not in the matrix. {format_suggestion(name, self._axes)}", at_key=True
                )
                return {}
            exclusion[name] = self._find_axis_indices(name, self._parse_static(child)({}))
            if not exclusion[name] and not self._has_failed:
                child.report_error(
                    f"The matrix has no value {format_static_value(child.value)} for {quote_name(name)}. "
                    f"Exclude one of its values."
                )
        return exclusion

    def _find_axis_indices(self, name: str, expected: StaticValue) -> set[int]:
        """Return the indices of the value `expected` on the matrix axis `name`.

        If `expected` is a list that matches no value of the axis, return the indices that match any of its items.
        """
        indices = {index for index, value in enumerate(self._axes[name]) if _is_match(value, expected)}
        if not indices and isinstance(expected, list):
            return {axis_index for item in expected for axis_index in self._find_axis_indices(name, item)}
        return indices


def _estimate_value_count(value: StaticValue) -> int:
    """Return the approximate size of `value`, in units of one short scalar."""
    return 1 + len(json.dumps(value)) // 20


def _is_match(value: StaticValue, expected: StaticValue) -> bool:
    if isinstance(value, str | dict) and isinstance(expected, str | dict):
        with contextlib.suppress(ValueError):
            return resolve_dtype(value) == resolve_dtype(expected)
    return is_same_value(value, expected)
