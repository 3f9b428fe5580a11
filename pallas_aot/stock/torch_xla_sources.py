"""The loader of the Pallas kernel modules inside the installed torch_xla package."""

import functools
import importlib.util
import os
from types import ModuleType

import jax

from pallas_aot.stock import BUNDLED_JAX_VERSION


@functools.cache
def load_bundled_kernel(name: str) -> ModuleType | None:
    """Load torch_xla's kernel module `name`. Return None if this JAX is not the version that those modules require.

    The module is loaded by path, since importing it by name would import torch.
    """
    if jax.__version__ != BUNDLED_JAX_VERSION:
        return None
    package = importlib.util.find_spec("torch_xla")
    package_directory = os.path.dirname(package.origin or "") if package else ""
    path = os.path.join(package_directory, f"experimental/pallas_kernels/{name}.py")
    if package is None or not os.path.exists(path):
        raise ImportError(
            f"With jax {BUNDLED_JAX_VERSION}, this stock kernel needs the module {name} of torch_xla 2.9, "
            "which is not installed in the builder. "
            "Run `pip install --no-deps torch_xla==2.9.0` (torch is not required), "
            "or set the manifest's `builder` to a later JAX."
        )
    spec = importlib.util.spec_from_file_location(f"_torch_xla_{name}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    # Python may read only the cached bytecode, so open the source file to record it as a dependency of the build.
    with open(path, "rb"):
        spec.loader.exec_module(module)
    return module
