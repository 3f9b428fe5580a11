"""The warning for an unsharded kernel that is called on sharded tensors, which SPMD gathers onto every device."""

import itertools
import sys
import traceback
import warnings
import weakref
from collections.abc import Sequence

import torch

from pallas_aot.payloads.formatting import quote_name
from pallas_aot.runtime.dispatch.executable import Executable, ExecutableResolver, Runnable

SHARDING_HINT = (
    "To run the kernel on each shard, pass `partition_spec` to torch_xla's function or call `kernel.sharded(...)`, "
    "and declare the shapes of one shard."
)
_warned_resolvers: weakref.WeakSet[ExecutableResolver] = weakref.WeakSet()
_examined_executables: weakref.WeakSet[Executable] = weakref.WeakSet()


def warn_if_gathered(resolver: ExecutableResolver, executable: Runnable, tensors: Sequence[torch.Tensor]) -> None:
    """Warn, once for each kernel, if the call gathers sharded tensors. Call this only in SPMD mode."""
    if resolver in _warned_resolvers or not isinstance(executable, Executable) or executable.mesh_device_count:
        return
    # Searching the pending graph is too slow to do on every call.
    is_first_call = executable not in _examined_executables
    _examined_executables.add(executable)
    if resolver.backend.is_any_sharded(tensors, include_pending=is_first_call):
        _warned_resolvers.add(resolver)
        warnings.warn(
            f"{quote_name(resolver.name)} is called on tensors that are sharded, or computed from sharded ones. "
            f"SPMD gathers the full inputs onto every device, which all repeat the same work. {SHARDING_HINT}",
            stacklevel=_get_caller_stack_level(),
        )


def _get_caller_stack_level() -> int:
    """Return the `stacklevel` of the first frame outside pallas-aot, torch and torch_xla."""
    # The code that torch generates for a graph has no module name.
    module_names = (frame.f_globals.get("__name__", "torch") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    library_frames = itertools.takewhile(
        lambda name: name.partition(".")[0] in ("pallas_aot", "torch", "torch_xla"), module_names
    )
    return len(list(library_frames)) + 1
