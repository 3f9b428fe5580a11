"""Imports the functions that a manifest names."""

import importlib
import importlib.util
import inspect
import os
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

import jax

from pallas_aot.compiler.diagnostics import SourceLocation
from pallas_aot.payloads.artifacts import ReturnValue
from pallas_aot.payloads.formatting import find_closest_match, format_suggestion, quote_name, quote_yaml_string

UserFunction = Callable[..., "ReturnValue[jax.Array]"]


class FunctionNotFoundError(Exception):
    """A module, file or function that the manifest names and that does not exist."""


def import_function(import_path: str) -> UserFunction:
    """Import the function that `import_path` names, as `module:name` or `file.py:name`."""
    source, _, qualified_name = import_path.rpartition(":")
    resolved: Any = _import_file(source) if source.endswith(".py") else _import_module(source)
    for name in qualified_name.split("."):
        if not hasattr(resolved, name):
            function_names = [
                attribute
                for attribute in dir(resolved)
                if not attribute.startswith("_") and callable(vars(resolved).get(attribute, dir))
            ]
            raise FunctionNotFoundError(
                f"{quote_name(source)} has no function {name}. {format_suggestion(name, function_names)}"
            )
        resolved = getattr(resolved, name)
    if not callable(resolved):
        raise FunctionNotFoundError(
            f"{qualified_name} has the type {type(resolved).__name__}, which is not callable. Expected a function."
        )
    return resolved


def _import_module(name: str) -> types.ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise FunctionNotFoundError(
            f"Invalid module name {quote_yaml_string(name)}. Expected a dotted name, or a path that ends in `.py`."
        )
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module exists, and one of its own imports failed.
        local_modules = [file_name.removesuffix(".py") for file_name in os.listdir() if file_name.endswith(".py")]
        suggestion = f"{format_suggestion(name, local_modules)} " if find_closest_match(name, local_modules) else ""
        remedy = describe_missing_module(error.name or name)
        raise FunctionNotFoundError(
            f"Module {name} was not found in the manifest's directory or in the builder. {suggestion}{remedy}"
        ) from None


def describe_missing_module(name: str) -> str:
    """Return the hint for a failed import of `name`, which may be installed outside the builder."""
    return (
        f"The builder does not have the module {name}. "
        f"Kernels are traced by {sys.executable}, which imports no package from another environment. "
        "Add the package, or the path of its wheel or project, to the manifest's `builder`."
    )


def _import_file(path: str) -> types.ModuleType:
    absolute_path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(absolute_path):
        raise FunctionNotFoundError(
            f"File {quote_yaml_string(path)} does not exist. Paths are relative to the manifest's directory."
        )
    directory, file_name = os.path.split(absolute_path)
    name = file_name.removesuffix(".py")
    # Another file or a library may already use this module name.
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != absolute_path:
        name += "_"
    if name not in sys.modules:
        sys.path.insert(0, directory)  # Like a script, the file can import the modules in its directory.
        spec = importlib.util.spec_from_file_location(name, absolute_path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def add_fallback_package(name: str, origin: str) -> None:
    """Make the package `name` importable from the file `origin`, unless this interpreter has its own copy."""

    def find_spec(module_name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if module_name != name or not os.path.exists(origin):
            return None
        return importlib.util.spec_from_file_location(name, origin)

    sys.meta_path.append(types.SimpleNamespace(find_spec=find_spec))


def get_definition_frame(function: UserFunction) -> SourceLocation | None:
    """Return the file and line at which `function` is defined, or None if it has no Python code."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else None
