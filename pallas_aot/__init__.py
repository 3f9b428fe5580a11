"""Build JAX Pallas TPU kernels ahead of time and call them from torch_xla or torch_tpu without JAX."""

from importlib import import_module
from typing import TYPE_CHECKING

from pallas_aot.payloads import VERSION as __version__
from pallas_aot.payloads.errors import (
    BuildError,
    CallError,
    DamagedRegistryError,
    DeviceError,
    FormatError,
    GradientError,
    LockError,
    ManifestError,
    MissingDependencyError,
    PallasAotError,
    RegistryError,
    ShardingError,
    TargetError,
    UndeclaredCallError,
    UnknownKernelError,
    UsageError,
)

if TYPE_CHECKING:
    from pallas_aot.runtime.adapters.sdpa import attention
    from pallas_aot.runtime.adapters.torch_xla.patch import replace_torch_xla_kernels
    from pallas_aot.runtime.adapters.transformers import register_transformers
    from pallas_aot.runtime.kernel import Kernel
    from pallas_aot.runtime.loading import Kernels, load

__all__ = [
    "BuildError",
    "CallError",
    "DamagedRegistryError",
    "DeviceError",
    "FormatError",
    "GradientError",
    "Kernel",
    "Kernels",
    "LockError",
    "ManifestError",
    "MissingDependencyError",
    "PallasAotError",
    "RegistryError",
    "ShardingError",
    "TargetError",
    "UndeclaredCallError",
    "UnknownKernelError",
    "UsageError",
    "__version__",
    "attention",
    "load",
    "register_transformers",
    "replace_torch_xla_kernels",
]

# Maps each public name to its module in `runtime/`. These modules import torch, so each is imported on first use.
_LAZY_MODULES = {
    "Kernel": "kernel",
    "Kernels": "loading",
    "attention": "adapters.sdpa",
    "load": "loading",
    "register_transformers": "adapters.transformers",
    "replace_torch_xla_kernels": "adapters.torch_xla.patch",
}

if not TYPE_CHECKING:  # A type checker that saw the module's `__getattr__` would accept any attribute name.

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(f"pallas_aot.runtime.{_LAZY_MODULES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__
