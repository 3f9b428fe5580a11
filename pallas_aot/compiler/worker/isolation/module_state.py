"""Computes a digest of the state that kernel code could carry from one trace to the next.

Forking for every trace would make a build up to three times slower, so a fork is reused while the digest is unchanged.
If the state cannot be hashed, there is no digest, and each trace gets a new fork.
"""

import contextlib
import functools
import gc
import hashlib
import os
import pickle
import random
import sys
import types
from collections.abc import Collection, Mapping

import jax
import numpy as np

from pallas_aot.compiler.diagnostics import is_stdlib
from pallas_aot.compiler.worker.jax_patches.trace_state import serialize_mutable_state

_MAX_STATE_BYTES = 2**18  # Above this size of module state, forking a new process is faster than hashing the state.
# The modules of these packages are not hashed. Their only mutable state is caches, and the settings and random
# generators that `compute_state_digest` hashes separately.
_LIBRARY_PACKAGES = frozenset({"jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "pallas_aot"})
# pickle rejects these types, or writes only their names. The garbage collector can list all of their referents.
_GC_TRAVERSED_TYPES = (
    types.CellType,
    types.MethodType,
    types.MappingProxyType,
    property,
    staticmethod,
    classmethod,
    functools.cached_property,
    type(functools.cache(int)),
)
# Python stores these attributes in modules and classes for its own use.
_INTERPRETER_ATTRIBUTES = frozenset({"__builtins__", "__loader__", "__spec__", "__slotnames__", "_abc_impl"})
_PICKLING_METHODS = frozenset({"__reduce__", "__reduce_ex__", "__getstate__"})

Reduction = tuple[type[int], tuple[int], list[object]]


class _UnhashableStateError(Exception):
    """The state is too large to hash, or cannot be inspected."""


def compute_state_digest(preloaded_modules: Collection[str]) -> bytes | None:
    """Return a digest of the mutable state, or None if it cannot be hashed.

    The digest covers every module except `preloaded_modules` and the libraries, all objects that the covered modules
    refer to, and JAX's public API.
    """
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in preloaded_modules and not _is_library_module(name)
    ]
    generators = random.getstate(), np.random.get_state(), np.random.bit_generator.randbits
    settings = dict(os.environ), os.getcwd(), sys.path, repr(jax.config.values)
    writer = _HashWriter()
    with contextlib.suppress(Exception):  # pickle raises many exception types for objects that it does not support.
        _StatePickler(writer, pickle.HIGHEST_PROTOCOL).dump([modules, generators, settings])
        writer.hash.update(serialize_mutable_state(preloaded_modules))
        return writer.hash.digest()
    return None


def _is_library_module(name: str) -> bool:
    """Return whether the module belongs to the standard library or to one of `_LIBRARY_PACKAGES`.

    The standard library is recognized by origin, since a user's file may have the name of one of its modules.
    """
    origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None) or ""
    return name.partition(".")[0] in _LIBRARY_PACKAGES or origin in ("built-in", "frozen") or is_stdlib(origin)


def _is_user_class(value_type: type) -> bool:
    return not _is_library_module(value_type.__module__)


class _HashWriter:
    """A file-like object that hashes the bytes written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._size = 0

    def write(self, data: bytes) -> None:
        """Hash `data`. Raises `_UnhashableStateError` once the total size exceeds `_MAX_STATE_BYTES`."""
        self._size += memoryview(data).nbytes
        if self._size > _MAX_STATE_BYTES:
            raise _UnhashableStateError
        self.hash.update(data)


class _StatePickler(pickle.Pickler):
    """A pickler that covers modules, functions and classes, besides containers, arrays, iterators and generators."""

    def reducer_override(self, value: object) -> Reduction:
        """Reduce `value` to its identity and its referents, unless pickle can serialize its state."""
        referents = None if value is int else _get_referents(value)
        if referents is None:
            return NotImplemented
        return int, (id(value),), referents  # The pickle is never loaded, so the callable `int` is only a placeholder.


def _get_referents(value: object) -> list[object] | None:
    """Return the objects that make up the state of `value`, or None if pickle can serialize that state."""
    value_type = type(value)
    if isinstance(value, types.ModuleType):
        if _is_library_module(value.__name__):
            return [id(item) for item in vars(value).values() if not isinstance(item, types.ModuleType)]
        return _get_namespace_items(vars(value))
    if isinstance(value, types.FunctionType):
        return _get_function_referents(value)
    if isinstance(value, type):
        return [value.__bases__, *_get_namespace_items(vars(value))] if _is_user_class(value) else []
    if isinstance(value, types.GetSetDescriptorType | types.CodeType):
        return []
    if isinstance(value, _GC_TRAVERSED_TYPES):
        return gc.get_referents(value)
    # JAX arrays are immutable, and JAX's caches are cleared after each trace.
    if value_type.__module__.partition(".")[0] in ("jax", "jaxlib"):
        return [getattr(value, "__dict__", None)]
    if any(_is_user_class(base) and _PICKLING_METHODS & vars(base).keys() for base in value_type.__mro__):
        raise _UnhashableStateError  # Custom pickling may omit state, such as a cache.
    return None


def _get_function_referents(function: types.FunctionType) -> list[object]:
    """Return the code identity, defaults, closure and attributes of `function`, and globals that no module owns."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    has_module_globals = getattr(module, "__dict__", None) is function.__globals__
    global_items = [] if has_module_globals else _get_namespace_items(function.__globals__)
    # From Python 3.14, the function that evaluates a class's annotations has the class's namespace in its closure, as
    # `__classdict__`. That namespace includes `_INTERPRETER_ATTRIBUTES`, which must be left out.
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    closure = [_get_namespace_items(cell.cell_contents) if name == "__classdict__" else cell for name, cell in cells]
    return [
        id(function.__code__),
        function.__defaults__,
        function.__kwdefaults__,
        closure,
        vars(function),
        global_items,
    ]


def _get_namespace_items(namespace: Mapping[str, object]) -> list[object]:
    return [(name, value) for name, value in namespace.items() if name not in _INTERPRETER_ATTRIBUTES]
