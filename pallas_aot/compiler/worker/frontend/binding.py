"""Inspects a function's parameters, and binds the arguments of a signature to them.

`inspect.signature` reports the wrapped function, but a wrapper may have other defaults. A signature key omits each
argument that equals its default, so a default is recorded only if omitting the argument is certain to select it.
"""

import functools
import inspect
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from pallas_aot.compiler.worker.frontend.importer import UserFunction
from pallas_aot.compiler.worker.jax_patches.wrappers import unwrap_jax_wrapper
from pallas_aot.payloads.artifacts import ReturnValue
from pallas_aot.payloads.dtypes import DTYPES, parse_dtype
from pallas_aot.payloads.parameters import Parameter
from pallas_aot.payloads.signatures import Signature, StaticValue

_UNKNOWN_DEFAULT = object()  # This sentinel marks a default that a wrapper may override.


class _PositionalArgument(NamedTuple):
    """A value that is passed by position, with the name of the parameter that it fills."""

    name: str | None  # The parameter's name, or None for an item of `*args`.
    value: object


class FunctionBinder:
    """A kernel's function, reference or sample, with the logic that calls it for a signature."""

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        # These parameters must be passed by keyword, although the reported signature accepts them by position.
        self._keyword_names: set[str] = set()
        self._python_signature = self._resolve_signature(function)

    def _resolve_signature(self, function: UserFunction) -> inspect.Signature:
        """Return the signature of `function`, with `_UNKNOWN_DEFAULT` for each default that a wrapper hides."""
        if isinstance(function, functools.partial):

            def placeholder() -> None: ...

            vars(placeholder)["__signature__"] = self._resolve_signature(function.func)
            return inspect.signature(functools.partial(placeholder, *function.args, **function.keywords))
        if wrapped := unwrap_jax_wrapper(function):
            return self._resolve_signature(wrapped)
        reported_signature = inspect.signature(function)
        outer_parameters = _get_outermost_parameters(function)
        takes_any_keyword = any(
            parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in outer_parameters.values()
        )
        parameters = []
        for name, parameter in reported_signature.parameters.items():
            if name in outer_parameters and outer_parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
                self._keyword_names.add(name)
            if parameter.default is not inspect.Parameter.empty:
                default = outer_parameters[name].default if name in outer_parameters else inspect.Parameter.empty
                parameter = parameter.replace(
                    default=_UNKNOWN_DEFAULT if default is inspect.Parameter.empty else default
                )
                # Pass this parameter by keyword, since a wrapper that does not declare it would look for it in
                # `**kwargs`.
                if name not in outer_parameters and takes_any_keyword:
                    self._keyword_names.add(name)
            parameters.append(parameter)
        return reported_signature.replace(parameters=parameters)

    def get_parameters(self) -> tuple[Parameter, ...]:
        """Return the function's parameters as stored records."""
        return tuple(map(_to_parameter_record, self._python_signature.parameters.values()))

    def has_parameter(self, name: str) -> bool:
        """Return whether the function has a parameter `name`, or takes `**kwargs`."""
        parameters = self._python_signature.parameters
        return name in parameters or any(
            parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters.values()
        )

    def call_function(
        self, kernel: "FunctionBinder", signature: Signature, arrays: Sequence[jax.Array]
    ) -> "ReturnValue[jax.Array]":
        """Call the function with the arguments that `kernel` would get, using `arrays` for the signature's tensors."""
        remaining_arrays = iter(arrays)
        bound_arguments = {name: _to_argument(value, remaining_arrays) for name, value in signature.args.items()}
        bound_arguments |= {name: _to_argument(value) for name, value in signature.static.items()}
        # For an omitted argument, pass the kernel's default if this function (such as a reference) has another.
        for name, parameter in self._python_signature.parameters.items():
            default = kernel._python_signature.parameters.get(name, parameter).default
            if all(default is not other for other in (inspect.Parameter.empty, _UNKNOWN_DEFAULT, parameter.default)):
                bound_arguments.setdefault(name, default)
        positional, keywords = kernel._split_arguments(bound_arguments)
        if self is not kernel:
            positional, keywords = self._rebind_arguments(kernel, positional, keywords)
        return self._function(*(argument.value for argument in positional), **keywords)

    def _split_arguments(self, arguments: Mapping[str, object]) -> tuple[list[_PositionalArgument], dict[str, object]]:
        """Split `arguments` into positional and keyword arguments for this function.

        Leading arguments go by position, which suits every kind of parameter and most wrappers.
        """
        keywords: dict[str, Any] = dict(arguments)
        positional = []
        skipped: list[inspect.Parameter] = []
        parameters = self._python_signature.parameters.values()
        has_varargs = any(
            parameter.kind is inspect.Parameter.VAR_POSITIONAL and parameter.name in keywords
            for parameter in parameters
        )
        for parameter in parameters:
            if parameter.kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
                break
            can_be_keyword = parameter.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD and not has_varargs
            if parameter.name not in keywords or (
                can_be_keyword and (skipped or parameter.name in self._keyword_names)
            ):
                skipped.append(parameter)
                continue
            positional += [
                _PositionalArgument(omitted.name, _get_default(omitted))
                for omitted in skipped
                if omitted.default is not inspect.Parameter.empty
            ]
            skipped = []
            value = keywords.pop(parameter.name)
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                positional += [_PositionalArgument(None, item) for item in value]
            else:
                positional.append(_PositionalArgument(parameter.name, value))
        return positional, keywords

    def _rebind_arguments(
        self, kernel: "FunctionBinder", positional: Sequence[_PositionalArgument], keywords: Mapping[str, object]
    ) -> tuple[list[_PositionalArgument], dict[str, object]]:
        """Convert the arguments of a call of `kernel` into arguments for this function.

        A parameter that both functions have is bound by name. The kernel's other positional arguments fill this
        function's other parameters in order.
        """
        parameters = self._python_signature.parameters
        shared_names = _get_explicit_names(self._python_signature) & _get_explicit_names(kernel._python_signature)
        arguments = {name: value for name, value in positional if name and name in shared_names}
        unmatched = [argument for argument in positional if argument.name not in shared_names]
        for name, parameter in parameters.items():
            if not unmatched or name in shared_names or name in keywords:
                continue
            if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
                arguments[name] = [argument.value for argument in unmatched]
                unmatched = []
            elif parameter.kind in (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD):
                arguments[name] = unmatched.pop(0).value
        arguments |= {name: value for name, value in keywords.items() if name in shared_names}
        rebound_positional, rebound_keywords = self._split_arguments(arguments)
        # Pass on the arguments that match no parameter. Without `*args` or `**kwargs`, Python raises a TypeError.
        rebound_positional += [argument for argument in unmatched if not argument.name]
        rebound_keywords |= {name: value for name, value in unmatched if name}
        rebound_keywords |= {name: value for name, value in keywords.items() if name not in shared_names}
        return rebound_positional, rebound_keywords


def _get_explicit_names(signature: inspect.Signature) -> set[str]:
    """Return the parameter names of `signature`, except those of `*args` and `**kwargs`."""
    variadic_kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return {name for name, parameter in signature.parameters.items() if parameter.kind not in variadic_kinds}


def _get_outermost_parameters(function: UserFunction) -> dict[str, inspect.Parameter]:
    """Return the parameters of the code that a call enters first, ignoring `__wrapped__` and `__signature__`."""
    method = function.__func__ if inspect.ismethod(function) else type(function).__call__
    for candidate in function, method:
        if isinstance(candidate, types.FunctionType):
            undecorated = types.FunctionType(
                candidate.__code__, {}, None, candidate.__defaults__, candidate.__closure__
            )
            undecorated.__kwdefaults__ = candidate.__kwdefaults__
            return dict(inspect.signature(undecorated).parameters)
    return {}


def _get_default(parameter: inspect.Parameter) -> object:
    if parameter.default is _UNKNOWN_DEFAULT:
        raise TypeError(
            f"The signature has no value for the parameter {parameter.name}. A wrapper hides the parameter's default, "
            f"and later arguments are passed by position. Declare {parameter.name} in the signature."
        )
    return parameter.default


def _to_parameter_record(parameter: inspect.Parameter) -> Parameter:
    record = Parameter(
        parameter.name, parameter.kind.name, is_optional=parameter.default is not inspect.Parameter.empty
    )
    try:
        return record._replace(knows_default=True, default=_to_static_value(parameter.default))
    except ValueError:  # The parameter has no default, or its default is not a valid static value.
        return record


def _to_static_value(value: Any) -> StaticValue:
    """Convert a default to a static value, or raise ValueError.

    A NumPy scalar is rejected, since in JAX it can promote a result where the equal Python number does not.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        return [_to_static_value(item) for item in value]
    if isinstance(value, np.dtype | type(jnp.float32)) or (isinstance(value, type) and issubclass(value, np.generic)):
        return {"dtype": parse_dtype(jnp.dtype(value).name).name}
    raise ValueError(f"Unsupported type of a static value: {type(value).__name__}")


def _to_argument(value: StaticValue, arrays: Iterator[jax.Array] | None = None) -> Any:
    """Convert a static value or, with `arrays`, a tree of tensor specs to an argument. A list becomes a tuple."""
    if isinstance(value, list):
        return tuple(_to_argument(item, arrays) for item in value)
    if arrays is None:
        return _to_mesh_or_dtype(value) if isinstance(value, dict) else value
    if isinstance(value, dict):
        return {name: _to_argument(item, arrays) for name, item in value.items()}
    return None if value is None else next(arrays)


def _to_mesh_or_dtype(value: Mapping[str, Any]) -> AbstractMesh | np.dtype:
    """Convert the static value `{mesh: ...}` or `{dtype: ...}` to the JAX object."""
    if axes := value.get("mesh"):
        return AbstractMesh(tuple(axes.values()), tuple(axes), axis_types=(AxisType.Auto,) * len(axes))
    return jnp.dtype(DTYPES[value["dtype"]].library_name)
