"""Resets and serializes the state of JAX that one trace could pass to the next."""

import functools
import itertools
import pickle
import sys
import types
from collections.abc import Iterable

import jax

from pallas_aot.compiler.toolchain import jax_changes
from pallas_aot.compiler.worker.jax_patches.internals import JAX_VERSION, import_private_module, patch_attributes

_KERNEL_PACKAGE = "jax.experimental.pallas.ops."
_LRU_CACHE_TYPE = type(functools.cache(int))
_HAS_SHARD_ALIKE = JAX_VERSION < jax_changes.SHARD_ALIKE_REMOVED


def reset_trace_state() -> None:
    """Clear JAX's caches and counters, including those that `jax.clear_caches` does not know."""
    jax.clear_caches()
    # Splash attention caches by the `__eq__` of a mask, which a subclass may inherit although it has more fields.
    for value in _get_kernel_module_globals():
        if isinstance(value, _LRU_CACHE_TYPE):
            value.cache_clear()
    if _HAS_SHARD_ALIKE:
        patch_attributes(import_private_module("shard_alike"), _next_shard_group_id=itertools.count())


def serialize_mutable_state(module_names: Iterable[str]) -> bytes:
    """Serialize what kernel code can modify in JAX, and `reset_trace_state` cannot restore.

    That is the attributes of JAX's public modules among `module_names`, the globals of JAX's own kernels with their
    tables of tuned block sizes, and the settings of context managers, such as XLA metadata.
    """
    modules = [sys.modules[name] for name in module_names if name.startswith("jax.") and not name.startswith("jax._")]
    kernel_globals = _get_kernel_module_globals()
    attributes = itertools.chain(kernel_globals, *(vars(module).values() for module in modules))
    # `object.__hash__` depends on the address, as `id` does, but raises no audit event.
    identities = [object.__hash__(value) for value in attributes if not isinstance(value, types.ModuleType)]
    tables = [value for value in kernel_globals if isinstance(value, dict | list | set)]
    return pickle.dumps([identities, tables, hash(import_private_module("config").trace_context())])


def _get_kernel_module_globals() -> list[object]:
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_KERNEL_PACKAGE)]
    return [value for module in modules for name, value in vars(module).items() if not name.startswith("__")]
