"""Aliases through which `pickle` finds the classes that the pickles of 0.1.0 and 0.2.0 name, and that have moved.

Those pickles also name `Kernels`, `Kernel.sharded`, `Kernel.padded`, `Kernel.in_place`, `Attention` and the classes
of the zip and URL stores, each of which needs a row here if it moves. `pickling.py` defines the current format.
"""

import importlib
import sys
import types

from pallas_aot.payloads import blobs

# Maps each module that an old pickle names to the old class name, the current module and the current class name.
_MOVED_CLASSES = {
    "pallas_aot.payloads.protocol": ("Sources", "pallas_aot.ipc.messages", "Sources"),
    "pallas_aot.registry.stores.folder": ("FolderStore", "pallas_aot.registry.stores.directory", "DirectoryStore"),
}


class _MovedModule(types.ModuleType):
    """A placeholder for a module that no longer exists, which imports its one class on attribute access."""

    def __getattr__(self, name: str) -> type:
        old_name, module_name, new_name = _MOVED_CLASSES[self.__name__]
        if name != old_name:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(module_name), new_name)


def register_moved_classes() -> None:
    """Add the old modules to `sys.modules`, and the old name of `BlobRef` to its module.

    A pickle names `Kernels` before any moved class, so the module of `Kernels` calls this.
    """
    for module_name in _MOVED_CLASSES:
        sys.modules[module_name] = _MovedModule(module_name)
    vars(blobs)["Ref"] = blobs.BlobRef
