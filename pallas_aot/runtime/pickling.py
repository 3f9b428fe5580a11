"""The pickle format of `Kernels`, `Kernel` and the result of `attention`.

A pickle is stored data, and can be part of a checkpoint. The only name of this package in it is
`pallas_aot.runtime.pickling.restore_object`, which therefore must never move. Its arguments are a type name and a state
of built-in values, in which a nested `Kernels` or `Kernel` is another such call. The one exception is the `DeviceMesh`
of a kernel that is sharded in torch_tpu, which torch pickles. tests/pickles-0.3.0 freezes the format.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from pallas_aot.payloads.errors import FormatError
from pallas_aot.registry.stores import DirectoryStore, Store

TypeName = Literal["kernels", "kernel", "attention"]
State: TypeAlias = Mapping[str, Any]
Reduction: TypeAlias = tuple[Callable[[str, State], object], tuple[str, State]]  # The result of `__reduce__`.

# The module and the function that restore each type. The modules are strings because each of them imports this one.
_RESTORE_FUNCTIONS = {
    "kernels": ("pallas_aot.runtime.loading", "restore_kernels"),
    "kernel": ("pallas_aot.runtime.kernel", "restore_kernel"),
    "attention": ("pallas_aot.runtime.adapters.sdpa", "restore_attention"),
}


def create_reduction(type_name: TypeName, state: State) -> Reduction:
    """Return the result of `__reduce__` for an object of the type `type_name` that has `state`."""
    return restore_object, (type_name, state)


def restore_object(type_name: str, state: State) -> object:
    """Recreate a pickled object. Raise FormatError if `type_name` comes from a newer version of pallas-aot."""
    if type_name not in _RESTORE_FUNCTIONS:
        raise _create_unknown_type_error("object", type_name)
    module_name, function_name = _RESTORE_FUNCTIONS[type_name]
    return getattr(importlib.import_module(module_name), function_name)(state)


def serialize_store(store: Store) -> State:
    """Return the built-in values from which `deserialize_store` recreates `store`. They contain no credentials."""
    if isinstance(store, DirectoryStore):
        return {"type": "directory", "path": str(store.path), "name": store.name}
    from pallas_aot.registry.stores.archive import ZipStore

    # For zip, cached and URL stores, `__reduce__` returns the constructor's arguments without credentials.
    if isinstance(store, ZipStore):
        _, (parent, file_name, name, prefix) = store.__reduce__()
        return {"type": "zip", "parent": serialize_store(parent), "file": file_name, "name": name, "prefix": prefix}
    from pallas_aot.registry.stores.url import CachedStore, UrlStore

    if isinstance(store, CachedStore):
        return {"type": "cached", "origin": serialize_store(store.origin)}
    assert isinstance(store, UrlStore)
    _, (url, storage_options) = store.__reduce__()
    return {"type": "url", "url": url, "storage_options": storage_options}


def deserialize_store(state: State) -> Store:
    """Recreate the store that `serialize_store` returned `state` for."""
    match state["type"]:
        case "directory":
            store = DirectoryStore(Path(state["path"]))
            store.name = state["name"]  # `name` is the path as the user wrote it, for error messages.
            return store
        case "zip":
            from pallas_aot.registry.stores.archive import ZipStore

            return ZipStore(deserialize_store(state["parent"]), state["file"], state["name"], state["prefix"])
        case "cached":
            from pallas_aot.registry.stores.url import CachedStore

            return CachedStore(deserialize_store(state["origin"]))
        case "url":
            from pallas_aot.registry.stores.url import UrlStore

            return UrlStore(state["url"], state["storage_options"])
    raise _create_unknown_type_error("store", state["type"])


def _create_unknown_type_error(category: str, type_name: str) -> FormatError:
    return FormatError(
        f"The pickle has the unknown {category} type {type_name!r}, so a newer pallas-aot wrote it. Upgrade pallas-aot."
    )
