"""A kernel function's parameters as stored data, so that arguments can be bound without importing the function."""

import inspect
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from pallas_aot.payloads.serialization import Json
from pallas_aot.payloads.signatures import Signature, StaticValue, is_same_value

T = TypeVar("T")


class Parameter(NamedTuple):
    """One parameter of a kernel function.

    Attributes:
        name: The parameter's name.
        kind: The name of an `inspect.Parameter` kind, such as "KEYWORD_ONLY".
        is_optional: Whether the parameter has a default value.
        knows_default: Whether `default` is valid. False if the default cannot be written as a static value, or if a
            wrapper may replace it.
        default: The default value.
    """

    name: str
    kind: str
    is_optional: bool = False
    knows_default: bool = False
    default: StaticValue = None

    def to_json(self) -> Json:
        """Return the JSON form, with the keys `optional` and `default` only where they apply."""
        data: dict[str, Json] = {"name": self.name, "kind": self.kind}
        if self.is_optional:
            data["optional"] = True
        if self.knows_default:
            data["default"] = self.default
        return data

    @classmethod
    def from_json(cls, data: Json) -> "Parameter":
        """Decode the form that `to_json` returns, or raise ValueError."""
        match data:
            case {"name": str(name), "kind": str(kind), "default": default}:
                return cls(name, kind, is_optional=True, knows_default=True, default=default)
            case {"name": str(name), "kind": str(kind), **rest}:
                return cls(name, kind, is_optional="optional" in rest)
        raise ValueError(f"Expected a parameter with a `name` and a `kind`, got {data}")

    def to_inspect_parameter(self) -> inspect.Parameter:
        """Return the equivalent `inspect.Parameter`, with `...` for an unknown default."""
        default: object = inspect.Parameter.empty
        if self.knows_default:
            default = self.default
        elif self.is_optional:
            default = ...
        return inspect.Parameter(self.name, getattr(inspect.Parameter, self.kind), default=default)


class ParameterList:
    """A function's parameter list, which binds arguments and canonicalizes signatures."""

    def __init__(self, items: Sequence[Parameter]) -> None:
        self.names = [parameter.name for parameter in items if parameter.kind != "VAR_KEYWORD"]
        self.has_var_keyword = len(self.names) < len(items)
        self.required_names = [
            parameter.name for parameter in items if not parameter.is_optional and not parameter.kind.startswith("VAR_")
        ]
        self.python_signature = inspect.Signature([parameter.to_inspect_parameter() for parameter in items])
        self._parameters = items
        self._defaults = {parameter.name: parameter.default for parameter in items if parameter.knows_default}
        self._defaults |= {parameter.name: [] for parameter in items if parameter.kind == "VAR_POSITIONAL"}

    def bind_arguments(self, args: Sequence[T], kwargs: Mapping[str, T]) -> dict[str, T | list[T]]:
        """Return the arguments by parameter name in canonical order, or raise TypeError as a Python call would."""
        bound_arguments = dict(self.python_signature.bind(*args, **kwargs).arguments)
        for parameter in self._parameters:
            if parameter.kind == "VAR_POSITIONAL" and parameter.name in bound_arguments:
                bound_arguments[parameter.name] = list(bound_arguments[parameter.name])
            elif parameter.kind == "VAR_KEYWORD":
                bound_arguments.update(sorted(bound_arguments.pop(parameter.name, {}).items()))
        return bound_arguments

    def canonicalize_signature(self, signature: Signature) -> Signature:
        """Return the canonical form of `signature`, which is the same for all equivalent calls.

        Arguments are in parameter order, values equal to their default are omitted, and None and [] are static values.
        """
        arguments: dict[str, StaticValue] = {**signature.args, **signature.static}
        result = Signature({}, {})
        declared_names = [name for name in self.names if name in arguments]
        extra_keyword_names = sorted(arguments.keys() - set(self.names))
        for name in declared_names + extra_keyword_names:
            value = arguments[name]
            if name in signature.args and not _is_none_or_nested_list(value):
                result.args[name] = signature.args[name]
            elif name not in self._defaults or not is_same_value(value, self._defaults[name]):
                result.static[name] = value
        return result


def _is_none_or_nested_list(value: StaticValue) -> bool:
    """Return whether `value` contains no tensor and no dict, and so means the same under `args` and `static`."""
    return all(map(_is_none_or_nested_list, value)) if isinstance(value, list) else value is None
