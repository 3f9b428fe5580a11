"""Identifies the JAX code that calls a patched function, for the patches that treat their callers differently.

Callers are recognized by function or module name. If JAX renamed one, its patch would take the other branch and
produce a different payload without an error. So `check_caller_names` verifies the names when a worker starts.
"""

import inspect
import sys
import types
from typing import NamedTuple

import jax

from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.worker.jax_patches.internals import JAX_VERSION, import_private_module

_PALLAS_MODULE_PREFIXES = "jax._src.pallas.", "jax._src.tpu_custom_call"
_JAX_MODULE_PREFIXES = "jax._", "jaxlib"
# These functions of `pallas.mosaic.lowering` raise an error if libtpu is more than a month older than JAX.
_LIBTPU_AGE_CHECKS = "lower_jaxpr_into_pipelined_module", "lower_jaxpr_into_unpipelined_module"


class _ExpectedCaller(NamedTuple):
    """A use of a patched attribute that JAX's source must contain."""

    module: str  # The module's name, relative to `jax._src`.
    attribute: str  # The name of the patched attribute.
    function: str | None = None  # The function that must contain the use. None allows any function of the module.


def is_called_by_pallas() -> bool:
    """Return whether Pallas or its custom call lowering called the patched function."""
    return _get_caller_frame().f_globals.get("__name__", "").startswith(_PALLAS_MODULE_PREFIXES)


def is_called_by_jax() -> bool:
    """Return whether one of JAX's private modules, or jaxlib, called the patched function."""
    return _get_caller_frame().f_globals.get("__name__", "").startswith(_JAX_MODULE_PREFIXES)


def is_called_by_libtpu_age_check() -> bool:
    """Return whether the patched function was called by Pallas's check for an outdated libtpu."""
    return _get_caller_frame().f_code.co_name in _LIBTPU_AGE_CHECKS


def _get_caller_frame() -> types.FrameType:
    """Return the frame above the patched function, which must call an `is_called_by_*` predicate directly."""
    return sys._getframe(3)


def check_caller_names() -> None:
    """Raise AttributeError unless each caller that the patches recognize by name still uses the patched attribute."""
    for caller in _list_expected_callers():
        module = import_private_module(caller.module)
        if not any(caller.attribute in code.co_names for code in _list_function_code(module, caller.function)):
            function = f"The function {caller.function}" if caller.function else "A function"
            raise AttributeError(
                f"{function} of jax._src.{caller.module} is expected to use {caller.attribute}, "
                f"but jax {jax.__version__} has no such function"
            )


def _list_expected_callers() -> list[_ExpectedCaller]:
    pallas_modules = "pallas.mosaic.lowering", "tpu_custom_call"
    callers = [_ExpectedCaller("xla_bridge", "platform")]
    callers += [_ExpectedCaller(module, "is_forward_compat") for module in pallas_modules]
    if JAX_VERSION >= jax_changes.LIBTPU_VERSION_QUERY:
        callers += [_ExpectedCaller(module, "get_backend") for module in pallas_modules]
        callers += [
            _ExpectedCaller("pallas.mosaic.lowering", "is_libtpu_at_least", name) for name in _LIBTPU_AGE_CHECKS
        ]
    return callers


def _list_function_code(module: types.ModuleType, name: str | None) -> list[types.CodeType]:
    """Return the code of the undecorated functions that `module` defines: all of them, or the one named `name`."""
    functions = [inspect.unwrap(value) for value in vars(module).values() if inspect.isfunction(value)]
    return [
        function.__code__
        for function in functions
        if getattr(function, "__globals__", None) is vars(module) and name in (None, function.__code__.co_name)
    ]
